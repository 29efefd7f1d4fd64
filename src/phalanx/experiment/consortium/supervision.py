"""Training among parties that come and go: a round is completed, or it leaves no trace."""

import threading
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import TypeVar

from phalanx.aggregators.defence import Defence
from phalanx.core.errors import BudgetSpent, RunError
from phalanx.core.messages import Arrays
from phalanx.core.random import Key
from phalanx.experiment.result import Result
from phalanx.experiment.schema import Experiment
from phalanx.experiment.training import Options, Training
from phalanx.protocols.coordinator import Coordinator
from phalanx.runners.network.deadlines import Abandoned
from phalanx.runners.network.runner import Network

_Value = TypeVar("_Value")
_Mark = tuple[Arrays, Arrays, list[int]]


class Supervised(Training):
    """The ordinary training loop, with each round run as a transaction."""

    runner: Network

    def __init__(
        self, experiment: Experiment, runner: Network, defence: Defence, key: Key, options: Options
    ) -> None:
        super().__init__(experiment, runner, defence, key, options)
        self._defence = defence
        self.play = partial(self._round, self.play)
        self._start: _Mark | None = None
        runner.deadlines.on_waiting = self.checkpoint_start

    def run(self) -> Result:
        """Train, and send every party the outcome. After an interruption they wait instead."""
        try:
            result = super().run()
        except RunError as error:
            status = "failed" if error.result is None else error.result.summary["status"]
            with suppress(RunError):
                self.runner.finish({"status": status}, {})
            raise
        summary, state = result.summary, self.coordinator.state
        final = {name: str(float(value)) for name, value in summary["final"].items()}
        self.runner.finish(
            {"status": summary["status"], "rounds": summary["rounds"], "final": final},
            {name: state[name] for name in ("point", "buffers") if name in state},
        )
        return result

    def _train(self, interrupted: threading.Event) -> str:
        if self.runner.deadlines.interrupted.is_set():
            interrupted.set()
        self.runner.deadlines.interrupted = interrupted
        try:
            return super()._train(interrupted)
        except KeyboardInterrupt:
            if self._start is None:
                raise
            self._go_back(self._start)
            return "interrupted"

    def _round(self, play: Callable[[Coordinator], None], coordinator: Coordinator) -> None:
        self._attempt(partial(play, coordinator))

    def _evaluate(self) -> bool:
        return bool(self._attempt(super()._evaluate))

    def _draw(self) -> int:
        return self._attempt(super()._draw) or self.coordinator.round + 1

    def _attempt(self, action: Callable[[], _Value]) -> _Value | None:
        """The action's result, or `None` if it had to be skipped."""
        while True:
            for party in self.runner.take_lost():
                self.agreement.protocol.forget(self.coordinator, party)
            self._start = start = self._mark()
            try:
                result = action()
            except Abandoned as abandoned:
                self._go_back(start)
                if abandoned.repeat:
                    continue
                result = None
            except BudgetSpent:
                self._go_back(start)
                raise
            self._start = None
            return result

    def _mark(self) -> _Mark:
        """Tensors are replaced and never changed, so shallow copies are enough to go back to."""
        return dict(self.coordinator.state), dict(self._defence.state), self.runner.tags

    def _go_back(self, mark: _Mark) -> None:
        state, remembered, self.runner.tags = mark
        # In place, because a round in progress holds these dictionaries.
        for now, old in ((self.coordinator.state, state), (self._defence.state, remembered)):
            now.clear()
            now.update(old)

    def checkpoint_start(self) -> None:
        """Save the run as it was before the round in progress, if there is one."""
        now = self._mark()
        self._go_back(self._start or now)
        self._checkpoint()
        self._go_back(now)
