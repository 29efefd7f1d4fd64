"""What the objectives of the form `min_x max_y` share."""

from typing import ClassVar

import torch
from torch import Tensor

from phalanx.core.parts import Trait
from phalanx.models.flat import FlatModel
from phalanx.objectives.base import Objective, Space


class Saddle(Objective):
    """An objective that is minimised in some variables and maximised in others."""

    dual_ratio: ClassVar[float] = 1.0
    """The automatic step size of the maximised block, as a multiple of the model's."""

    @property
    def shares_dual(self) -> bool:
        """Whether the maximised variables are part of the point, and so are averaged."""
        return True

    def offers(self) -> frozenset[Trait]:
        return frozenset({Trait.SADDLE, Trait.UNBIASED_BATCHES})

    def project(self, dual: Tensor) -> Tensor:
        """The feasible values nearest to `[..., e]` maximised variables. Default: no constraint."""
        return dual

    def space_with(self, model: FlatModel, dual: Tensor, primal: Tensor | None = None) -> Space:
        """The model's weights, then further `primal` variables, then the flat `dual` ones."""
        blocks = [model.start, dual] if primal is None else [model.start, primal, dual]
        start = torch.cat([block.to(model.start) for block in blocks])
        ascending = slice(len(start) - len(dual), len(start))
        if type(self).project is Saddle.project:
            return Space(start, ascending)

        def project(points: Tensor) -> None:
            points[..., ascending] = self.project(points[..., ascending])

        project(start)
        return Space(start, ascending, project)


def onto_simplex(vectors: Tensor) -> Tensor:
    """The nearest vectors whose last axis is non-negative and sums to one.

    >>> onto_simplex(torch.tensor([0.5, 0.8, -0.1]))
    tensor([0.3500, 0.6500, 0.0000])
    """
    excess = vectors.sort(descending=True).values.cumsum_(-1).sub_(1)
    counts = torch.arange(1, vectors.shape[-1] + 1, device=vectors.device)
    return vectors.sub(excess.div_(counts).amax(-1, keepdim=True)).clamp_(min=0)
