"""Synchronous local steps, against closed forms and plain PyTorch."""

import copy
from dataclasses import replace

import numpy as np
import pytest
import torch

import phalanx
from phalanx.core.errors import InputError
from phalanx.core.memory import Memory
from phalanx.core.messages import Request
from phalanx.data.arrays import from_python
from phalanx.data.read import Loaded
from phalanx.estimators.minibatch import Minibatch, Momentum
from phalanx.estimators.recursive import Storm
from phalanx.experiment.schema import Experiment
from phalanx.experiment.simulate import prepare
from phalanx.experiment.training import Options
from phalanx.methods.local import LocalMethod
from phalanx.protocols.local.rounds import COUNT, Local
from tests.federated import PARTIES, end_point, repeated, scalar_run
from tests.problems import Always100, classification, quadratic, scalar_model, weights

UNEVEN = [repeated(PARTIES[0], 10), PARTIES[1]]
MEDIAN = {"name": "median", "bucket_size": 1}


@pytest.mark.parametrize(
    ("method", "rounds", "expected"),
    [
        ({"name": "fedavg", "local_steps": 2}, 3, 2.11395),
        ({"name": "fedgm", "local_steps": 2, "server": {"lr": 2}}, 3, 2.0346877788),
        ({"name": "fedavg", "local_steps": 2}, 60, 2.914285714),
        ({"name": "fedgm", "local_steps": 2, "server": {"lr": 2}}, 200, 2.914285714),
        ({"name": "fedavg", "local_steps": 5}, 30, 2.680532285),
        ({"name": "fedprox", "local_steps": 5, "mu": 1}, 40, 2.691780822),
        ({"name": "scaffold", "local_steps": 5}, 50, 3),
    ],
)
def test_published_values(method, rounds, expected):
    assert end_point(method, rounds) == pytest.approx(expected, abs=1e-9)


@pytest.mark.parametrize(
    ("estimator", "expected"),
    [(Momentum(Minibatch(1), 0.9), 3.2073594555), (Storm(1, 0.1), 2.177616)],
)
def test_an_exchange_averages_the_estimate_and_not_the_previous_point(estimator, expected):
    class Averaged(LocalMethod):
        averages_estimate = True

        def estimator(self):
            return estimator

    assert end_point(Averaged(lr=0.1, local_steps=2), 3) == pytest.approx(expected, abs=1e-9)


@pytest.mark.parametrize(("name", "limit"), [("fedavg", 0.955277680), ("fednova", 3.033229599)])
def test_unequal_work_biases_fedavg_and_not_fednova(name, limit):
    method = {"name": name, "lr": 0.01, "local_epochs": 1, "server": {"lr": 8}}
    assert end_point(method, 50, UNEVEN) == pytest.approx(limit, abs=1e-9)


@pytest.mark.parametrize(
    ("options", "totals", "factor"),
    [
        ({}, [3, 1], 2.5),
        ({"local_momentum": 0.5}, [1 + 1.5 + 1.75, 1], 0.75 * 4.25 + 0.25),
        ({"mu": 2}, [1 + 0.8 + 0.64, 1], 2.5),
    ],
)
def test_a_round_of_fednova(options, totals, factor):
    def update(curvature, centre, steps):
        y = velocity = 0.0
        for _ in range(steps):
            velocity *= options.get("local_momentum", 0)
            velocity += curvature * (y - centre) + options.get("mu", 0) * y
            y -= 0.1 * velocity
        return y

    parties = [repeated(quadratic(1, 2), 3), quadratic(3, 4)]
    method = {"name": "fednova", "local_epochs": 1, "weights": "rows", **options}
    expected = factor * (0.75 * update(1, 2, 3) / totals[0] + 0.25 * update(3, 4, 1) / totals[1])
    assert end_point(method, 1, parties) == pytest.approx(expected)


@pytest.mark.parametrize("options", [{}, {"local_momentum": 0.8}, {"name": "fedprox", "mu": 0.7}])
def test_a_network_follows_a_plain_pytorch_loop(options):
    """Each party holds copies of one row, so batches play no part and step counts differ."""
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(4, 5), torch.nn.Tanh(), torch.nn.Linear(5, 3))
    model, counts = model.double(), [2, 5, 1, 5]
    parties = [
        (torch.randn(1, 4).double().repeat(rows, 1), torch.full((rows,), index % 3))
        for index, rows in enumerate(counts)
    ]
    method = {"name": "fedavg", "lr": 0.2, "batch_size": 1, "local_epochs": 1, "weights": "rows"}
    result = phalanx.train(model, parties, method=method | options, rounds=2, dtype="float64")
    for _ in range(2):
        total = 0
        for features, labels in parties:
            own = copy.deepcopy(model)
            sgd = torch.optim.SGD(own.parameters(), 0.2, options.get("local_momentum", 0))
            for _ in labels:
                sgd.zero_grad()
                pairs = zip(own.parameters(), model.parameters(), strict=True)
                pull = sum((y - x.detach()).square().sum() for y, x in pairs) * options.get("mu", 0)
                (torch.nn.functional.cross_entropy(own(features), labels) + pull / 2).backward()
                sgd.step()
            total += torch.nn.utils.parameters_to_vector(own.parameters()).detach() * len(labels)
        torch.nn.utils.vector_to_parameters(total / sum(counts), model.parameters())
    torch.testing.assert_close(weights(result), total / sum(counts))


