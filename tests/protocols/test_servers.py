"""Server optimisers alone, against published values and PyTorch's optimisers."""

import pytest
import torch

from phalanx.core.errors import InputError
from phalanx.protocols.local.servers import Server


def path(spec, updates, rounds=1000):
    server, state, point, points = Server.make(spec), {}, torch.zeros(1, dtype=torch.float64), []
    for round, update in enumerate(updates):
        point = point - server.step(state, torch.full_like(point, update), round, rounds)
        points.append(point.item())
    return points


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("adagrad", [-0.009990010, -0.019080465, -0.021931024]),
        ("adam", [-0.099009901, -0.189553769, -0.218057713]),
        ("amsgrad", [-0.099009901, -0.189108911, -0.217612855]),
    ],
)
def test_adaptive_values(name, expected):
    assert path({"name": name, "lr": 0.1}, [1, 0.01, -0.5]) == pytest.approx(expected, abs=1e-9)


def test_yogi_moves_its_second_moment_by_a_share_of_the_new_square():
    momenta, seconds = [0.1, 0.091, 0.0319], [0.01, 0.01 - 1e-6, 0.01 - 1e-6 + 0.0025]
    steps = [0.1 * m / (v**0.5 + 1e-3) for m, v in zip(momenta, seconds, strict=True)]
    assert path({"name": "yogi", "lr": 0.1}, [1, 0.01, -0.5])[-1] == pytest.approx(-sum(steps))


@pytest.mark.parametrize("name", ["momentum", "nesterov"])
def test_momentum_is_pytorchs_with_a_damped_step(name):
    updates, point = [1, -2, 0.5, 3], torch.zeros(1, dtype=torch.float64)
    optimiser = torch.optim.SGD([point], lr=0.2, momentum=0.9, nesterov=name == "nesterov")
    for update in updates:
        point.grad = torch.full_like(point, update)
        optimiser.step()
    assert path({"name": name, "lr": 2}, updates)[-1] == pytest.approx(point.item())


@pytest.mark.parametrize(("lr", "stable"), [(5.93, True), (5.945, False)])
def test_fedgm_is_stable_up_to_its_bound(lr, stable):
    server, state, point = Server.make({"name": "fedgm", "lr": lr}), {}, torch.ones(1).double()
    for round in range(3000):
        point = point - server.step(state, point, round, 3000)
    assert abs(point.item()) < 0.01 if stable else abs(point.item()) > 100


def test_multistage_keeps_its_invariant_across_stages():
    server, state, point = Server.make("multistage"), {}, torch.zeros(1, dtype=torch.float64)
    ends, lrs, betas = zip(*server.timetable(1000), strict=True)
    assert (ends, lrs) == ((143, 429, 1000), (2, 1, 0.5))
    assert betas == pytest.approx((0.9, 0.947368, 0.972973), abs=1e-6)
    expected = 0.0
    for round in range(1000):
        update = torch.full_like(point, (round * 7) % 5 - 1.5)
        point = point - server.step(state, update, round, 1000)
        expected -= (2 if round < 143 else 1 if round < 429 else 0.5) * update.item()
        assert (point - 12.6 * state["server/momentum"]).item() == pytest.approx(expected, abs=1e-9)


@pytest.mark.parametrize("stages", [[], [0.5], [1, 2]])
def test_stages_must_fall_from_one(stages):
    with pytest.raises(InputError, match="starts at 1 and never rises"):
        Server.make({"name": "multistage", "stages": stages})
