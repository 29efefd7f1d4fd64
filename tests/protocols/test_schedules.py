"""Step-size schedules, against PyTorch's and in every method."""

import pytest
import torch
from torch.optim import lr_scheduler

import phalanx
from phalanx.protocols.method import Method
from phalanx.protocols.schedules import Schedule
from tests.problems import classification, weights


@pytest.mark.parametrize(
    ("spec", "theirs"),
    [
        ("cosine", lambda sgd: lr_scheduler.CosineAnnealingLR(sgd, 12)),
        ("step", lambda sgd: lr_scheduler.StepLR(sgd, 4, 0.1)),
        ({"name": "step", "every": 5, "factor": 0.5}, lambda sgd: lr_scheduler.StepLR(sgd, 5, 0.5)),
        ({"name": "constant", "warmup": 4}, lambda sgd: lr_scheduler.LinearLR(sgd, 1 / 4, 1, 3)),
    ],
)
def test_a_schedule_is_pytorchs(spec, theirs):
    sgd = torch.optim.SGD([torch.zeros(1)], lr=1)
    scheduler, schedule = theirs(sgd), Schedule.make(spec)
    for round in range(12):
        assert schedule.pace(round, 12) == pytest.approx(scheduler.get_last_lr()[0])
        sgd.step()
        scheduler.step()


def test_the_inverse_square_root_halves_after_three_times_its_scale():
    assert Schedule.make({"name": "inverse-sqrt", "scale": 10}).pace(30, 100) == 0.5


@pytest.mark.parametrize("name", sorted(Method.members()))
def test_every_method_follows_its_schedule(name):
    """Early in a long warm-up, the step size is almost nothing."""

    def distance(warmup):
        schedule = {"name": "constant", "warmup": warmup}
        method = {"name": name, "lr": 0.05, "batch_size": 8, "schedule": schedule}
        result = phalanx.train("logistic", classification(1) * 8, method=method, rounds=2)
        return weights(result).norm()

    assert distance(10**9) < 1e-6 * distance(0)