RING = [quadratic(1, 4), quadratic(2, -2), quadratic(3, 0), quadratic(4, 5)]


@pytest.mark.parametrize("options", [{}, {"fewest_steps": 1}])
def test_scaffold_is_exact_with_a_cohort(options):
    method = {"name": "scaffold", "lr": 0.03, "local_steps": 4, "cohort": 2, **options}
    assert end_point(method, 250, RING) == pytest.approx(2, abs=1e-8)


def test_scaffold_is_exact_when_replies_are_lost():
    method = {"name": "scaffold", "lr": 0.03, "local_steps": 4}
    assert end_point(method, 200, RING, clock={"dropout": 0.4}) == pytest.approx(2, abs=1e-8)


def test_scaffold_recovers_from_a_party_that_lost_its_memory():
    experiment = Experiment.make(
        {
            "model": scalar_model(),
            "objective": "squared-error",
            "parties": {"count": 2},
            "method": {"name": "scaffold", "lr": 0.1, "local_steps": 5, "batch_size": 1},
            "rounds": 80,
            "eval_every": 10,
        }
    )

    def restart(row):
        if row["round"] == 10:
            memory = training.runner.site.memory
            kept = {name: value[:1] for name, value in memory.snapshot().items()}
            memory = training.runner.site.memory = Memory(memory.hosted)
            memory.open(np.array([0]))
            memory.set("variate", kept["values/variate"])
            memory.commit(np.array([0]))
            training.agreement.protocol.forget(training.coordinator, 1)

    data = Loaded([from_python(party, "rows") for party in PARTIES], [])
    training = prepare(experiment, data, Options(callback=restart))
    assert training.run().model.weight.item() == pytest.approx(3, abs=1e-9)


def test_scaffold_does_not_drift_under_attack():
    parties = [quadratic(1, centre) for centre in (0, 1, 2, 3)]
    method = {"name": "scaffold", "local_steps": 3}
    settings = {"count": 5, "aggregator": MEDIAN, "attack": Always100()}
    assert 0 < end_point(method, 300, parties, **settings) < 3


def test_cohorts_are_uniform_and_without_repeats():
    method = {"name": "fedavg", "cohort": 2, "local_steps": 1}
    result = scalar_run(method, 400, RING, clock={})
    replies = [party["replies"] for party in result.summary["participation"]["parties"]]
    assert sum(replies) == result.history[-1]["sample_gradients"] == 800
    assert 160 < min(replies) <= max(replies) < 240


def test_parties_get_the_schedules_pace():
    method = {"name": "fedavg", "local_steps": 2, "schedule": {"name": "step", "every": 1}}
    assert end_point(method, 2, [quadratic(1, 1)]) == pytest.approx(1 - 0.9**2 * 0.99**2)


def test_an_adaptive_server_takes_the_schedules_pace_itself():
    steady, eased = (
        end_point({"name": "fedadam", "schedule": {"name": "constant", "warmup": warmup}}, 1)
        for warmup in (0, 4)
    )
    assert eased == pytest.approx(steady / 4)


def test_the_ascending_block_has_its_own_step_size_and_every_step_is_projected():
    class Boxed(LocalMethod):
        def protocol(self, plan, space):
            space = replace(space, ascending=slice(0, 1), project=lambda x: x.clamp_(max=1.5))
            descent = replace(self.descent(plan, space), ascent_lr=0.2)
            return Local(**self.shared(plan, space) | {"descent": descent})

    # The first party goes 0.4, 0.72; the second is stopped at 1.5 on its way to 2.4.
    parties = [quadratic(1, 2), quadratic(3, 4)]
    assert end_point(Boxed(lr=0.1, local_steps=2), 1, parties) == pytest.approx((0.72 + 1.5) / 2)


@pytest.mark.parametrize("attack", ["sign-flip", "bit-flip"])
def test_a_cohort_may_hold_only_attackers(attack):
    method = {"name": "fedavg", "cohort": 1, "local_steps": 1}
    settings = {"count": 4, "attack": {"name": attack, "count": 3}, "clock": {}}
    result = scalar_run(method, 20, [quadratic(1, 1)], **settings)
    honest = result.summary["participation"]["parties"][0]["replies"]
    assert 0 < honest < 20
    assert result.model.weight.item() == pytest.approx(1 - 0.9**honest * 1.1 ** (20 - honest))


def test_an_exchange_needs_no_vector():
    class Counting(Local):
        def round(self, coordinator):
            replies = coordinator.gather(Request("count", 0, extras={"rows": COUNT}))
            coordinator.move(replies.extras["rows"].sum(dim=0).double())

        def answer(self, step, request):
            return {"rows": torch.ones(len(step.parties), 1, dtype=torch.int64)}

    class Census(LocalMethod):
        def protocol(self, plan, space):
            return Counting(**self.shared(plan, space))

    assert end_point(Census(), 1, RING, attack="alie") == 4


