"""FedAvg in pfl, on tensors that are already in memory and without evaluation."""

import copy
import time
from collections.abc import Sequence

import torch
from pfl.aggregate.simulate import SimulatedBackend
from pfl.algorithm import FederatedAveraging, NNAlgorithmParams
from pfl.callback.base import TrainingProcessCallback
from pfl.data.dataset import Dataset
from pfl.data.federated_dataset import FederatedDataset
from pfl.data.sampling import get_user_sampler
from pfl.hyperparam import NNEvalHyperParams, NNTrainHyperParams
from pfl.metrics import Metrics, Weighted
from pfl.model.pytorch import PyTorchModel
from torch import Tensor, nn


class _Classifier(nn.Module):
    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        self.module = copy.deepcopy(module)

    def loss(self, features: Tensor, labels: Tensor) -> Tensor:
        return nn.functional.cross_entropy(self.module(features), labels.long())

    def metrics(self, features: Tensor, labels: Tensor) -> dict[str, Weighted]:
        return {"loss": Weighted(self.loss(features, labels).item(), 1)}


class _Laps(TrainingProcessCallback):
    def __init__(self) -> None:
        self.times: list[float] = []

    def after_central_iteration(self, *_: object, **__: object) -> tuple[bool, Metrics]:
        self.times.append(time.perf_counter())
        return False, Metrics()


def round_seconds(
    module: nn.Module,
    parties: Sequence[tuple[Tensor, Tensor]],
    *,
    cohort: int,
    local_steps: int,
    batch_size: int,
    lr: float,
    rounds: int,
) -> float:
    """The mean time of a round. A first one, in which pfl always evaluates, is left out."""
    classifier, laps = _Classifier(module), _Laps()
    model = PyTorchModel(classifier, torch.optim.SGD, torch.optim.SGD(classifier.parameters(), 1))
    datasets = [Dataset(rows) for rows in parties]
    sampler = get_user_sampler("random", list(range(len(parties))))
    population = FederatedDataset(datasets.__getitem__, sampler)
    FederatedAveraging().run(
        NNAlgorithmParams(rounds + 1, rounds + 2, cohort, None),
        SimulatedBackend(population, population),
        model,
        NNTrainHyperParams(
            local_num_epochs=None,
            local_num_steps=local_steps,
            local_learning_rate=lr,
            local_batch_size=batch_size,
        ),
        NNEvalHyperParams(local_batch_size=None),
        [laps],
        send_metrics_to_platform=False,
    )
    return (laps.times[-1] - laps.times[0]) / rounds
