"""The regulariser that every objective shares."""

from torch import Tensor

from phalanx.models.flat import FlatModel


class Penalty:
    """`(l2 / 2) |x|^2 + nonconvex * sum x^2 / (1 + x^2)` over a model's weights, biases aside.

    The second term sees `sharpness * x^2` in place of `x^2`.
    """

    def __init__(
        self, model: FlatModel, l2: float, nonconvex: float, sharpness: float = 1.0
    ) -> None:
        self.l2, self.nonconvex, self.sharpness = l2, nonconvex, sharpness
        self.smoothness = l2 + 2 * nonconvex * sharpness
        self._mask = model.penalised() if self.smoothness else None

    def value(self, point: Tensor) -> float:
        if self._mask is None:
            return 0.0
        squares = (point[: len(self._mask)] * self._mask).double().square()
        levelled = squares / (1 / self.sharpness + squares)
        return float((self.l2 / 2 * squares + self.nonconvex * levelled).sum())

    def add_gradient(self, points: Tensor, gradients: Tensor) -> Tensor:
        """Add the penalty's gradient at `[..., d]` points to `gradients`, in place."""
        if self._mask is not None:
            weights, target = points[..., : len(self._mask)], gradients[..., : len(self._mask)]
            if self.l2:
                target.addcmul_(weights, self._mask, value=self.l2)
            if self.nonconvex:
                slopes = weights / weights.square().add_(1 / self.sharpness).square_()
                target.addcmul_(slopes, self._mask, value=2 * self.nonconvex / self.sharpness)
        return gradients
