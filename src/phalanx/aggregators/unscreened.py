"""Aggregating rows that have not been screened, so that the screen costs no pass of its own.

Most rules begin with a pass whose result bounds the length of every row. If that bound is in
range, the screen would have rejected nothing.
"""

from collections.abc import Callable

from torch import Tensor

from phalanx.aggregators.cloud import Cloud, CpuCloud
from phalanx.aggregators.defence import LIMITS
from phalanx.kernels import mixing
from phalanx.kernels.jit import Array, Indices


def try_unscreened(cloud: Cloud, rule: Callable[[Cloud], Tensor]) -> Tensor | None:
    """The rule's result if its first pass shows every row to be sound; the cloud is kept if not."""
    if not isinstance(cloud, CpuCloud):
        return None
    watched = _Watched(cloud)
    try:
        result = rule(watched)
    except _Doubt:
        return None
    return result if watched.sound else None


class _Doubt(Exception):
    """Stops a rule before it meets a value that may be non-finite."""


class _Watched(CpuCloud):
    __slots__ = ("sound",)

    def __init__(self, cloud: CpuCloud) -> None:
        super().__init__(cloud._rows, cloud._owned, cloud._stored)
        self.sound = False

    def _saw_squares(self, squares: float) -> None:
        self.sound = self.sound or squares <= LIMITS[self.dtype]
        self._require_sound()

    def _saw_distances(self, squares: Array, from_origin: bool) -> None:
        if self.sound:
            return
        bound = float(squares[squares.argmax()])  # NaN counts as the largest.
        if not from_origin:
            # No row is farther from the first than twice the largest distance to any one point.
            first = mixing.squared_distances(mixing.plain(self._rows[0][:1]), None)
            bound = 2 * float(first[0]) + 8 * bound
        self._saw_squares(bound)

    def _require_sound(self) -> None:
        if not self.sound:
            raise _Doubt

    def _centred_gram(self) -> Array:
        products = super()._centred_gram()
        self._saw_distances(products.diagonal(), False)
        return products

    def squared_distances(self, point: Tensor | None) -> Array:
        squares = super().squared_distances(point)
        self._saw_distances(squares, point is None)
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
