"""A mean loss over rows for a linear model on the CPU, computed by kernels."""

import math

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
        self.problem = *task, penalty.l2, penalty.nonconvex
        """As the linear kernels take it."""

    def gradients(self, points: Tensor, batch: Batch) -> Tensor:
        self.samples += batch.rows.size
        return self._compute(batch, to_array(points), None)

    def differences(self, points: Tensor, previous: Tensor, batch: Batch) -> Tensor:
        self.samples += 2 * batch.rows.size
        return self._compute(batch, to_array(points), to_array(previous))

    def _compute(self, batch: Batch, points: Array, previous: Array | None) -> Tensor:
        out = np.empty((len(batch.rows), points.shape[-1]), points.dtype)
        linear.gradients(self.problem, batch.rows, batch.factors, points, previous, out)
        return to_tensor(out)

    def descend(self, points: Tensor, batch: Batch, lr: float) -> None:
        if self.penalty.smoothness or batch.factors is not None or not points.is_contiguous():
            Oracle.descend(self, points, batch, lr)
        else:
            self.samples += batch.rows.size
            linear.descend(self.problem, batch.rows, lr, to_array(points))

    def totals(self, point: Tensor, rows: Indices) -> tuple[float, Tensor]:
        outputs, labels = self.outputs(point, rows)[None], self.shares.targets(rows[None])
        total = float(self.loss.values(outputs, labels).double().sum())
        slopes = to_array(self.loss.slopes(outputs, labels))
        mean = np.zeros((1, len(point)), slopes.dtype)
        linear.add_row_means(self.shares.matrix, rows[None], slopes, mean)
        return total, to_tensor(mean)[0].mul_(len(rows))

    def outputs(self, point: Tensor, rows: Indices) -> Tensor:
        points = to_array(point)[None]
        return to_tensor(
            linear.margins(self.shares.matrix, self.output_count, rows[None], points)[0]
        )

    def chunks(self, rows: Indices) -> list[Indices]:
        return [rows[start : start + _CHUNK_ROWS] for start in range(0, len(rows), _CHUNK_ROWS)]
