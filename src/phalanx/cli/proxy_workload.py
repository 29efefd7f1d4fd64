"""What the user names as a proxy's workload: their own function, or an experiment file."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from phalanx.core.code import is_reference, load_reference
from phalanx.core.errors import InputError
from phalanx.proxy.tracing import Step, receive, send
from phalanx.proxy.workload import Workload

_LINEAR_ROUNDS = 200
"""Enough to include the rare rounds in which a variance-reduced method takes full gradients."""
_NETWORK_ROUNDS = 5


def load_workload(name: str, **settings: Any) -> Workload:
    """The workload that `FILE.py:FUNCTION` or `EXPERIMENT.toml` describes."""
    if is_reference(name) or name.endswith(".py"):
        build = load_reference(name)
        if not callable(build):
            raise InputError(f"{name} must be a function that returns a step")
        return Workload(build=build, **settings)
    if settings.get("fake"):
        raise InputError("an experiment reads its data, so it cannot run on fake tensors")
    build, rounds = _experiment(Path(name))
    return Workload.make({"build": build, "steps": rounds, "fake": False, "timed": True} | settings)


def _experiment(path: Path) -> tuple[Callable[[], Step], int]:
    """A step is one simulated round: the work of every party and of the coordinator.

    Its messages are the mean party's. Numba kernels do much of the work, and all of a linear
    model's; PyTorch does not see them, so they are timed and counted as unseen work.
    """
    from phalanx.experiment.file import read_experiment
    from phalanx.experiment.simulate import prepare, with_data
    from phalanx.experiment.training import Options

    experiment, data = with_data(read_experiment(path))

    def build() -> Step:
        training = prepare(experiment, data, Options())
        coordinator, runner = training.coordinator, training.runner

        def step() -> None:
            down, up = runner.bytes_down, runner.bytes_up
            training.agreement.protocol.round(coordinator)
            coordinator.round += 1
            receive((runner.bytes_down - down) // coordinator.count)
            send((runner.bytes_up - up) // coordinator.count)

        return step

    return build, _LINEAR_ROUNDS if experiment.model.is_linear else _NETWORK_ROUNDS
