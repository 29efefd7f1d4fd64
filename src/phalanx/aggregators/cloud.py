"""The inputs of one aggregation, and the few operations that every rule is made of."""

import numpy as np
import torch
from torch import Tensor

from phalanx.kernels import gram, mixing, order
from phalanx.kernels.bridge import to_array, to_tensor
from phalanx.kernels.jit import Array, Indices
from phalanx.kernels.sampling import permutation


def cloud_of(vectors: Tensor, owned: bool = False) -> "Cloud":
    """The cloud of `[n, d]` float32 or float64 vectors, which only an owner may overwrite."""
    if not vectors.is_cpu:
        return Cloud(vectors)
    return CpuCloud(mixing.plain(to_array(vectors)), owned, True)


class Cloud:
    """`count` rows on any device, in plain PyTorch.

    Matrices and vectors with one entry per row are float64 arrays on the CPU. An operation that
    returns a cloud uses up this one.
    """

    __slots__ = ("_gram", "_lengths", "_source", "_vectors", "count")

    def __init__(self, vectors: Tensor) -> None:
        self._vectors, self.count = vectors, len(vectors)
        self._gram: Array | None = None
        self._lengths: Array | None = None
        self._source: tuple[Indices, Array] | None = None
        """For means of neighbours: their groups, and the Gram matrix before mixing."""

    @property
    def dtype(self) -> torch.dtype:
        return self._vectors.dtype

    def vectors(self) -> Tensor:
        """`[count, d]`. Do not change them."""
        return self._vectors

    def subset(self, rows: Indices) -> "Cloud":
        return Cloud(self._vectors[rows])

    def scaled(self, factors: Array) -> "Cloud":
        """Each row times its factor."""
        return Cloud(self._vectors * self._like(factors)[:, None])

    def bucketed(self, size: int, seed: int) -> "Cloud":
        """The means of random groups of `size` rows; the last group may be short."""
        groups = torch.from_numpy(permutation(seed, self.count)).split(size)
        return Cloud(torch.stack([self._vectors[group].mean(dim=0) for group in groups]))

    def neighbour_means(self, neighbours: int) -> "Cloud":
        """Each row replaced by the mean of the `neighbours` nearest to it, itself included."""
        groups, products = nearest(self.pairwise(), neighbours), self.gram()
        mixed = self._means(groups)
        mixed._source = groups, products
        return mixed

    def _means(self, groups: Indices) -> "Cloud":
        return Cloud(self._like(_averaging(groups)) @ self._vectors)

    def gram(self) -> Array:
        """`[count, count]` inner products, taken about a point amid the majority of the rows.

        Honest vectors become nearly equal as training converges. About the origin, or about an
        attacker's vector, their distances would cancel to noise.
        """
        if self._gram is None:
            if self._source is None:
                self._gram = self._centred_gram()
            else:
                # Neighbours lie on one side of the centre or near it, so their sums cannot cancel.
                weights = _averaging(self._source[0])
                self._gram = weights @ self._source[1] @ weights.T
        return self._gram

    def _centred_gram(self) -> Array:
        centred = self._vectors - self.median()
        return (centred @ centred.T).double().numpy(force=True)

    def pairwise(self) -> Array:
        """`[count, count]` squared distances."""
        return gram.pairwise(self.gram())

    def squared_lengths(self) -> Array:
        """`[count]`. Do not change them."""
        if self._lengths is None:
            self._lengths = self.squared_distances(None)
        return self._lengths

    def squared_distances(self, point: Tensor | None) -> Array:
        """`[count]`: from each row to a `[d]` point, or to the origin."""
        gaps = self._vectors if point is None else self._vectors - point
        return gaps.square().sum(dim=1).double().numpy(force=True)

    def squared_distances_to_row(self, index: int) -> Array:
        return self.squared_distances(self.row(index))

    def origin(self) -> Tensor:
        """`[d]` zeros."""
        return torch.zeros_like(self._vectors[0])

    def row(self, index: int) -> Tensor:
        """`[d]`: a copy of one row."""
        return self._vectors[index].clone()

    def mean_of(self, rows: Indices) -> Tensor:
        """`[d]`: the mean of some rows."""
        weights = np.zeros(self.count)
        weights[rows] = 1 / len(rows)
        return self.blend(weights)

    def blend(self, weights: Array, point: Tensor | None = None) -> Tensor:
        """`[d]`: `point + weights @ (rows - point)`; without a point the weights sum to 1."""
        if point is None:
            point = self._vectors[int(weights.argmax())]
        return point + self._like(weights) @ (self._vectors - point)

    def step(self, weights: Array, point: Tensor) -> tuple[Tensor, Array]:
        """`blend`, and the `squared_distances` to it."""
        moved = self.blend(weights, point)
        return moved, self.squared_distances(moved)

    def median(self) -> Tensor:
        """`[d]`: each column's median."""
        return self._central_mean((self.count - 1) // 2, False)

    def middle_mean(self, drop: int) -> Tensor:
        """`[d]`: each column's mean without its `drop` smallest and `drop` largest values."""
        return self._central_mean(drop, False)

    def mean_around_median(self, drop: int) -> Tensor:
        """`[d]`: each column's mean without the `drop` values farthest from its median."""
        return self._central_mean(drop, True)

    def _central_mean(self, drop: int, by_distance: bool) -> Tensor:
        return order.sorted_mean(self.vectors(), drop, by_distance)

    def _like(self, array: Array) -> Tensor:
        return torch.from_numpy(array).to(self._vectors)


def _averaging(groups: Indices) -> Array:
    """The square matrix that replaces each row by the mean of its group."""
    weights = np.zeros((len(groups), len(groups)))
    np.put_along_axis(weights, groups, 1 / groups.shape[1], axis=1)
    return weights


def nearest(distances: Array, count: int) -> Indices:
    """The positions of the `count` smallest along the last axis; ties go to the lowest."""
    return distances.argsort(kind="stable")[..., :count]


class CpuCloud(Cloud):
    """The same operations as kernels, on rows that are formed as they are read."""

    __slots__ = ("_owned", "_rows", "_stored")

    def __init__(self, rows: mixing.Rows, owned: bool = False, stored: bool = False) -> None:
        """Vectors that are `owned` may be overwritten. Rows that are `stored` are the vectors."""
        self._rows, self._owned, self._stored, self.count = rows, owned, stored, len(rows[1])
        self._gram = self._source = self._lengths = None

    @property
    def dtype(self) -> torch.dtype:
        return torch.float32 if self._rows[0].itemsize == 4 else torch.float64

    def vectors(self) -> Tensor:
        if not self._stored:
            self._store()
        return to_tensor(self._rows[0])

    def _store(self) -> None:
        self._rows = mixing.plain(mixing.materialise(self._rows, self._owned))
        self._owned = self._stored = True

    def _unmixed(self) -> mixing.Rows:
        """The rows, with one member each.

        Sums of sums are not flattened: two huge vectors that cancel in a bucket would then wipe
        out the digits of every honest vector added between them.
        """
        if self._rows[1].shape[1] > 1:
            self._store()
        return self._rows

    def subset(self, rows: Indices) -> Cloud:
        vectors, members, shares = self._rows
        return CpuCloud((vectors, members[rows], shares[rows]), self._owned)

    def scaled(self, factors: Array) -> Cloud:
        vectors, members, shares = self._unmixed()
        return CpuCloud((vectors, members, shares * factors[:, None]), self._owned)

    def bucketed(self, size: int, seed: int) -> Cloud:
        shares = mixing.bucket_shares(self.count, size)
        return self._grouped(mixing.draw_buckets(seed, self.count, shares), shares)

    def _means(self, groups: Indices) -> Cloud:
        # Sorted, equal groups have equal means to the bit.
        return self._grouped(np.sort(groups), np.full(groups.shape, 1 / groups.shape[1]))

    def _grouped(self, groups: Indices, parts: Array) -> Cloud:
        vectors, members, shares = self._unmixed()
        if not self._stored:
            groups, parts = members[:, 0][groups], shares[:, 0][groups] * parts
        return CpuCloud((vectors, groups, parts), self._owned)

    def _centred_gram(self) -> Array:
        products = gram.centred_gram(self._rows, -1)
        if gram.is_off_centre(products):
            centre = int(self.squared_distances(self.median()).argmin())
            return gram.centred_gram(self._rows, centre)
        return products

    def squared_distances(self, point: Tensor | None) -> Array:
        return self._distances(None if point is None else _contiguous(point))

    def squared_distances_to_row(self, index: int) -> Array:
        return self._distances(self._rows[0][index] if self._stored else to_array(self.row(index)))

    def _distances(self, point: Array | None) -> Array:
        return mixing.squared_distances(self._rows, point)

    def row(self, index: int) -> Tensor:
        if self._stored:
            return to_tensor(self._rows[0][index].copy())
        return self.mean_of(np.array([index]))

    def origin(self) -> Tensor:
        return to_tensor(np.zeros(self._rows[0].shape[1], self._rows[0].dtype))

    def blend(self, weights: Array, point: Tensor | None = None) -> Tensor:
        anchor = None if point is None else _contiguous(point)
        return to_tensor(mixing.blend(self._rows, weights, anchor))

    def step(self, weights: Array, point: Tensor) -> tuple[Tensor, Array]:
        moved, squares = mixing.blend_and_measure(self._rows, weights, _contiguous(point))
        return to_tensor(moved), squares

    def _central_mean(self, drop: int, by_distance: bool) -> Tensor:
        if self.count > order.MOST_ROWS:
            return super()._central_mean(drop, by_distance)
        mean, squares = order.central_mean(self._rows, drop, by_distance)
        self._saw_squares(squares)
        return to_tensor(mean)

    def _saw_squares(self, squares: float) -> None:
        """Told the sum of all squares, which a sort yields for nothing."""


def _contiguous(point: Tensor) -> Array:
    return np.ascontiguousarray(to_array(point))
