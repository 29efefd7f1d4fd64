"""The settings that are crossed with every method. `make docs` runs this to write their table."""

import os
import random

from phalanx import InputError
from phalanx.experiment.catalogue import FAMILIES
from phalanx.experiment.schema import Experiment

METHODS = list(FAMILIES["methods"].members())
CROSSINGS = int(os.environ.get("PHALANX_CROSSINGS", 2))
"""How many cells of the full product to draw for each method."""
NOISE = {"epsilon": 5.0, "noise_multiplier": 2.0}
CHOICES = {
    "objective": {name: name for name in FAMILIES["objectives"].members()},
    "aggregator": {name: name for name in FAMILIES["aggregators"].members()},
    "compressor": {name: name for name in FAMILIES["compressors"].members() if name != "none"},
    "privacy": {
        "record": {**NOISE, "unit": "record", "rows": 60},
        "party": {**NOISE, "unit": "party"},
        "masking": {"secure_aggregation": True},
    },
    "clock": {"clock": {"speed": 50.0}},
}


def experiment(method, train="rows.npz", **chosen):
    """A small job of 11 parties, with the named choices."""
    table = {
        "rounds": 4,
        "eval_every": 4,
        "method": {"name": method, "batch_size": 8},
        "data": {"train": train, "split": "replicate" if method == "btard-sgd" else "iid"},
        **{axis: CHOICES[axis][name] for axis, name in chosen.items()},
    }
    if "privacy" in chosen:
        table["data"] |= {"features": 30, "classes": [0, 1]}
    if chosen.get("objective") == "squared-error":
        table["data"].pop("classes", None)
    if method == "fedasync":
        table["method"]["cohort"] = 7  # its default of 1 leaves a rule nothing to do
    robust = chosen.get("aggregator", "mean") != "mean"
    return table | {"parties": {"count": 11, "byzantine": 1} if robust else {"count": 11}}


def accepts(method, **chosen):
    try:
        Experiment.make(experiment(method, **chosen))
    except InputError:
        return False
    return True


def crossings(method, axes=tuple(CHOICES)):
    """A seeded sample of the cells that set several axes, each to something the method takes."""
    rng = random.Random(method)
    usable = {a: [name for name in CHOICES[a] if accepts(method, **{a: name})] for a in axes}
    for _ in range(CROSSINGS):
        yield {a: rng.choice(names) for a, names in usable.items() if names and rng.random() < 0.75}


def accepted(method, axis):
    """The choices on one axis that a method takes, in the fewest words."""
    names = list(CHOICES[axis])
    good = [name for name in names if accepts(method, **{axis: name})]
    if len(names) == 1:
        return "yes" if good else "no"
    if len(good) in (0, len(names)):
        return "all" if good else "none"
    bad = [name for name in names if name not in good]
    return "all but " + ", ".join(bad) if len(bad) + 1 < len(good) else ", ".join(good)


def compatibility():
    alike = {}
    for method in METHODS:
        alike.setdefault(tuple(accepted(method, axis) for axis in CHOICES), []).append(method)
    rows = [
        "| " + " | ".join([", ".join(f"`{name}`" for name in names), *cells]) + " |\n"
        for cells, names in alike.items()
    ]
    return PAGE + "".join(rows)


PAGE = """\
# What works with what

A combination that cannot work is refused before training, with the reason. `make docs` generates
this table from those same checks. Each cell changes one table of a job with 11 parties, and leaves
the rest at the method's defaults. Under Privacy, `record` and `party` are the units of differential
privacy, and `masking` is secure aggregation; [privacy](privacy.md) restricts other settings too.

Every method runs in one process and on [Ray](clusters.md), and all but `btard-sgd` run
[between organisations](consortium.md).

| Methods | Objectives | Aggregators | Compressors | Privacy | `[clock]` |
|---|---|---|---|---|---|
"""

if __name__ == "__main__":
    print(compatibility(), end="")
