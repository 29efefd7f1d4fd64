"""The regulariser that every objective shares."""

from torch import Tensor

from phalanx.models.flat import FlatModel


class Penalty:
    """`(l2 / 2) |x|^2 + nonconvex * sum x^2 / (1 + x^2)` over a model's weights, biases aside."""

    def __init__(self, model: FlatModel, l2: float, nonconvex: float) -> None:
        self.l2, self.nonconvex = l2, nonconvex
        self.smoothness = l2 + 2 * nonconvex
        self._mask = model.penalised() if self.smoothness else None

    def value(self, point: Tensor) -> float:
        if self._mask is None:
            return 0.0
        squares = (point[: len(self._mask)] * self._mask).double().square()
        return float((self.l2 / 2 * squares + self.nonconvex * squares / (1 + squares)).sum())

    def add_gradient(self, points: Tensor, gradients: Tensor) -> Tensor:
        """Add the penalty's gradient at `[..., d]` points to `gradients`, in place."""
        if self._mask is not None:
            weights, target = points[..., : len(self._mask)], gradients[..., : len(self._mask)]
            if self.l2:
                target.addcmul_(weights, self._mask, value=self.l2)
            if self.nonconvex:
                slopes = weights / (1 + weights.square()).square()
                target.addcmul_(slopes, self._mask, value=2 * self.nonconvex)
        return gradients
