import numpy as np
import pytest
import torch

import phalanx
from phalanx import InputError
from phalanx.objectives import Conditional
from tests.nested import final_point, held, set_up, with_unit_noise
from tests.problems import classification, quadratic, scalar_model, weights

PAIR = [quadratic(1, 0), quadratic(3, 4)]
NAMES = ["fcsg", "fcsg-m", "acc-fcsg-m"]


def solve(name, lr, local_steps, rounds, objective="squared-error"):
    method = {"name": name, "lr": lr, "local_steps": local_steps}
    return final_point(PAIR, objective=objective, method=method, rounds=rounds).item()


@pytest.mark.parametrize(
    ("name", "early", "limit"),
    [
        ("fcsg", 2.11395, 2.864356581),
        ("fcsg-m", 3.2073594555, 2.959169026),
        ("acc-fcsg-m", 2.177616, 2.944389944),
    ],
)
def test_trajectories_and_limits(name, early, limit):
    assert solve(name, 0.1, 2, 3) == pytest.approx(early, abs=1e-9)
    assert solve(name, 0.02, 10, 500) == pytest.approx(limit, abs=1e-9)


def test_without_memory_the_three_methods_coincide():
    plain, *others = (
        weights(phalanx.train("logistic", classification(), method=method, rounds=3))
        for method in ["fcsg", *({"name": name, "momentum": 0} for name in NAMES[1:])]
    )
    assert plain.abs().max() > 0.1
    for other in others:
        torch.testing.assert_close(other, plain)


def test_storm_uses_one_batch_for_both_gradients():
    method = {"name": "acc-fcsg-m", "lr": 0.1, "local_steps": 1, "batch_size": 1}
    training = set_up([with_unit_noise(*quadratic(1, 0))], method=method)
    coordinator, errors = training.coordinator, []
    for coordinator.round in range(3000):
        point = coordinator.state["point"].item()
        training.agreement.protocol.round(coordinator)
        errors.append(held(training, "estimate").item() - point)
    assert np.var(errors[100:]) == pytest.approx(0.1 / 1.9, rel=0.25)


def test_the_first_batch_may_be_larger():
    method = {"name": "acc-fcsg-m", "batch_size": 4, "first_batch_size": 100, "local_steps": 3}
    result = phalanx.train("logistic", classification(2), method=method, rounds=1)
    assert result.history[-1]["sample_gradients"] == 2 * (100 + 2 * 2 * 4)


class Scaled(Conditional):
    """`(x E[eta] - 2)^2 / 2` for `eta ~ Normal(1, 1)`."""

    def sample(self, batch, count, generator):
        return 1 + torch.randn(len(batch.inputs), count, generator=generator)

    def inner(self, model, samples, batch):
        return samples * model.weight[0, 0]

    def outer(self, means, batch):
        return (means - 2) ** 2 / 2


@pytest.mark.parametrize(("name", "samples"), list(zip(NAMES, (1, 10, 100), strict=True)))
def test_the_bias_falls_with_the_inner_samples(name, samples):
    method = {"name": name, "lr": 0.05, "local_steps": 5, "batch_size": 512}
    found = final_point(PAIR, objective=Scaled(inner_samples=samples), method=method, rounds=25)
    assert found.item() == pytest.approx(2 / (1 + 1 / samples), abs=0.03)


class Identity(Conditional):
    def sample(self, batch, count, generator):
        return batch.inputs[:, None].expand(-1, count, -1)

    def inner(self, model, samples, batch):
        return (model(samples)[..., 0] - batch.labels[:, None]) ** 2 / 2

    def outer(self, means, batch):
        return means


class Branching(Identity):
    def outer(self, means, batch):
        return means if means.sum() >= 0 else -means


@pytest.mark.parametrize("objective", [Identity(), Branching()])
def test_an_identity_outer_function_gives_local_sgd(objective):
    assert solve("fcsg", 0.1, 2, 3, objective) == pytest.approx(2.11395)


class Averaged(Scaled):
    def inner(self, model, samples, batch):
        return super().inner(model, samples, batch).mean(dim=1)


class Broadcast(Scaled):
    def outer(self, means, batch):
        return means[:, None] - batch.labels


@pytest.mark.parametrize(
    ("objective", "cause"), [(Averaged(), r"inner\(\) gave shape"), (Broadcast(), "one value per")]
)
def test_a_users_mistake_is_named(objective, cause):
    with pytest.raises(InputError, match=cause):
        phalanx.train(scalar_model(), PAIR, objective=objective)


@pytest.mark.parametrize(("second_order", "limit"), [(True, 49 / 19), (False, 2.8)])
def test_maml_keeps_the_hessian(second_order, limit):
    maml = {"name": "maml", "loss": "squared-error", "inner_lr": 0.1, "second_order": second_order}
    assert solve("fcsg", 0.5, 1, 50, maml) == pytest.approx(limit, abs=1e-9)
