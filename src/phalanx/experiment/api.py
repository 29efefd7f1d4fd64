"""Training from Python, on the caller's own model and rows."""

from collections.abc import Callable, Mapping, Sequence
from os import PathLike
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.data import Dataset

from phalanx.core.errors import InputError
from phalanx.data.arrays import from_python, is_frame
from phalanx.data.read import Loaded
from phalanx.data.settings import DataSettings
from phalanx.data.source import Source
from phalanx.experiment.result import Result
from phalanx.experiment.schema import Experiment
from phalanx.experiment.simulate import options_for, prepare
from phalanx.experiment.training import Row
from phalanx.objectives.losses import CustomLoss
from phalanx.runners.cluster.connection import Cluster, joined


def train(
    model: nn.Module | Any,
    parties: Sequence[Any],
    *,
    method: Any = None,
    objective: Any = None,
    loss: Callable[[Tensor, Tensor], Tensor] | str | None = None,
    aggregator: Any = None,
    attack: Any = None,
    compressor: Any = None,
    byzantine: int | None = None,
    count: int | None = None,
    rounds: int = 1000,
    test: Any = None,
    seed: int = 0,
    eval_every: int | None = None,
    callback: Callable[[Row], object] | None = None,
    out: str | PathLike[str] | None = None,
    resume: bool = False,
    ray: str | Cluster | None = None,
    **settings: Any,
) -> Result:
    """Train a copy of `model` across simulated parties.

    A part (method, objective, aggregator, attack or compressor) is an object, its name, or a
    dictionary with a `name` and settings.

    Args:
        model: Any `nn.Module`, which is left untouched, or a built-in model.
        parties: For each party, a `(features, labels)` pair, a `Dataset`, or a data frame with
            its label column. The last ones attack. Parties given the same objects share one copy.
        loss: `loss(outputs, labels)`, giving a batch's mean loss. `objective` may then be a
            dictionary of penalties. Default: cross-entropy on the model's logits.
        byzantine: How many bad parties to tolerate.
        count: The head count, if attackers are to be added who reuse the parties' rows.
        test: Rows to test on: a pair or `Dataset`, or a list with one for each party.
        callback: Gets each row of metrics; returning `True` stops the run.
        out: A run folder to write. With `resume`, the run in it continues.
        ray: The address of a Ray cluster over which to spread the parties, or a `Cluster`.
        settings: Any other key or table of an experiment file, such as `dtype` or `data`.

    Raises:
        InputError: Before training, if the settings or the data cannot work.
        DivergenceError: If the run diverges. Its `result` holds the metrics so far.

    >>> import torch
    >>> from sklearn.datasets import load_iris
    >>> rows = load_iris(return_X_y=True)
    >>> result = train(torch.nn.Linear(4, 3), [rows] * 5, attack="alie", test=rows, rounds=2000)
    >>> result.summary["final"]["test_accuracy"] > 0.9
    True
    """
    if not isinstance(parties, Sequence) or not parties:
        raise InputError("parties must be a list with a (features, labels) pair for each party")
    heads = {"count": len(parties) if count is None else count}
    experiment = Experiment.make(
        {
            **settings,
            "model": model,
            "parties": heads if byzantine is None else heads | {"byzantine": byzantine},
            "method": method,
            "objective": objective if loss is None else _with_loss(objective, loss),
            "aggregator": aggregator,
            "attack": attack,
            "compressor": compressor,
            "rounds": rounds,
            "seed": seed,
            "eval_every": eval_every,
        }
    )
    if experiment.data.train or experiment.data.test:
        raise InputError("train() takes rows, not data.train or data.test; use run() for files")
    options = options_for(out, resume, callback)
    data = Loaded(
        _sources(parties, "party", experiment.data),
        _sources(_test_sets(test), "test set", experiment.data),
    )
    with joined(ray) as cluster, torch.inference_mode(False):
        result = prepare(experiment, data, options, cluster).run()
    if isinstance(model, nn.Module) and "dtype" not in settings:
        result.model.to(next(model.parameters()).dtype)
    return result


def _with_loss(objective: Any, loss: Callable[[Tensor, Tensor], Tensor] | str) -> Any:
    penalties = objective or {}
    if not isinstance(penalties, Mapping) or "name" in penalties:
        raise InputError("give either a loss or a named objective, not both")
    if isinstance(loss, str):
        return {"name": loss, **penalties}
    return CustomLoss(function=loss, **penalties)


def _test_sets(test: Any) -> Sequence[Any]:
    if test is None:
        return []
    several = isinstance(test, list) and all(
        isinstance(rows, tuple | Dataset) or is_frame(rows) for rows in test
    )
    return test if several else [test]


def _sources(sets: Sequence[Any], noun: str, declared: DataSettings) -> list[Source]:
    converted: dict[tuple[int, ...], Source] = {}
    sources = []
    for index, rows in enumerate(sets):
        identity = tuple(map(id, rows)) if isinstance(rows, tuple | list) else (id(rows),)
        if identity not in converted:
            converted[identity] = from_python(rows, f"{noun} {index}", declared)
        sources.append(converted[identity])
    return sources
