"""The one training loop, for every method and runner."""

import math
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np
from torch import Tensor

from phalanx.aggregators.defence import Defence
from phalanx.core.errors import BudgetSpent, DivergenceError, InputError, RunError
from phalanx.core.memory import nest, unnest
from phalanx.core.random import Key
from phalanx.experiment.checkpoint import Checkpoint
from phalanx.experiment.folder import FORMAT_VERSION, RunFolder
from phalanx.experiment.minimum import known_minimum
from phalanx.experiment.predictor import Predictor
from phalanx.experiment.process import Stopwatch, deferred_interrupts, reusing_memory, threads_for
from phalanx.experiment.result import Result
from phalanx.experiment.schema import Experiment
from phalanx.protocols.coordinator import Coordinator
from phalanx.protocols.drawn import adopt_drawn, is_due, keep_drawn
from phalanx.protocols.evaluation.surveys import evaluate
from phalanx.protocols.schedules import Constant
from phalanx.protocols.setup import set_up
from phalanx.runners.base import Runner

Row = dict[str, float]

_BLOW_UP = 1e6
"""A loss this many times the starting one has diverged, though it has not yet overflowed."""
_TICK_SECONDS = 0.1
_MAY_CHANGE = ("rounds", "eval_every", "checkpoint_seconds", "device", "alone", "network")


@dataclass(frozen=True)
class Options:
    """How a run is kept and watched. None of this changes its result."""

    folder: RunFolder | None = None
    resume: bool = False
    report: bool = True
    callback: Callable[[Row], object] | None = None
    """Gets each row of metrics; returning `True` stops the run."""
    progress: Callable[[int, Row], None] | None = None
    """Gets the round and the latest metrics several times a second."""
    fingerprint: str = ""
    """Identifies the data, so that a run is not resumed on other rows."""
    minimum: bool = False
    """Whether to seek a convex problem's minimum for the report, by further evaluations."""
    appendix: Callable[[], dict[str, Any]] | None = None
    """Gives further JSON for the summary of a run that finishes."""


