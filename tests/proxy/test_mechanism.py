import math
import random
from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from benchmarks import proxy_leakage
from phalanx.core.errors import InputError
from phalanx.proxy import Ledger, Privacy, privacy_loss, release
from phalanx.proxy.catalogue import CLASSES, OPERATORS
from phalanx.proxy.costs import Costs
from phalanx.proxy.mechanism import exact_sampler, perturb, queries, seeded_sampler
from phalanx.proxy.operators import Cell
from phalanx.proxy.privacy import UNITS
from phalanx.proxy.profiles import Profile, class_mix, distance
from tests.proxy.steps import mlp, profile_of

PRODUCT, STREAM = Cell("product-nn", (64, 64, 64)), Cell("zip", (65536,))


def made_of(work, memory=1e6):
    return Profile(work, {"memory": memory}, 4, Costs.read())


@pytest.fixture(scope="module")
def profile():
    return profile_of(mlp(93, 117, 71, 45, batch=53))


@pytest.mark.parametrize("sampler", [exact_sampler, seeded_sampler(0)], ids=["exact", "seeded"])
def test_noise_is_discrete_laplace(sampler):
    noise = sampler(np.full(5000, 7), 2.0) - 7
    # By the Dvoretzky-Kiefer-Wolfowitz bound, this fails less than once in a billion runs.
    for value in range(-8, 9):
        assert np.mean(noise <= value) == pytest.approx(stats.dlaplace.cdf(value, 0.5), abs=0.047)


def test_the_default_is_private_and_ignores_global_seeds(profile):
    def draw():
        random.seed(0), np.random.seed(0), torch.manual_seed(0)  # noqa: NPY002
        return release(profile)

    first, second = draw(), draw()
    assert (first.privacy.mode, first.seeded) == ("private", False)
    assert len({first.seconds, second.seconds, profile.seconds}) == 3
    assert first.memory_bytes != second.memory_bytes
    for words in ("epsilon 1, rho 0.01, size noise 0.02", "It hides", "does not hide"):
        assert words in first.statement


@pytest.mark.parametrize(("mode", "seed"), [("exact", None), ("coarse", None), ("private", 0)])
def test_other_releases_say_that_they_guarantee_nothing(profile, mode, seed):
    assert "no privacy guarantee" in release(profile, Privacy(mode=mode), seed=seed).statement


def test_every_cell_and_class_gets_noise_of_the_stated_scale():
    privacy, asked = Privacy(epsilon=2, class_epsilon={"product": 0.5}, size_noise=0.3), []

    def watched(counts, scale):
        asked.append((len(counts), scale / UNITS))
        return counts

    perturb(queries(made_of({PRODUCT: 1e6}), privacy), privacy, Costs.read(), watched)
    product_cells = 3 * 8**3
    others = [(1, 0.02)] * (len(CLASSES) - 1)
    assert sorted(asked) == sorted(
        [(1, 0.03), (1, 0.3), (1, 0.1), (1, 0.08), (product_cells, 0.08), *others]
    )


def test_a_release_reads_nothing_but_the_noisy_answers(profile):
    privacy, other = Privacy(epsilon=8), made_of({STREAM: 3.0})
    other = replace(other, sizes=dict.fromkeys(profile.sizes, 5.0))
    sample, answers = seeded_sampler(0), []

    def recorded(counts, scale):
        answers.append(sample(counts, scale))
        return answers[-1]

    first = perturb(queries(profile, privacy), privacy, profile.costs, recorded)
    replayed = perturb(queries(other, privacy), privacy, profile.costs, lambda *_: answers.pop(0))
    assert replayed == first


@st.composite
def profiles(draw):
    work = {}
    for name in draw(st.lists(st.sampled_from(["product-nn", "zip", "gelu", "lstm"]), min_size=1)):
        shape = tuple(draw(st.integers(1, 300)) for _ in OPERATORS[name].grid)
        work[Cell(name, shape)] = draw(st.floats(1e-4, 1))
    return made_of(work, draw(st.floats(0, 1e9)))


@given(profiles(), profiles(), st.floats(0.1, 10), st.booleans())
def test_the_loss_stays_within_the_stated_bound(one, other, epsilon, soft):
    shares = [{c: s / p.seconds for c, s in p.binned(soft).items()} for p in (one, other)]
    terms = privacy_loss(one, other, Privacy(epsilon=epsilon, soft=soft))
    bound = epsilon * distance(*shares) / 0.01
    assert bound / 2 - 1e-6 <= terms["mix"] <= bound + 1e-6
    sizes = [1 + each.sizes["memory"] for each in (one, other)]
    assert terms["memory"] == pytest.approx(abs(math.log(sizes[0] / sizes[1])) / 0.1, abs=1e-9)
    seconds = abs(math.log(one.seconds / other.seconds)) / 0.02
    assert terms["seconds"] == pytest.approx(seconds, abs=1e-9)


