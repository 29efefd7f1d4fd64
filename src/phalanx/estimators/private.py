"""Record-level privacy: the only gradient on offer is clipped and noisy (Abadi et al., 2016)."""

from typing import NoReturn

import numpy as np
from torch import Tensor

from phalanx.core.errors import RunError
from phalanx.data.shares import Shares
from phalanx.estimators.clipping import Clipper, GeneralClipper, LayeredClipper, LinearClipper
from phalanx.estimators.convolutional import ConvolutionalClipper, is_convolutional
from phalanx.kernels.jit import Indices
from phalanx.models.layered import Layered
from phalanx.objectives.linear import LinearOracle
from phalanx.objectives.network import NetworkOracle
from phalanx.objectives.oracle import Batch, Oracle
from phalanx.privacy.entropy import Entropy
from phalanx.privacy.mechanism import Mechanism

_NO_ROWS = np.empty((0, 0), np.int64)


class PrivateOracle(Oracle):
    """Stands between an estimator and the rows, so that any estimator on top is private too.

    Each call takes a fresh Poisson sample, whatever batch it is given. The sum of clipped
    gradients and noise is divided by the public `batch_size`, never by the sample's size.
    Its `shares` are empty but for the public row count, and it answers nothing else.
    """

    def __init__(
        self, inner: NetworkOracle, mechanism: Mechanism, clip: float, batch_size: int
    ) -> None:
        parties = len(inner.shares.counts)
        spans = np.zeros(parties, np.int64), np.full(parties, round(batch_size / mechanism.rate))
        super().__init__(inner.model, Shares(_NO_ROWS, _NO_ROWS, *spans, inner.shares.device))
        self.paid = 0
        """How many more calls the ledger has been charged for."""
        self._clipper, self._penalty = clipper_for(inner, clip), inner.penalty
        self._starts, self._counts = inner.shares.starts, inner.shares.counts
        self._rate, self._deviation = mechanism.rate, mechanism.noise * clip
        self._batch_size = batch_size
        self._entropy = Entropy()

    def draw(self, parties: Indices, size: int, seed: int, importance: bool = False) -> Batch:
        return Batch(parties, _NO_ROWS, seed)

    def gradients(self, points: Tensor, batch: Batch) -> Tensor:
        if self.paid <= 0:
            raise RunError("the method asked for more private gradients than a round pays for")
        self.paid -= 1
        parties = batch.parties
        self.samples += self._batch_size * len(parties)
        sample = self._entropy.sample(self._starts[parties], self._counts[parties], self._rate)
        sums = self._clipper.sums(points, *sample)
        noisy = self._entropy.noised(sums, self._deviation, 1 / self._batch_size)
        return self._penalty.add_gradient(points, noisy)

    def _refuse(self, *arguments: object, **options: object) -> NoReturn:
        raise RunError("under record-level privacy, a method gets only noisy batch gradients")

    full_gradients = evaluate = smoothness = outputs = inputs = _refuse


def clipper_for(oracle: NetworkOracle, clip: float) -> Clipper:
    """The fastest clipper that is exact for the model and the loss."""
    if isinstance(oracle, LinearOracle):
        return LinearClipper(oracle, clip)
    # A user's loss might compare the rows of a batch, so it only ever sees one.
    if oracle.loss.kernel is not None:
        if isinstance(oracle.engine, Layered):
            return LayeredClipper(oracle, clip)
        if is_convolutional(oracle.model):
            return ConvolutionalClipper(oracle, clip)
    return GeneralClipper(oracle, clip)
