"""Model-agnostic meta-learning as a conditional problem."""

from collections.abc import Iterator
from typing import Literal, Self

import numpy as np
import torch
from pydantic import Field, NonNegativeFloat, PositiveInt, model_validator
from torch import Tensor

from phalanx.core.errors import InputError
from phalanx.core.facts import Facts
from phalanx.data.schema import Schema, Task
from phalanx.data.shares import Shares
from phalanx.kernels import sampling
from phalanx.kernels.jit import Array, Indices
from phalanx.models.flat import FlatModel
from phalanx.objectives.autograd import AutogradOracle
from phalanx.objectives.base import Objective, Space
from phalanx.objectives.batched import SAMPLED_ROWS, predictions
from phalanx.objectives.episodes import Episodes
from phalanx.objectives.losses import SquaredError
from phalanx.objectives.oracle import Batch, Oracle

_EVALUATED_EPISODES = 8
_TEST_DRAWS = 12


class Maml(Objective):
    """The loss on a task's query rows, after a step on its support rows (Finn et al., 2017).

    Each party is one task, and a batch is its query rows. With `ways`, each party draws few-shot
    episodes from its classes instead, and `method.batch_size` counts episodes. Evaluation adapts
    to each test set in the same way, and adds `test_adapted_loss` and `test_adapted_accuracy`.
    """

    name = "maml"

    loss: Literal["cross-entropy", "squared-error"] = "cross-entropy"
    """The loss of both the support and the query rows."""
    inner_lr: NonNegativeFloat | None = None
    """The step size of adaptation. Default: a safe one, from the data's smoothness."""
    shots: PositiveInt = 5
    """Support rows: for each class of an episode, and otherwise in all."""
    ways: int | None = Field(None, ge=2, le=1000)
    """Classes in an episode. The model has this many outputs, and test classes may be new."""
    queries: PositiveInt = 15
    """Query rows for each class of an episode."""
    steps: PositiveInt = 1
    """Adaptation steps in training."""
    test_steps: PositiveInt = 3
    """Adaptation steps in testing."""
    second_order: bool = True
    """Whether to differentiate through the adaptation. Without it, the limit differs."""

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.ways is None and self.queries != Maml.model_fields["queries"].default:
            raise InputError("objective.queries needs objective.ways; use method.batch_size")
        if self.ways is not None and self.loss != "cross-entropy":
            raise InputError('objective.ways needs objective.loss = "cross-entropy"')
        return self

    @property
    def task(self) -> Task:  # type: ignore[override]
        if self.ways is not None:
            return "raw"
        return "classes" if self.loss == "cross-entropy" else "numbers"

    def outputs(self, schema: Schema) -> int:
        return self.ways or super().outputs(schema)

    def oracle(self, model: FlatModel, shares: Shares, schema: Schema) -> Oracle:
        return MamlOracle(model, shares, self)

    def space(self, model: FlatModel, schema: Schema) -> Space:
        if self.ways is not None and model.output_shape != (self.ways,):
            raise InputError(
                f"the model's output has shape {model.output_shape}, but objective.ways = "
                f"{self.ways} needs one output for each class of an episode"
            )
        return super().space(model, schema)

    def measure(self, oracle: Oracle, parties: Indices) -> dict[str, Array]:
        if self.inner_lr is not None:
            return {}
        return {"inner_smoothness": oracle.smoothness(oracle.model.start, parties)}

    def resolve(self, facts: Facts) -> Self:
        if self.inner_lr is not None:
            return self
        if not facts.high("inner_smoothness") > 0:
            raise InputError("every feature is zero, so objective.inner_lr has nothing to go by")
        return self.replace(inner_lr=1 / (2 * facts.high("inner_smoothness")))


