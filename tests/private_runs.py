"""Private simulations that are set up but not yet trained, so that tests can watch the wire."""

from phalanx.data.arrays import from_pair
from phalanx.data.read import Loaded
from phalanx.experiment.schema import Experiment
from phalanx.experiment.simulate import options_for, prepare

DECLARED = {"features": 6, "classes": [0, 1]}


def sources(parties):
    return [from_pair(*rows, f"party {i}") for i, rows in enumerate(parties)]


def prepared(rows, out=None, resume=False, **table):
    heads = {"count": len(rows), **table.pop("parties", {})}
    experiment = Experiment.make({"data": DECLARED, "rounds": 8, "parties": heads, **table})
    return prepare(experiment, Loaded(sources(rows), []), options_for(out, resume))


def tap(training, change=None):
    """Every (request, replies) from now on. `change` may alter the replies on their way."""
    seen, exchange = [], training.runner.exchange

    def tapped(request):
        replies = exchange(request)
        replies = replies if change is None else change(request, replies)
        seen.append((request, replies))
        return replies

    training.runner.exchange = tapped
    return seen