class Training:
    """Sets a run up on construction; `run` then trains it."""

    def __init__(
        self, experiment: Experiment, runner: Runner, defence: Defence, key: Key, options: Options
    ) -> None:
        self.runner, self.options = runner, options
        folder = None if options.folder is None else options.folder.path
        self.agreement = set_up(experiment, runner, defence, key, folder)
        assert isinstance(self.agreement.plan, Experiment)
        self.experiment = self.agreement.plan
        self.coordinator = self.agreement.coordinator
        self.play: Callable[[Coordinator], None] = self.agreement.protocol.round
        self.stopwatch = Stopwatch()
        self.history: list[Row] = []
        self._details: dict[str, Any] = {}
        self._saved_at = time.monotonic()
        if options.folder is not None:
            if options.resume:
                self._restore(options.folder)
            options.folder.begin(self.experiment.table(), self.agreement.schema)

    def run(self) -> Result:
        """Train. Whatever stops the run, its folder is left readable."""
        size = self.coordinator.size * self.experiment.method.inputs(self.experiment)
        stack = size * self.coordinator.space.start.element_size()
        with threads_for(size), reusing_memory(stack), deferred_interrupts() as interrupted:
            try:
                status = self._train(interrupted)
                self._checkpoint()
            except DivergenceError as cause:
                error = DivergenceError(self._diagnosis(cause))
                error.result = self._finish("diverged", str(error))
                raise error from None
            except RunError as error:
                with suppress(RunError):  # a full disk fails here too, and the first cause matters
                    error.result = self._finish("failed", str(error))
                raise
            result = self._finish(status)
        if status == "interrupted":
            raise KeyboardInterrupt
        return result

    def _train(self, interrupted: threading.Event) -> str:
        experiment, coordinator = self.experiment, self.coordinator
        evaluations = 100 if experiment.model.is_linear else 20
        every = experiment.eval_every or max(math.ceil(experiment.rounds / evaluations), 1)
        stop = self._evaluate()
        while not (stop or interrupted.is_set() or coordinator.round >= experiment.rounds):
            due = min((coordinator.round // every + 1) * every, experiment.rounds)
            try:
                self._advance(min(due, self._draw()), interrupted)
            except BudgetSpent:
                self._evaluate()
                return "budget-spent"
            if coordinator.round == due or interrupted.is_set():
                stop = self._evaluate()
            if self.options.progress is not None:
                self.options.progress(coordinator.round, self.history[-1])
            if time.monotonic() - self._saved_at >= experiment.checkpoint_seconds:
                self._checkpoint()
        if coordinator.round >= experiment.rounds:
            return "finished"
        return "stopped" if stop else "interrupted"

    def _draw(self) -> int:
        """If the output is a drawn iterate, offer this one. Returns the round to stop at next."""
        if self.experiment.output == "last":
            return self.experiment.rounds
        if is_due(self.coordinator):
            self.agreement.protocol.collect(self.coordinator)
        return keep_drawn(self.coordinator)

    def _advance(self, until: int, interrupted: threading.Event) -> None:
        """Run rounds up to `until`, but return after a tick so that the caller stays responsive."""
        coordinator, rounds = self.coordinator, self.experiment.rounds
        play, schedule = self.play, self.experiment.method.schedule
        varies = schedule != Constant()
        deadline = time.monotonic() + _TICK_SECONDS
        with self.stopwatch.running():
            for round in range(coordinator.round, until):
                if varies:
                    coordinator.pace = schedule.pace(round, rounds)
                play(coordinator)
                coordinator.round = round + 1
                if interrupted.is_set() or time.monotonic() > deadline:
                    break

    def _evaluate(self) -> bool:
        """Add a row of metrics; says whether the callback asks to stop."""
        coordinator, history = self.coordinator, self.history
        self.agreement.protocol.collect(coordinator)
        metrics, self._details = evaluate(coordinator)
        row = {
            "round": coordinator.round,
            "sample_gradients": metrics.pop("sample_gradients"),
            **self.runner.metrics(),
            "seconds": self.stopwatch.seconds,
            **metrics,
            **self.agreement.protocol.metrics(coordinator),
            **coordinator.metrics(),
        }
        repeated = bool(history) and history[-1]["round"] == coordinator.round
        history[len(history) - repeated :] = [row]
        if self.options.folder is not None:
            self.options.folder.write_metrics(history)
        first = next((row["loss"] for row in history if "loss" in row), 0)
        if "loss" in row and not abs(row["loss"]) <= _BLOW_UP * max(abs(first), 1):
            raise DivergenceError(f"the loss is {row['loss']:.3g}")
        return self._asks_to_stop(dict(row))

    def _asks_to_stop(self, row: Row) -> bool:
        try:
            answer = self.options.callback and self.options.callback(row)
        except Exception as error:
            if self.options.folder is not None:
                self._checkpoint()
                self._finish("failed", f"the callback raised {type(error).__name__}: {error}")
            raise
        return isinstance(answer, bool | np.bool_ | Tensor) and bool(answer)

    def _diagnosis(self, cause: DivergenceError) -> str:
        experiment = self.experiment
        advice = f"try a smaller method.lr than {experiment.method.lr:.3g}"
        if experiment.attackers > experiment.tolerated:
            advice = f"{experiment.attackers} attack, and the run tolerates {experiment.tolerated}"
        return f"the run diverged in round {self.coordinator.round}: {cause}; {advice}"

    def _checkpoint(self) -> None:
        if self.options.folder is not None:
            arrays = nest(coordinator=self.coordinator.snapshot(), runner=self.runner.snapshot())
            record = {
                "settings": self.experiment.table(),
                "fingerprint": self.options.fingerprint,
                "history": self.history,
                "seconds": self.stopwatch.seconds,
            }
            Checkpoint(arrays, record).save(self.options.folder)
        self._saved_at = time.monotonic()

    def _restore(self, folder: RunFolder) -> None:
        checkpoint = Checkpoint.load(folder, self.experiment.device)
        if checkpoint is None:
            folder.check_restartable()
            return
        record = checkpoint.record
        if record["fingerprint"] != self.options.fingerprint:
            raise InputError(f"cannot resume {folder.path}: the data has changed since that run")
        experiment, planned = self.experiment, record["settings"]["rounds"]
        try:
            _check_same(record["settings"], experiment.table())
        except InputError as error:
            if experiment.privacy and experiment.privacy.noisy and experiment.rounds != planned:
                raise InputError(f"{error}, as its budget was fitted to {planned} rounds") from None
            raise
        self.coordinator.restore(unnest(checkpoint.arrays, "coordinator"))
        if self.coordinator.round > self.experiment.rounds:
            raise InputError(
                f"cannot resume {folder.path} with rounds = {self.experiment.rounds}: it has "
                f"already run {self.coordinator.round}"
            )
        self.runner.restore(unnest(checkpoint.arrays, "runner"))
        self.history, self.stopwatch.seconds = record["history"], record["seconds"]
        folder.write_metrics(self.history)

    def _finish(self, status: str, message: str | None = None) -> Result:
        coordinator, experiment, folder = self.coordinator, self.experiment, self.options.folder
        counters = {"round", "sample_gradients", "seconds", "bytes_up", "bytes_down"}
        last = self.history[-1] if self.history else {}
        extras: dict[str, Any] = {}
        if experiment.output == "drawn" and status in ("finished", "stopped", "budget-spent"):
            self._draw()
            extras["drawn_round"] = adopt_drawn(coordinator)
            metrics, self._details = evaluate(coordinator)
            last = last | metrics
        if self.options.minimum and "loss" in last and status not in ("interrupted", "failed"):
            minimum = known_minimum(self.agreement, self.options.fingerprint)
            extras |= {} if minimum is None else {"minimum": minimum}
        if self.options.appendix is not None and status == "finished":
            extras |= self.options.appendix()
        summary = {
            "format_version": FORMAT_VERSION,
            "status": status,
            **({} if message is None else {"message": message}),
            "rounds": coordinator.round,
            "train_seconds": self.stopwatch.seconds,
            "guarantee": experiment.guarantee(),
            "within_guarantee": experiment.attackers <= experiment.tolerated,
            "final": {name: value for name, value in last.items() if name not in counters},
            **extras,
            **coordinator.details(),
            **self._details,
            **self.agreement.protocol.details(coordinator),
            **self.runner.details(),
        }
        state = coordinator.state
        model = self.agreement.model.export(state["point"], state.get("buffers"))
        if folder is not None:
            if status != "diverged":
                folder.write_model(model)
            folder.write_json("summary.json", summary)
            if self.options.report:
                from phalanx.report.run import render_run  # Matplotlib is slow to import

                folder.write("report.html", render_run(folder.path).encode())
        out = None if folder is None else folder.path
        predictor = Predictor(model, self.agreement.schema, experiment.data)
        return Result(model, self.history, summary, experiment.table(), out, predictor)


def _check_same(saved: dict[str, Any], now: dict[str, Any], prefix: str = "") -> None:
    for key in {**saved, **now}:
        old, new, path = saved.get(key), now.get(key), prefix + key
        if path in (*_MAY_CHANGE, "data.train", "data.test"):
            continue
        if isinstance(old, dict) and isinstance(new, dict):
            _check_same(old, new, f"{path}.")
        elif old != new:
            raise InputError(f"cannot resume with {path} = {new!r}: the run used {old!r}")
