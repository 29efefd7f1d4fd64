"""Aggregating rows that have not been screened, so that the screen costs no pass of its own.

Most rules begin with a pass whose result bounds the length of every row. If that bound is in
range, the screen would have rejected nothing.
"""

from torch import Tensor

from phalanx.aggregators.base import Context
from phalanx.aggregators.cloud import Cloud, CpuCloud
from phalanx.aggregators.defence import LIMITS, Defence
from phalanx.kernels import mixing
from phalanx.kernels.jit import Array, Indices, kernel


def try_unscreened(cloud: Cloud, defence: Defence, seed: int, context: Context) -> Tensor | None:
    """The aggregate, if the first pass shows every row to be sound. If not, the cloud is intact."""
    if not isinstance(cloud, CpuCloud):
        return None
    watched = _Watched(cloud)
    try:
        result = defence.apply(watched, defence.byzantine, seed, context)
    except _Doubt:
        return None
    return result if watched.sound else None


@kernel
def _longest(vectors: Array, squares: Array) -> float:
    """A bound on every row's squared length, from their squared distances to any one point.

    No row is farther from the first than twice the largest distance. NaN is passed on.
    """
    first, total = vectors.dtype.type(0), 0.0
    for t in range(vectors.shape[1]):
        first += vectors[0, t] * vectors[0, t]
    for square in squares:
        total += square
    return 2 * float(first) + 8 * total


class _Doubt(Exception):
    """Stops a rule before it meets a value that may be non-finite."""


class _Watched(CpuCloud):
    __slots__ = ("sound",)

    def __init__(self, cloud: CpuCloud) -> None:
        CpuCloud.__init__(self, cloud._rows, cloud._owned, cloud._stored)
        self.sound = False

    def _saw_squares(self, squares: float) -> None:
        if not (self.sound or squares <= LIMITS[self.dtype]):
            raise _Doubt
        self.sound = True

    def _require_sound(self) -> None:
        if not self.sound:
            raise _Doubt

    def _centred_gram(self) -> Array:
        products = super()._centred_gram()
        if not self.sound:
            self._saw_squares(_longest(self._rows[0], products.diagonal()))
        return products

    def _distances(self, point: Array | None) -> Array:
        squares = mixing.squared_distances(self._rows, point)
        if not self.sound:
            self._saw_squares(_longest(self._rows[0], squares))
        return squares

    def vectors(self) -> Tensor:
        self._require_sound()
        return super().vectors()

    def subset(self, rows: Indices) -> Cloud:
        self._require_sound()
        return super().subset(rows)

    def _unmixed(self) -> mixing.Rows:
        self._require_sound()
        return super()._unmixed()
