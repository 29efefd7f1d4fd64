"""Conformance checks for your own aggregator, attack or compressor. Every built-in part passes.

Each check takes a part, its name or a dictionary, returns nothing if the part conforms, and
otherwise raises an `AssertionError` that says what went wrong, and on which input.

>>> check_aggregator({"name": "trimmed-mean", "pre": ["nnm"]})
"""

import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor

from phalanx.aggregators import Aggregator, Median
from phalanx.aggregators.defence import Defence
from phalanx.attacks import Attack, View
from phalanx.compressors import Compressor, Dense
from phalanx.core.errors import RunError
from phalanx.core.messages import Arrays, Request
from phalanx.core.parts import Trait
from phalanx.core.random import Key
from phalanx.core.shapes import mismatch

__all__ = ["check_aggregator", "check_attack", "check_compressor"]

_Result = TypeVar("_Result")
_TYPES = (torch.float64, torch.float32)
_DRAWS = 2000


def check_aggregator(aggregator: Any, *, byzantine: int = 2, kappa: float = 100.0) -> None:
    """Check that a rule is a repeatable function of its inputs and, if `robust`, that it is robust.

    Robust means `|result - honest mean|^2 <= kappa * honest variance`, up to rounding, wherever the
    `byzantine` bad vectors are and whatever they hold. It is tried at the rule's `least_inputs` and
    above, in both precisions, on honest vectors that are spread out, nearly equal and equal.
    """
    rule = Aggregator.make(aggregator)
    rng = np.random.default_rng(0)
    least = max(rule.least_inputs(byzantine), byzantine + 1)
    bucket = rule.bucket_size or (2 if any(step.label == "bucketing" for step in rule.pre) else 1)
    for dtype, count, size in itertools.product(_TYPES, (least, least + 5), (1, 70)):
        count = (count - 1) * bucket + 1
        defence = Defence(
            rule.replace(bucket_size=bucket).resolve(count, byzantine), byzantine, Key.from_seed(0)
        )
        suspects = [row for row in range(count) if row != getattr(rule, "trusted", None)]
        for spread, (name, lies) in itertools.product((1.0, 1e-5, 0.0), _LIES.items()):
            where = f"{rule.label} on {count} x {size} {dtype} of spread {spread} and {name}"
            values = 1 + spread * rng.normal(size=(count, size))
            bad = rng.choice(suspects, byzantine, replace=False)
            values[bad] = lies(values[bad], np.delete(values, bad, axis=0))
            vectors = torch.from_numpy(values).to(dtype)
            result = _pure(where, [vectors], _afresh, defence, vectors)
            _require_like(where, result, [(size,)], dtype)
            _require(bool(result.isfinite().all()), where, "gave a result that is not finite")
            honest = np.delete(vectors.double().numpy(), bad, axis=0)
            error = np.linalg.norm(result.double().numpy() - honest.mean(axis=0))
            rounding = 8 * torch.finfo(dtype).eps * size**0.5
            bound = (kappa * honest.var(axis=0).sum()) ** 0.5 + rounding
            problem = f"ended {error:.3g} from the honest mean, but the bound is {bound:.3g}"
            _require(not rule.robust or error <= bound, where, problem)


_LIES: dict[str, Callable[[Any, Any], Any]] = {
    "no attack": lambda own, honest: own,
    "vectors of zeros": lambda own, honest: 0 * own,
    "negated vectors": lambda own, honest: -own,
    "copies of one honest vector": lambda own, honest: honest[0],
    "vectors 50 deviations away": lambda own, honest: honest.mean(0) + 50 * honest.std(0),
    "huge vectors of both signs": lambda own, honest: 1e14 * (-1) ** np.indices(own.shape)[0],
    "one huge coordinate": lambda own, honest: own + 1e14 * (np.indices(own.shape)[1] == 0),
}


def _afresh(defence: Defence, vectors: Tensor) -> Tensor:
    return defence.rehearsal().aggregate(vectors, 0)