class MamlOracle(AutogradOracle):
    """A batch holds each task's support rows and then its query rows; `extra` counts the tasks."""

    def __init__(self, model: FlatModel, shares: Shares, objective: Maml) -> None:
        numbers = objective.loss == "squared-error"
        loss = SquaredError().row_loss(model, shares) if numbers else None
        super().__init__(model, shares, objective, loss)
        self.objective, self.support = objective, objective.shots * (objective.ways or 1)
        self.episodes = None
        if objective.ways is not None:
            self.episodes = Episodes(shares, objective.ways, objective.shots + objective.queries)

    def draw(self, parties: Indices, size: int, seed: int, importance: bool = False) -> Batch:
        if self.episodes is None:
            return Batch(
                parties, super().draw(parties, self.support + size, seed).rows, seed, None, 1
            )
        self.copies = size
        rows = self.episodes.draw(parties, sampling.party_streams(seed, parties), size)
        return Batch(parties, rows.reshape(len(parties), -1), seed, extra=size)

    def values(self, points: Tensor, inputs: Tensor, batch: Batch, part: slice) -> Tensor:
        objective = self.objective
        outputs, labels = self._adapted(
            points, inputs, batch.rows[part], batch.extra, objective.steps, objective.second_order
        )
        return self.loss.values(outputs, labels).reshape(len(points), -1).mean(dim=1)

    def _adapted(
        self, points: Tensor, inputs: Tensor, rows: Indices, tasks: int, steps: int, graph: bool
    ) -> tuple[Tensor, Tensor]:
        """Each task's outputs on its query rows after adaptation, and their labels."""
        rate, support = self.objective.inner_lr, self.support
        assert rate is not None
        rows = rows.reshape(len(points) * tasks, -1)
        inputs = inputs.view(*rows.shape, *inputs.shape[2:])
        if self.episodes is None:
            labels = self.shares.targets(rows)
        else:
            labels = torch.arange(rows.shape[1], device=points.device) % self.episodes.ways
            labels = labels.expand(rows.shape)
        weights = points if tasks == 1 else points.repeat_interleave(tasks, dim=0)
        for _ in range(steps):
            losses = self.loss.values(
                self.forward(weights, inputs[:, :support]), labels[:, :support].contiguous()
            )
            (slope,) = torch.autograd.grad(losses.sum(), weights, create_graph=graph)
            weights = weights.sub(slope, alpha=rate / support)
        return self.forward(weights, inputs[:, support:]), labels[:, support:].contiguous()

    def covering(self, party: int) -> Iterator[tuple[Batch, float]]:
        yield self._held_apart(party, 0), 1.0

    def _held_apart(self, party: int, seed: int) -> Batch:
        """A fixed batch whose query rows are not support rows, if the party has enough."""
        parties, rows = np.array([party]), self.shares.rows_of(party)
        if self.episodes is not None:
            return self.draw(parties, _EVALUATED_EPISODES, seed)
        size = np.clip(len(rows), self.support + 1, self.support + SAMPLED_ROWS)
        shuffled = np.resize(rows[sampling.permutation(seed, len(rows))], size)
        return Batch(parties, shuffled[None], seed, extra=1)

    def test_means(self, point: Tensor, party: int) -> dict[str, float]:
        objective, rows = self.objective, self.shares.rows_of(party)
        if len(rows) <= self.support:
            raise InputError(
                f"test set {party} has {len(rows)} rows, and adaptation alone takes {self.support}"
            )
        self.outputs(point, rows[:1])  # loads the buffers, and leaves training mode
        draws = [self._held_apart(party, seed) for seed in range(_TEST_DRAWS)]
        groups = [draws] if self.episodes is None else [[draw] for draw in draws]
        losses, hits = [], []
        for group in groups:
            picked = np.concatenate([draw.rows for draw in group])
            start = point.repeat(len(group), 1).requires_grad_()
            with torch.enable_grad():
                outputs, labels = self._adapted(
                    start, self.inputs(picked), picked, group[0].extra, objective.test_steps, False
                )
            losses.append(float(self.loss.values(outputs.detach(), labels).mean()))
            if objective.loss == "cross-entropy":
                hits.append(float((predictions(outputs) == labels).double().mean()))
        accuracy = {"adapted_accuracy": float(np.mean(hits))} if hits else {}
        return {"adapted_loss": float(np.mean(losses)), **accuracy}