def liar(claim, factor):
    return {"name": "false-counts", "claim": claim, "factor": factor, "count": 1}


@pytest.mark.parametrize(("claim", "share"), [(10**9, 10 / 30), (2**63 - 1, 10 / 30), (0, 1 / 81)])
def test_a_false_row_count_buys_no_more_than_the_cap(claim, share):
    parties = [repeated(quadratic(1, 1), 4)] * 21
    method = {"name": "fedavg", "local_steps": 1, "weights": "rows"}
    assert end_point(method, 1, parties, attack=liar(claim, 0)) == pytest.approx(0.1 * (1 - share))


@pytest.mark.parametrize("claim", [10**9, 0, -5])
@pytest.mark.parametrize("name", ["fednova", "fedavg", "cc-fedadam", "fedbuff"])
def test_false_counts_change_nothing_under_a_robust_rule(name, claim):
    parties = [repeated(quadratic(1, centre), 3) for centre in range(5)]
    method = {"name": name, "local_epochs": 1, "cohort": 4}
    truthful, lying = (
        end_point(method, 10, parties, aggregator=MEDIAN, attack=liar(steps, -3))
        for steps in (3, claim)
    )
    assert lying == truthful


def test_a_false_step_count_is_held_to_the_agreed_range():
    method = {"name": "fednova", "local_steps": 3}
    assert end_point(method, 3, attack=liar(10**9, 1)) == pytest.approx(end_point(method, 3))


@pytest.mark.parametrize("name", ["fedavg", "scaffold", "cc-fedadam", "fedbuff"])
def test_compression_saves_bytes_and_still_learns(name):
    parties = classification(parties=8, features=39)
    dense, sparse = (
        phalanx.train("logistic", parties, method=name, rounds=60, compressor=c, eval_every=60)
        for c in (None, {"name": "rand-k", "fraction": 0.25})
    )
    assert sparse.history[-1]["bytes_up"] < 0.45 * dense.history[-1]["bytes_up"]
    assert sparse.history[-1]["loss"] < 0.9 * sparse.history[0]["loss"]


@pytest.mark.parametrize("name", ["fedadam", "cc-fedadam"])
def test_an_adaptive_server_leaves_batch_norm_statistics_alone(name):
    model = torch.nn.Sequential(torch.nn.BatchNorm1d(6), torch.nn.Linear(6, 2))
    parties = [(x * 0.01 + 5, y) for x, y in classification(parties=4)]
    method = {"name": name, "lr": 0.1, "fewest_steps": 8, "server": {"lr": 1}}
    norm = phalanx.train(model, parties, method=method, rounds=12, eval_every=12).model[0]
    assert 0 < norm.running_var.min() <= norm.running_var.max() < 0.01
    torch.testing.assert_close(norm.running_mean, torch.full((6,), 5.0), atol=0.01, rtol=0)
    assert norm.num_batches_tracked.dtype == torch.int64


def test_a_robust_rule_tolerates_a_fifth_of_the_cohort():
    method = {"name": "fedavg", "cohort": 10}
    result = scalar_run(method, 1, PARTIES * 50, aggregator="median")
    assert "2 Byzantine of 10 parties in each round, out of 100" in result.summary["guarantee"]


def test_the_loss_is_measured_on_a_sample_of_a_large_population():
    parties = [quadratic(1, centre) for centre in (2, 4)] * 3
    row = scalar_run({"name": "fedavg", "cohort": 2}, 1, parties, eval_parties=1).history
    assert row[0]["loss"] in (2, 8)
    assert row[1]["sample_gradients"] == 20


@pytest.mark.parametrize(
    ("method", "settings", "message"),
    [
        ({"cohort": 5}, {}, "method.cohort = 5 is more than the 4 parties"),
        ({"name": "fedbuff", "cohort": 5}, {}, "method.cohort = 5 is more than the 4 parties"),
        ({"name": "fedbuff", "buffer": 5}, {}, "the buffer's size is method.cohort"),
        ({"cohort": 2}, {"byzantine": 1}, "needs 3 updates in a round"),
        ({"name": "fedasync", "cohort": 1}, {"byzantine": 1}, "raise method.cohort"),
        ({"weights": "rows"}, {"byzantine": 1}, "claiming more rows"),
        ({"weight_cap": 3}, {}, "needs method.weights"),
        ({"local_epochs": 1, "local_steps": 2}, {}, "not both"),
        ({"fewest_steps": 11}, {}, "more than method.local_steps"),
        ({"server": "adan"}, {}, "did you mean 'adam'"),
        ({"server": {"beta": 0.5}}, {}, "unknown key method.server.beta"),
        ({"name": "fednova", "mu": 1, "local_momentum": 0.5}, {}, "not both"),
        ({"name": "fedasync", "server": "adam"}, {}, "no server optimiser"),
        ({"name": "fedasync"}, {"compressor": "rand-k"}, "sends whole models"),
    ],
)
def test_settings_that_cannot_work_are_refused(method, settings, message):
    with pytest.raises(InputError, match=message):
        scalar_run({"name": "fedavg", **method}, 1, RING, **settings)
