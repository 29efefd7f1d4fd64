"""ByzFL as a peer. Install it with `pip install --no-deps byzfl`."""

import importlib
import importlib.util
import sys
from collections.abc import Callable, Iterator, Sequence
from types import ModuleType
from typing import Any

import torch
from torch import Tensor, nn


def byzfl(name: str) -> ModuleType:
    """A submodule, imported without the package's `__init__`, which needs torchvision."""
    if "byzfl" not in sys.modules:
        spec = importlib.util.find_spec("byzfl")
        if spec is None:
            raise ModuleNotFoundError("pip install --no-deps byzfl", name="byzfl")
        sys.modules["byzfl"] = importlib.util.module_from_spec(spec)
    return importlib.import_module(f"byzfl.{name}")


class Batches(torch.utils.data.DataLoader[Any]):
    """Indexes whole batches at once, which is ByzFL's fastest way to be fed."""

    def __iter__(self) -> Iterator[tuple[Tensor, Tensor]]:  # type: ignore[override]
        features, labels = self.dataset.tensors
        while True:
            rows = torch.randint(len(labels), (self.batch_size,))
            yield features[rows], labels[rows]


def momentum_round(
    model: Callable[[], nn.Module],
    loss: str,
    shares: Sequence[tuple[Tensor, Tensor]],
    *,
    attackers: int,
    batch_size: int,
    lr: float,
    l2: float,
    z: float,
    rule: str,
    pre: Sequence[dict[str, Any]],
) -> Callable[[], None]:
    """One round of ByzFL's momentum SGD under ALIE, as its own training loop makes it."""
    framework = byzfl("fed_framework")
    framework.models.benchmarked = model
    common = {"model_name": "benchmarked", "device": "cpu"}
    clients = [
        framework.Client(
            common
            | {
                "loss_name": loss,
                "LabelFlipping": False,
                "nb_labels": 10,
                "momentum": 0.9,
                "store_per_client_metrics": False,
                "training_dataloader": Batches(torch.utils.data.TensorDataset(*share), batch_size),
            }
        )
        for share in shares
    ]
    server = framework.Server(
        common
        | {
            "optimizer_name": "SGD",
            "learning_rate": lr,
            "weight_decay": l2,
            "milestones": [],
            "learning_rate_decay": 1.0,
            "test_loader": clients[0].training_dataloader,
            "aggregator_info": {"name": rule, "parameters": {"f": attackers}},
            "pre_agg_list": list(pre),
        }
    )
    attack = {"name": "ALittleIsEnough", "f": attackers, "parameters": {"tau": -z}}
    adversary = framework.ByzantineClient(attack)

    def play() -> None:
        weights = server.get_dict_parameters()
        for client in clients:
            client.set_model_state(weights)
            client.compute_gradients()
        honest = [client.get_flat_gradients_with_momentum() for client in clients]
        server.update_model_with_gradients(honest + adversary.apply_attack(honest))

    return play
