import copy
import random
import sys
from functools import partial

import numpy as np
import pytest
import torch
from torch import distributed, nn
from torch.utils.flop_counter import FlopCounterMode

from benchmarks import proxy_models
from phalanx import proxy
from phalanx.core.errors import InputError
from phalanx.proxy.catalogue import OPERATORS, flops
from phalanx.proxy.profiles import UNSEEN, class_mix
from phalanx.proxy.tracing import record
from tests.proxy.steps import mlp, profile_of, training

COUNTED = {
    "linear": lambda: (nn.Sequential(nn.Linear(7, 11), nn.Linear(11, 5)), torch.randn(3, 7)),
    "strided": lambda: (
        nn.Sequential(nn.Conv2d(3, 5, 3, 2), nn.Conv2d(5, 7, 1), nn.Conv2d(7, 4, (1, 5))),
        torch.randn(2, 3, 13, 19),
    ),
    "transposed": lambda: (nn.ConvTranspose2d(3, 5, 4, 2), torch.randn(2, 3, 6, 6)),
    "1d": lambda: (nn.Conv1d(3, 5, 5), torch.randn(2, 3, 30)),
    "3d": lambda: (nn.Conv3d(3, 5, 3), torch.randn(2, 3, 5, 6, 7)),
    "gru": lambda: (nn.GRU(5, 7), torch.randn(4, 3, 5)),
    "attention": lambda: (nn.TransformerEncoderLayer(8, 2, 16), torch.randn(5, 3, 8)),
}


@pytest.mark.parametrize("name", COUNTED)
def test_heavy_flops_match_pytorchs_counter(name):
    step = training(*COUNTED[name]())
    with FlopCounterMode(display=False) as counter:
        step()
    ours = sum(
        count * flops(*cell)
        for cell, count in record(step, 1).calls.items()
        if any(word in OPERATORS[cell.operator].kind for word in ("product", "convolution"))
    )
    assert ours == pytest.approx(counter.get_total_flops())


@pytest.mark.parametrize(
    ("family", "classes"),
    [
        ("mlp", {"product", "softmax"}),
        ("cnn", {"convolution", "convolution-backward", "depthwise", "depthwise-backward"}),
        ("transformer", {"normalisation", "product"}),
        ("lstm", {"lstm", "lstm-backward"}),
        ("embedding", {"indexing", "streaming"}),
    ],
)
def test_each_family_is_recognised(family, classes):
    profile = profile_of(proxy_models.training(family, 0))
    assert classes <= class_mix(profile.work).keys()
    assert profile.unknown == {}


@pytest.mark.parametrize("kind", [{}, {"foreach": True}, {"fused": True}], ids=str)
def test_the_optimiser_is_captured(kind):
    weight = nn.Parameter(torch.zeros(100_000))
    weight.grad = torch.ones(100_000)
    calls = record(torch.optim.Adam([weight], **kind).step, 1).calls
    assert calls["update", (100_000,)] >= 1


def test_an_unknown_operator_is_generic_and_reported():
    signal = torch.randn(2**18)
    profile = profile_of(lambda: torch.fft.rfft(signal))
    assert list(profile.unknown) == ["aten::_fft_r2c"]
    share = class_mix(profile.work)["generic"]
    assert share == pytest.approx(profile.unknown["aten::_fft_r2c"] / profile.seconds)
    assert share > 0.1


def test_peak_memory_counts_what_is_held_at_once():
    held = torch.zeros(1000)

    def step():
        for _ in range(5):
            (held + 1).neg()

    assert record(step, 1).peak_bytes == 3 * 4000


def test_steps_that_differ_are_averaged():
    sizes, weight = iter([9, 10, 20]), torch.zeros(30, 30)
    trace = record(lambda: torch.empty(next(sizes), 30) @ weight, 2)
    assert trace.steps == 2
    assert trace.calls == {("product-nn", (10, 30, 30)): 1, ("product-nn", (20, 30, 30)): 1}


def test_a_round_records_its_messages():
    model = nn.Linear(10, 5)

    def step():
        proxy.receive(model.state_dict())
        proxy.send(model.parameters())
        proxy.send(7)

    assert record(step, 1).message_bytes == {"receive": 55 * 4, "send": 55 * 4 + 7}