def check_attack(attack: Any) -> None:
    """Check that an attack forges vectors of the right shape from its view and nothing else.

    Whatever it remembers must be tensors in `view.state`, or a resumed run would differ.
    """
    rng = np.random.default_rng(0)
    for dtype, (count, attackers), spread in itertools.product(_TYPES, ((9, 3), (2, 1)), (1, 0)):
        part = Attack.make(attack).resolve(count, attackers)
        where = f"{part.label} by {attackers} of {count} on {dtype} of spread {spread}"
        defence, state = Defence(Median(), (count - 1) // 2, Key.from_seed(0)), Arrays()
        for round in range(3):
            vectors = torch.from_numpy(1 + spread * rng.normal(size=(count, 20))).to(dtype)
            arguments = part, vectors, round, state, defence
            state = _pure(where, [vectors, *state.values()], _forge, *arguments)
            _require_like(where, state.pop(""), [(20,), (attackers, 20)], dtype)


def _forge(attack: Attack, vectors: Tensor, round: int, state: Arrays, defence: Defence) -> Arrays:
    """The attack's next state, with its vectors under the empty name."""
    first, state = len(vectors) - (attack.count or 0), dict(state)
    request = Request("estimate", round, codec=Dense(), size=vectors.shape[1])
    own, attackers = vectors[first:] if attack.trains else None, np.arange(first, len(vectors))
    view = View(vectors[:first], own, attackers, request, Key.from_seed(0), state, defence)
    forged = attack.send(view)
    return state | {"": forged}


def check_compressor(compressor: Any) -> None:
    """Check a compressor's layout, declared variance and bias, and handling of any bytes."""
    part, rng = Compressor.make(compressor), np.random.default_rng(0)
    parties = np.arange(_DRAWS)
    for dtype, size in itertools.product(_TYPES, (1, 13, 64)):
        where, layout = f"{part.label} on {size} values of {dtype}", part.layout(size, dtype)
        for vector in _vectors(rng, size, dtype):
            vectors = vector.repeat(_DRAWS, 1)
            message = _pure(where, [vectors], part.compress, vectors, 7, parties)
            _require(message.keys() == layout.keys(), where, "sent other arrays than its layout's")
            for name, field in layout.items():
                _require_like(
                    f"{where}, in {name},", message[name], [(_DRAWS, *field.shape)], field.dtype
                )
            decoded = _pure(where, list(message.values()), part.decompress, message, size)
            _require_like(where, decoded, [(_DRAWS, size)], dtype)
            alone = part.decompress(part.compress(vectors[5:8], 7, parties[5:8]), size)
            _require(
                _same(alone, decoded[5:8]), where, "gave a party draws that depend on the others"
            )
            _check_moments(where, part, vector.double(), decoded.double())

        junk = {}
        for name, (shape, kind) in layout.items():
            data = rng.integers(256, size=(64, int(np.prod(shape)) * kind.itemsize), dtype=np.uint8)
            data[0], data[1] = 0, 255
            junk[name] = torch.from_numpy(data).view(kind).reshape(64, *shape)
        try:
            decoded = part.decompress(junk, size)
        except Exception as error:
            raise AssertionError(f"{where} failed on arbitrary bytes: {error!r}") from error
        _require_like(where, decoded, [(64, size)], dtype)


def _vectors(rng: np.random.Generator, size: int, dtype: torch.dtype) -> Iterator[Tensor]:
    for values in (np.zeros(size), np.full(size, 4 / 3), 1e-6 * rng.normal(size=size)):
        yield torch.from_numpy(values).to(dtype)


def _check_moments(where: str, part: Compressor, vector: Tensor, decoded: Tensor) -> None:
    """The mean and the mean squared error, each allowed several standard errors."""
    square, variance = float(vector.square().sum()), part.variance(len(vector))
    errors = (decoded - vector).square().sum(dim=1)
    error, slack = float(errors.mean()), 6 * float(errors.std()) / _DRAWS**0.5 + 1e-6 * square
    problem = f"has squared error {error:.3g}, above variance * |v|^2 = {variance * square:.3g}"
    _require(error <= variance * square + slack, where, problem)
    if Trait.UNBIASED_COMPRESSOR in part.offers():
        bias = float((decoded.mean(dim=0) - vector).square().sum())
        problem = "is biased, so `offers` must return an empty set"
        _require(bias <= 25 * error / _DRAWS + 1e-12 * square, where, problem)


def _pure(
    where: str, inputs: Sequence[Tensor], function: Callable[..., _Result], *arguments: Any
) -> _Result:
    """The function's result, if it is the same twice and nothing else changes."""
    copies, generator = [tensor.clone() for tensor in inputs], torch.get_rng_state()
    try:
        result = function(*arguments)
    except RunError as error:
        raise AssertionError(f"{where}: {error}") from error
    _require(all(map(_same, inputs, copies)), where, "changed its input")
    _require(_same(generator, torch.get_rng_state()), where, "drew from the global generator")
    if isinstance(result, dict):
        tensors = all(isinstance(value, Tensor) for value in result.values())
        _require(tensors, where, "produced something that is not a tensor")
    _require(_same(result, function(*arguments)), where, "gave two results for the same input")
    return result


def _same(first: Any, second: Any) -> bool:
    if isinstance(first, dict):
        return first.keys() == second.keys() and all(_same(first[k], second[k]) for k in first)
    return np.array_equal(np.asarray(first), np.asarray(second), equal_nan=True)


def _require_like(
    where: str, value: Any, shapes: Sequence[tuple[int, ...]], dtype: torch.dtype
) -> None:
    problem = mismatch(value, shapes, dtype)
    _require(not problem, where, problem)


def _require(condition: Any, where: str, problem: str) -> None:
    if not condition:
        raise AssertionError(f"{where} {problem}")
