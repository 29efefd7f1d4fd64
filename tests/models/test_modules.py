"""Training the user's own modules."""

import copy

import numpy as np
import pytest
import safetensors.torch
import torch
from torch import nn
from torch.nn.utils import prune

import phalanx
from tests.problems import Always100, classification, weights


def normalised():
    torch.manual_seed(0)
    return nn.Sequential(nn.BatchNorm1d(6), nn.Linear(6, 8), nn.ReLU(), nn.Linear(8, 2))


class Tagger(nn.Module):
    """Token ids in; tied, frozen and recurrent weights; an integer buffer."""

    def __init__(self):
        super().__init__()
        self.embedding, self.gru = nn.Embedding(5, 8), nn.GRU(8, 8, batch_first=True)
        self.mix, self.head = nn.Linear(8, 8).requires_grad_(False), nn.Linear(8, 5, bias=False)
        self.head.weight = self.embedding.weight
        self.register_buffer("code", torch.tensor([2**40 + 1]))

    def forward(self, tokens):
        return self.head(self.mix(self.gru(self.embedding(tokens))[0][:, -1]))


@pytest.mark.parametrize("method", ["br-sgdm", "byz-vr-marina", "sgd"])
def test_batch_norm_statistics_are_shared_and_advance_once_a_round(method):
    parties = [(3 * x + 10, y) for x, y in classification(rows=200)]
    method = {"name": method, "lr": 0.05}
    result = phalanx.train(normalised(), parties, method=method, rounds=60, eval_every=60)
    norm = result.model[0]
    assert norm.num_batches_tracked.dtype == torch.int64
    assert norm.num_batches_tracked == 60
    np.testing.assert_allclose(norm.running_mean, 10, atol=0.5)
    np.testing.assert_allclose(norm.running_var, 9, rtol=0.25)


def test_one_party_cannot_move_the_statistics():
    parties = classification()
    parties[4] = (parties[4][0] + 1e6, parties[4][1])
    result = phalanx.train(normalised(), parties, rounds=30, eval_every=30)
    assert result.model[0].running_mean.abs().max() < 1


def test_dropout_uses_one_mask_for_both_points_of_a_difference():
    # With a vanishing step the two points coincide, so only another mask could move the estimate.
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(6, 8), nn.Dropout(0.5), nn.Linear(8, 2)).double()
    start = nn.utils.parameters_to_vector(model.parameters()).detach()
    method = {"name": "byz-vr-marina", "lr": 1e-7, "p": 1e-12}
    one, ten = (
        weights(phalanx.train(model, classification(), method=method, rounds=rounds)) - start
        for rounds in (1, 10)
    )
    torch.testing.assert_close(ten, 10 * one, rtol=0, atol=1e-3 * one.abs().max())


def test_tied_frozen_and_recurrent_weights_train_and_save(tmp_path):
    torch.manual_seed(0)
    model, tokens = Tagger(), torch.randint(5, (200, 3))
    original = copy.deepcopy(model.state_dict())
    rows = torch.utils.data.TensorDataset(tokens, tokens[:, -1])
    result = phalanx.train(
        model, [rows] * 3, method={"lr": 0.5}, test=rows, rounds=60, eval_every=60, out=tmp_path
    )
    trained = result.model
    assert result.summary["final"]["test_accuracy"] > 0.9
    assert trained.head.weight is trained.embedding.weight
    assert torch.equal(trained.mix.weight, original["mix.weight"])
    assert trained.code.item() == 2**40 + 1
    assert all(torch.equal(value, original[key]) for key, value in model.state_dict().items())
    model.load_state_dict(safetensors.torch.load_file(tmp_path / "model.safetensors"))
    assert torch.equal(model(tokens), trained(tokens))


@pytest.mark.parametrize(
    ("outputs", "loss", "objective"),
    [
        (2, nn.CrossEntropyLoss(), "cross-entropy"),
        (2, nn.CrossEntropyLoss(reduction="none"), "cross-entropy"),
        (1, nn.BCEWithLogitsLoss(), "cross-entropy"),
        (1, lambda o, y: nn.functional.mse_loss(o, y) / 2, "squared-error"),
        (1, lambda o, y: nn.functional.mse_loss(o.squeeze(-1), y.to(o)) / 2, "squared-error"),
        (1, lambda o, y: (o.squeeze() - y).square().mean() / 2, "squared-error"),
        (1, lambda o, y: (o - y).square().mean() / 2, "squared-error"),
    ],
)
def test_a_users_loss_trains_like_the_built_in_one(outputs, loss, objective):
    model, parties = nn.Linear(6, outputs).double(), classification()
    settings = {"method": {"lr": 0.1}, "attack": Always100(), "rounds": 10}
    own = phalanx.train(model, parties, loss=loss, **settings)
    built_in = phalanx.train(model, parties, objective=objective, **settings)
    torch.testing.assert_close(weights(own), weights(built_in))
    assert own.summary["final"] == pytest.approx(built_in.summary["final"])


def test_a_model_and_a_loss_load_from_a_file(tmp_path):
    (tmp_path / "own.py").write_text(
        "import torch\n"
        "def net(shape, outputs, width):\n"
        "    first, last = torch.nn.Linear(shape[0], width), torch.nn.Linear(width, 3)\n"
        "    return torch.nn.Sequential(first, torch.nn.GELU(), last)\n"
        "def loss(outputs, labels):\n"
        "    return torch.nn.functional.cross_entropy(outputs, labels, label_smoothing=0.1)\n"
    )
    (tmp_path / "run.toml").write_text(
        'rounds = 150\neval_every = 150\nobjective.name = "own.py:loss"\n'
        'model = {name = "own.py:net", width = 7}\n'
        'data = {train = "builtin:wine", scale = "standard", test_fraction = 0.3}\n'
    )
    result = phalanx.run(tmp_path / "run.toml", out=tmp_path / "out")
    assert result.model[0].out_features == 7
    assert result.summary["final"]["test_accuracy"] > 0.9
    assert torch.equal(weights(phalanx.run(tmp_path / "out/experiment.toml")), weights(result))