@pytest.mark.skipif(sys.platform != "linux", reason="names the loopback interface")
def test_collectives_are_seen_without_marks(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    distributed.init_process_group("gloo", store=distributed.HashStore(), rank=0, world_size=1)
    try:
        trace = proxy.capture(partial(distributed.all_reduce, torch.ones(50)))
    finally:
        distributed.destroy_process_group()
    assert trace.message_bytes == {"collective": 200}


@pytest.mark.parametrize("way", ["new", "trained", "timed", "fake", "failing"])
def test_capture_leaves_no_mark(way):
    model = nn.Sequential(nn.Linear(6, 8), nn.BatchNorm1d(8), nn.Dropout())
    optimiser = torch.optim.AdamW(model.parameters())
    schedule = torch.optim.lr_scheduler.StepLR(optimiser, 1)
    train = training(model, torch.randn(5, 6), optimiser)
    ours, theirs = torch.Generator(), np.random.default_rng(0)

    def step():
        model.train()
        train()
        schedule.step()
        random.random(), np.random.rand(), theirs.random(), torch.rand(2, generator=ours)  # noqa: NPY002
        if way == "failing":
            raise KeyError("batch")

    def state():
        tensors = {
            "model": model.state_dict(),
            "gradients": [parameter.grad for parameter in model.parameters()],
            "moments": optimiser.state_dict()["state"],
            "random": [torch.get_rng_state(), ours.get_state(), np.random.get_state()[1:]],  # noqa: NPY002
        }
        plain = random.getstate(), theirs.bit_generator.state, optimiser.param_groups[0]["lr"]
        return copy.deepcopy((tensors, (*plain, schedule.last_epoch, model.training)))

    if way != "new":
        train()
    model.eval()
    before = state()
    if way == "failing":
        with pytest.raises(InputError, match="the step failed: KeyError: 'batch'"):
            proxy.capture(step)
    elif way in ("timed", "fake"):
        proxy.Workload(build=lambda: step, **{way: True}).profile()
    else:
        assert proxy.capture(step, steps=2).calls
    after = state()
    torch.testing.assert_close(after[0], before[0], rtol=0, atol=0)
    assert after[1] == before[1]


def test_fake_tensors_give_the_profile_of_real_ones():
    def build():
        model = nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.Linear(6, 9)).double()
        return training(model, torch.randn(2, 3, 8, 8).double())

    fake, real = (
        proxy.Workload(build=build, fake=fake, timed=False).profile() for fake in (True, False)
    )
    assert fake.work == pytest.approx(real.work, rel=0.05)
    assert fake.sizes == pytest.approx(real.sizes, rel=0.05)
    assert proxy.release(fake, seed=0).dtype == "float64"


def test_a_billion_parameters_are_never_allocated_and_make_small_programs(tmp_path):
    profile = proxy.Workload(build=partial(mlp, *[16384] * 5, batch=4096)).profile()
    assert profile.sizes["memory"] > 2 * 4 * 10**9
    shared = proxy.release(profile, seed=0)
    for target in ("torch", "onnx", "c", "chakra"):
        (path,) = proxy.emit(shared, target, tmp_path / target)
        assert path.stat().st_size < 10**6


def test_a_branch_on_a_fake_value_says_how_to_go_on():
    with pytest.raises(InputError, match="--no-fake"):
        proxy.Workload(build=lambda: lambda: torch.ones(9).nonzero(), fake=True).profile()


def test_work_outside_pytorch_is_timed():
    def step():
        torch.ones(3)
        return sum(range(100_000))

    profile = proxy.Workload(build=lambda: step, steps=1).profile()
    assert max(profile.work, key=profile.work.get) == UNSEEN


@pytest.mark.parametrize(
    ("build", "cause"),
    [
        (lambda: nn.Linear(2, 2).weight, "must return a function"),
        (lambda: 1 / 0, "ZeroDivisionError"),
        (lambda: lambda: None, "does no work"),
    ],
)
def test_a_bad_workload_names_the_cause(build, cause):
    with pytest.raises(InputError, match=cause):
        proxy.Workload(build=build, timed=False).profile()