def test_neighbours_lose_epsilon_and_each_class_has_its_own():
    pair = made_of({PRODUCT: 0.5, STREAM: 0.5}), made_of({PRODUCT: 0.51, STREAM: 0.49})
    assert sum(privacy_loss(*pair, Privacy()).values()) == pytest.approx(1)
    stricter = Privacy(class_epsilon={"streaming": 0.2})
    assert sum(privacy_loss(*pair, stricter).values()) == pytest.approx(0.5 + 0.1)
    assert sum(privacy_loss(*pair, Privacy(mode="coarse")).values()) == math.inf


def test_an_audit_finds_some_loss_and_no_more_than_is_claimed():
    pair = made_of({PRODUCT: 0.5, STREAM: 0.5}), made_of({PRODUCT: 0.52, STREAM: 0.48})
    privacy, count = Privacy(duration=1), 200
    bounds = [
        stats.binomtest(
            sum(
                class_mix(noisy.work).get("streaming", 0) < class_mix(noisy.work)["product"] - 0.04
                for noisy in proxy_leakage.draws(each, privacy, count, seed)
            ),
            count,
        ).proportion_ci(0.95)
        for seed, each in enumerate(pair)
    ]
    assert 0 < math.log(bounds[1].low / bounds[0].high) < privacy_loss(*pair, privacy)["mix"]


def test_a_duration_withholds_every_size(profile):
    larger = replace(
        profile,
        work={cell: 64 * seconds for cell, seconds in profile.work.items()},
        sizes=dict.fromkeys(profile.sizes, 1e9),
    )
    one, other = (release(each, Privacy(duration=0.02), seed=1) for each in (profile, larger))
    assert one == other
    assert one.seconds == pytest.approx(0.02)


def test_soft_binning_removes_the_cliff_at_a_grid_boundary():
    pair = [made_of({Cell("product-nn", (64, 64, k)): 1.0}) for k in (127, 129)]
    assert privacy_loss(*pair, Privacy())["mix"] == pytest.approx(50)
    soft = privacy_loss(*pair, Privacy(soft=True))["mix"]
    assert soft == pytest.approx(50 * math.log(129 / 127, 4))


@pytest.mark.parametrize(
    "settings", [{"mode": "exact"}, {"mode": "coarse"}, {"soft": True}, {}, {"epsilon": 0.01}]
)
def test_the_calls_cost_what_was_released(profile, settings):
    shared = release(profile, Privacy(**settings), seed=0)
    counts = [pair for entry in shared.entries for pair in entry.counts()]
    paid = sum(count * profile.costs.price(*cell) for cell, count in counts)
    assert paid == pytest.approx(shared.seconds, rel=0.02)
    assert shared.seconds == pytest.approx(profile.seconds, rel=0.1)


def test_little_noise_keeps_the_cells(profile):
    shared = release(profile, Privacy(epsilon=1000, size_noise=0.001), seed=0)
    assert distance(shared.work, profile.binned()) < 0.01 * profile.seconds


def test_inversion_recovers_shapes_from_coarse_releases_only():
    profile = profile_of(mlp(93, 27, 71, 7, batch=53))
    works = {
        "coarse": [[release(profile, Privacy(mode="coarse")).work]],
        "private": [[n.work for n in proxy_leakage.draws(profile, Privacy(epsilon=64), 40, 0)]],
    }
    found = proxy_leakage.inversion([profile], works, most=1e6)
    assert found["coarse"]["recovered"] == found["coarse"]["cases"] >= 4
    assert found["private"]["released"] > 100
    assert found["private"]["recovered"] <= 0.01 * found["private"]["cases"]


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"epsilon": 0}, "epsilon"),
        ({"epsilon": math.nan}, "epsilon"),
        ({"size_noise": 0}, "size_noise"),
        ({"class_epsilon": {"atention": 1}}, "did you mean 'attention'"),
        ({"mode": "coarse", "epsilon": 1}, "no effect in coarse mode"),
        ({"duration": 1, "size_noise": 1}, "no effect with a duration"),
    ],
)
def test_bad_settings_are_refused(settings, cause):
    with pytest.raises(InputError, match=cause):
        Privacy(**settings)


def test_the_ledger_adds_losses_and_keeps_a_budget(profile, tmp_path):
    ledger = Ledger(tmp_path / "ledger", "mine")
    ledger.publish(release(profile), tmp_path / "a.json")
    second = release(profile, Privacy(epsilon=4, rho=0.02))
    with pytest.raises(InputError, match="already exists"):
        ledger.publish(second, tmp_path / "a.json")
    with pytest.raises(InputError, match=r"total epsilon to 6 at rho 0\.02"):
        ledger.publish(second, tmp_path / "b.json", budget=5)
    assert not (tmp_path / "b.json").exists()
    ledger.publish(second, tmp_path / "b.json", budget=6)
    assert ledger.summary(0.01).endswith("2. Together: epsilon 3 at rho 0.01, size noise 0.01.")
    assert Ledger(ledger.folder, "another").spent() == []
    ledger.publish(release(profile, seed=0), tmp_path / "c.json")
    assert "no guarantee" in ledger.summary(0.01)