@pytest.mark.parametrize("model", ["mlp", {"name": "cnn", "channels": [6], "hidden": [32]}])
def test_built_in_networks_learn_digits_at_default_settings(model):
    data = {"train": "builtin:digits", "scale": "standard", "test_fraction": 0.2}
    result = phalanx.run({"model": model, "data": data, "rounds": 150, "eval_every": 150})
    assert result.summary["final"]["test_accuracy"] > 0.85


@pytest.mark.parametrize(
    ("model", "settings", "message"),
    [
        (nn.Linear(6, 2), {}, "labels have 3 classes"),
        (nn.Linear(6, 1), {}, "labels have 3 classes"),
        (nn.Linear(5, 3), {}, r"cannot take rows of shape \(6,\)"),
        (nn.Linear(6, 3), {"objective": "squared-error"}, "each label has 1 number"),
        (nn.Linear(6, 2), {"loss": nn.CrossEntropyLoss()}, "the loss cannot compare"),
        (nn.Linear(6, 3).requires_grad_(False), {}, "no trainable weights"),
        (nn.LSTM(6, 3), {}, "must return one tensor"),
        ("cnn", {}, "cnn needs images"),
        ("mlp", {"method": {"name": "byz-vr-marina", "sampling": "importance"}}, "linear models"),
        (nn.Sequential(nn.BatchNorm1d(6), nn.Linear(6, 3)), {"method": {"batch_size": 1}}, "batch"),
    ],
)
def test_a_model_that_does_not_fit_is_refused(model, settings, message):
    with pytest.raises(phalanx.InputError, match=message):
        phalanx.train(model, classification(classes=3), **settings)


def test_batch_norm_frozen_in_evaluation_mode_keeps_its_statistics():
    model = normalised()
    model[0].eval().requires_grad_(False).running_mean.fill_(0.5)
    trained = phalanx.train(model, classification(), rounds=5).model
    torch.testing.assert_close(trained[0].state_dict(), model[0].state_dict())
    assert not torch.equal(trained[1].weight, model[1].weight)


def test_a_token_model_need_not_start_with_its_embedding():
    class Positional(nn.Module):
        def __init__(self):
            super().__init__()
            self.positions = nn.Parameter(torch.zeros(3, 2))
            self.embedding = nn.Embedding(5, 2)

        def forward(self, tokens):
            return (self.embedding(tokens) + self.positions)[:, 0]

    tokens = np.random.default_rng(0).integers(5, size=(50, 3))
    rows = tokens, tokens[:, 0] % 2
    result = phalanx.train(Positional(), [rows] * 3, method={"lr": 1.0}, test=rows, rounds=100)
    assert result.summary["final"]["test_accuracy"] == 1


def test_a_loss_with_class_weights_is_left_as_it_was():
    loss = nn.CrossEntropyLoss(weight=torch.tensor([1.0, 9.0]))
    shares = classification()
    plain, tilted = (
        phalanx.train(nn.Linear(6, 2), shares, loss=each, rounds=200).model.bias.diff()
        for each in (nn.CrossEntropyLoss(), loss)
    )
    assert tilted > plain + 0.5
    assert loss.weight.dtype == torch.float32


def test_a_squeezed_output_takes_whole_labels():
    model = nn.Sequential(nn.Linear(6, 1), nn.Flatten(0))
    own, usual = (
        phalanx.train(model, classification(), loss=loss, method={"lr": 0.1}, rounds=5)
        for loss in (nn.BCEWithLogitsLoss(), None)
    )
    torch.testing.assert_close(weights(own), weights(usual))


def test_a_pruned_model_stays_pruned():
    model = nn.Sequential(nn.Linear(6, 8), nn.ReLU(), nn.Linear(8, 2))
    prune.l1_unstructured(model[0], "weight", 0.5)
    trained = phalanx.train(model, classification(), rounds=5).model
    trained(torch.zeros(1, 6))
    assert (trained[0].weight == 0).sum() == 24
    assert not torch.equal(trained[0].weight, model[0].weight)


def test_sparse_gradients_and_a_squeezed_single_row():
    class Bag(nn.Module):
        def __init__(self, sparse):
            super().__init__()
            self.embedding = nn.Embedding.from_pretrained(torch.zeros(5, 1), False, sparse=sparse)

        def forward(self, tokens):
            return self.embedding(tokens).sum(dim=1).squeeze()

    tokens = np.random.default_rng(0).integers(5, size=(20, 3))
    job = {"parties": [(tokens, tokens[:, 0] % 2)] * 5, "test": (tokens[:1], [0]), "rounds": 3}
    sparse, dense = (phalanx.train(Bag(flag), **job) for flag in (True, False))
    torch.testing.assert_close(weights(sparse), weights(dense))
    assert weights(dense).any()


def test_training_inside_inference_mode():
    model, shares = normalised(), classification()
    with torch.inference_mode():
        inside = phalanx.train(model, shares, rounds=3)
    assert torch.equal(weights(inside), weights(phalanx.train(model, shares, rounds=3)))
