"""The `[model]` table: something that builds an `nn.Module` once the data's shape is agreed."""

import copy
import inspect
from abc import abstractmethod
from typing import Any, ClassVar

import torch
from torch import nn

from phalanx.core import limits
from phalanx.core.code import load_reference
from phalanx.core.errors import InputError
from phalanx.core.parts import Part, Trait


class Model(Part):
    """A recipe for an `nn.Module`."""

    section = "model"
    package = "phalanx.models"
    default_objective: ClassVar[str] = "cross-entropy"
    """For a run that names none, unless its method has one of its own."""

    @abstractmethod
    def build(self, shape: tuple[int, ...], outputs: int) -> nn.Module:
        """A fresh module for rows of `shape`. Two classes, or a number, take one output."""

    @property
    def is_linear(self) -> bool:
        return False

    @property
    def default_dtype(self) -> str:
        return "float64" if self.is_linear else "float32"

    def offers(self) -> frozenset[Trait]:
        return frozenset({Trait.IMPORTANCE_SAMPLING} if self.is_linear else ())

    @classmethod
    def make(cls, spec: Any) -> "Model":
        return Given(module=spec) if isinstance(spec, nn.Module) else super().make(spec)

    @classmethod
    def from_code(cls, reference: str, options: dict[str, Any]) -> "Model":
        return FromFile(reference=reference, arguments=options)


def copy_of(module: nn.Module) -> nn.Module:
    """A deep copy, also of a module whose hooks compute its weights, as pruning does."""
    held = (value for layer in module.modules() for value in vars(layer).values())
    computed = (value for value in held if isinstance(value, torch.Tensor) and not value.is_leaf)
    return copy.deepcopy(module, {id(value): value.detach().clone() for value in computed})


def check_weights(count: int) -> None:
    if count > limits.WEIGHTS:
        raise InputError(f"the model has {count:,} weights, above the limit of {limits.WEIGHTS:,}")


def is_linear(module: nn.Module) -> bool:
    """Whether `module` is exactly one trainable linear layer, with no hooks to honour."""
    return (
        type(module) is nn.Linear
        and not (module._forward_hooks or module._forward_pre_hooks)
        and all(parameter.requires_grad for parameter in module.parameters())
    )


class Given(Model):
    """A module handed over in Python. Training works on a copy."""

    module: nn.Module

    def build(self, shape: tuple[int, ...], outputs: int) -> nn.Module:
        return copy_of(self.module)

    @property
    def is_linear(self) -> bool:
        return is_linear(self.module)

    @property
    def default_dtype(self) -> str:
        double = any(p.dtype == torch.float64 for p in self.module.parameters())
        return "float64" if double else super().default_dtype

    def table(self) -> dict[str, Any]:
        return {"name": f"<Python object {type(self.module).__name__}>"}


class FromFile(Model):
    """A function in the user's file, called with the table's other keys.

    It also receives `shape` and `outputs` if it has parameters of those names.
    """

    reference: str
    arguments: dict[str, Any]

    def build(self, shape: tuple[int, ...], outputs: int) -> nn.Module:
        function = load_reference(self.reference)
        try:
            wanted = inspect.signature(function).parameters
            facts = {k: v for k, v in {"shape": shape, "outputs": outputs}.items() if k in wanted}
            module = function(**(facts | self.arguments))
        except Exception as error:
            raise InputError(f"{self.reference} failed: {type(error).__name__}: {error}") from error
        if not isinstance(module, nn.Module):
            raise InputError(f"{self.reference} returned {type(module).__name__}, not an nn.Module")
        return module

    @property
    def label(self) -> str:
        return self.reference

    def table(self) -> dict[str, Any]:
        return {"name": self.reference, **self.arguments}
