"""A mean loss over rows for a linear model on the CPU, computed by kernels."""

import math
from typing import Any

import numpy as np
from torch import Tensor

from phalanx.data.shares import Shares
from phalanx.kernels import linear
from phalanx.kernels.bridge import to_array, to_tensor
from phalanx.kernels.jit import Array, Indices
from phalanx.models.flat import FlatModel
from phalanx.objectives.network import NetworkOracle
from phalanx.objectives.oracle import Batch, Oracle
from phalanx.objectives.penalty import Penalty
from phalanx.objectives.rowloss import RowLoss

_CHUNK_ROWS = 65_536


class LinearOracle(NetworkOracle):
    """Gives the same answers as its base class, and keeps sparse rows sparse."""

    def __init__(self, model: FlatModel, shares: Shares, loss: RowLoss, penalty: Penalty) -> None:
        super().__init__(model, shares, loss, penalty)
        assert loss.kernel is not None
        self.output_count = math.prod(model.output_shape)
        task = shares.matrix, shares.labels, self.output_count, loss.kernel
        self._problem, self._unpenalised = (*task, penalty.l2, penalty.nonconvex), (*task, 0.0, 0.0)

    def gradients(self, points: Tensor, batch: Batch) -> Tensor:
        self.samples += batch.rows.size
        return self._compute(self._problem, batch.rows, batch.factors, to_array(points), None)

    def differences(self, points: Tensor, previous: Tensor, batch: Batch) -> Tensor:
        self.samples += 2 * batch.rows.size
        now, then = to_array(points), to_array(previous)
        return self._compute(self._problem, batch.rows, batch.factors, now, then)

    def _compute(
        self,
        problem: tuple[Any, ...],
        rows: Indices,
        factors: Array | None,
        points: Array,
        previous: Array | None,
    ) -> Tensor:
        out = np.empty((len(rows), points.shape[-1]), points.dtype)
        linear.gradients(problem, rows, factors, points, previous, out)
        return to_tensor(out)

    def descend(self, points: Tensor, batch: Batch, lr: float) -> None:
        if self.penalty.smoothness or batch.factors is not None or not points.is_contiguous():
            Oracle.descend(self, points, batch, lr)
        else:
            self.samples += batch.rows.size
            linear.descend(self._problem, batch.rows, lr, to_array(points))

    def totals(self, point: Tensor, rows: Indices) -> tuple[float, Tensor]:
        outputs = self.outputs(point, rows)[None]
        total = float(self.loss.values(outputs, self.shares.targets(rows[None])).double().sum())
        mean = self._compute(self._unpenalised, rows[None], None, to_array(point), None)
        return total, mean[0] * len(rows)

    def outputs(self, point: Tensor, rows: Indices) -> Tensor:
        points = to_array(point)[None]
        return to_tensor(
            linear.margins(self.shares.matrix, self.output_count, rows[None], points)[0]
        )

    def chunks(self, rows: Indices) -> list[Indices]:
        return [rows[start : start + _CHUNK_ROWS] for start in range(0, len(rows), _CHUNK_ROWS)]
