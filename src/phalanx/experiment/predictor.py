"""A trained model with its encoding, ready for new rows."""

import json
import tomllib
from collections.abc import Iterator
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.torch
import torch
from scipy import sparse
from torch import Tensor, nn

from phalanx.core.code import is_reference
from phalanx.core.errors import InputError
from phalanx.core.random import seeded
from phalanx.data.schema import Schema
from phalanx.data.settings import DataSettings, Label
from phalanx.data.source import Matrix
from phalanx.data.unlabelled import encode_new
from phalanx.experiment.folder import FORMAT_VERSION
from phalanx.kernels.jit import Array
from phalanx.models.base import Model, is_linear
from phalanx.models.flat import FlatModel


class Predictor:
    """Applies a model to new rows, encoded as the training rows were.

    `rows` is a file's path, a data frame, an array, a tensor or a sparse matrix. `reading` takes
    keys of the `[data]` table that say how to read it, such as `delimiter`.

    >>> import phalanx
    >>> result = phalanx.run({"data": {"train": "builtin:iris", "scale": "standard"}})
    >>> result.predictor.predict([[5.1, 3.5, 1.4, 0.2], [7.7, 2.6, 6.9, 2.3]]).tolist()
    [0, 2]
    """

    def __init__(self, model: nn.Module, schema: Schema, trained: DataSettings) -> None:
        self.model, self.schema, self._trained = model, schema, trained

    @property
    def classes(self) -> tuple[Label, ...]:
        """The label behind each column of `predict_proba`."""
        return self.schema.class_names

    @property
    def features(self) -> list[str]:
        """For tables: what each of the model's inputs stands for."""
        return [feature for column in self.schema.columns for feature in column.features]

    def encode(self, rows: Any, **reading: Any) -> Matrix:
        """The inputs that `model` takes."""
        return encode_new(rows, self.schema, self._trained, DataSettings(**reading))

    def outputs(self, rows: Any, **reading: Any) -> Array:
        """`[n, outputs]`: the model's own outputs, such as logits."""
        inputs, model = self.encode(rows, **reading), self.model
        with torch.no_grad():
            if sparse.issparse(inputs) and isinstance(model, nn.Linear) and is_linear(model):
                bias = 0 if model.bias is None else model.bias.numpy(force=True)
                return np.asarray(inputs @ model.weight.numpy(force=True).T + bias)
            outputs = torch.cat(list(self._by_chunks(inputs)))
        return outputs.reshape(len(outputs), -1).double().numpy(force=True)

    def _by_chunks(self, inputs: Matrix) -> Iterator[Tensor]:
        weight = next(p for p in self.model.parameters() if p.is_floating_point())
        flat = FlatModel(self.model, self.schema.shape, weight.dtype, weight.device)
        size = flat.chunk_rows
        flat.in_mode(False)
        for start in range(0, inputs.shape[0], size):
            chunk = inputs[start : start + size]
            dense = chunk.toarray() if sparse.issparse(chunk) else np.array(chunk, order="C")
            yield flat(
                torch.from_numpy(dense).to(flat.device, flat.input_dtype).view(-1, *flat.shape)
            )

    def predict_proba(self, rows: Any, **reading: Any) -> Array:
        """`[n, classes]`: the probability of each of `classes`."""
        if self.schema.task != "classes":
            raise InputError("this model was not trained on classes, so it gives no probabilities")
        logits = torch.from_numpy(self.outputs(rows, **reading))
        if logits.shape[1] == 1:
            return torch.hstack([-logits, logits]).sigmoid().numpy()
        return logits.softmax(dim=1).numpy()

    def predict(self, rows: Any, **reading: Any) -> Array:
        """The likeliest label of each row or, without classes, the model's outputs."""
        if self.schema.task == "classes":
            return self._labels(self.predict_proba(rows, **reading))
        outputs = self.outputs(rows, **reading)
        return outputs[:, 0] if outputs.shape[1] == 1 else outputs

    def table(self, rows: Any, **reading: Any) -> dict[str, Array]:
        """The columns that `phalanx predict` writes."""
        if self.schema.task != "classes":
            first, *others = self.outputs(rows, **reading).T
            return {"prediction": first} | {f"prediction_{i}": o for i, o in enumerate(others, 1)}
        probabilities = self.predict_proba(rows, **reading)
        columns = zip(self.classes, probabilities.T, strict=True)
        named = {f"probability_{label}": column for label, column in columns}
        return {"prediction": self._labels(probabilities), **named}

    def _labels(self, probabilities: Array) -> Array:
        mixed = len({type(label) for label in self.classes}) > 1
        labels: Array = np.array(self.classes, object if mixed else None)[probabilities.argmax(1)]
        return labels


def load(folder: str | PathLike[str], model: nn.Module | str | None = None) -> Predictor:
    """The model that a run folder holds, on the CPU.

    A folder can never make Phalanx import code. If the run had a model of your own, pass it as
    `model`: a module, which is copied, or `FILE.py:FUNCTION`.
    """
    path = Path(folder)
    try:
        version = json.loads((path / "summary.json").read_bytes())["format_version"]
        if version > FORMAT_VERSION:
            raise InputError(f"its format, {version}, is from a later version of Phalanx")
        settings = tomllib.loads((path / "experiment.toml").read_text(encoding="utf-8-sig"))
        schema = Schema.make(json.loads((path / "schema.json").read_bytes()))
        weights = safetensors.torch.load((path / "model.safetensors").read_bytes())
        trained, saved = DataSettings.make(settings["data"]), dict(settings["model"])
        dtype = torch.float64 if settings["dtype"] == "float64" else torch.float32
    except (OSError, ValueError, KeyError, TypeError, safetensors.SafetensorError) as error:
        raise InputError(f"{path} does not hold a trained model: {error}") from None
    with seeded(0):
        module = _recipe(saved, model, path).build(schema.shape, schema.outputs)
        module = FlatModel(module, schema.shape, dtype, torch.device("cpu")).module
    try:
        module.load_state_dict(weights)
    except RuntimeError as error:
        cause = " ".join(str(error).split())[:400]
        raise InputError(f"the weights in {path} do not fit the model: {cause}") from None
    return Predictor(module.eval(), schema, trained)


def _recipe(saved: dict[str, Any], given: nn.Module | str | None, path: Path) -> Model:
    name = str(saved.get("name"))
    if given is None:
        if name not in Model.members():
            raise InputError(
                f"{path} was trained with your own model, {name!r}; name its code with --model "
                "FILE.py:FUNCTION, or pass model= in Python"
            )
        return Model.make(saved)
    if isinstance(given, str) and is_reference(name):
        return Model.make(saved | {"name": given})
    return Model.make(given)
