"""Phalanx's screen and robust rules for an existing Flower app.

In the ServerApp, replace `FedAvg(...)` with `RobustStrategy("trimmed-mean", byzantine=2, ...)`.
"""

from logging import WARNING

import numpy as np
from flwr.app import Array, ArrayRecord, MetricRecord
from flwr.common import log
from flwr.serverapp.strategy import FedAvg

import phalanx


class RobustStrategy(FedAvg):
    """FedAvg's rounds with a robust rule in place of its mean. Claimed example counts are ignored.

    `rule` is a name or a dictionary, as in `phalanx.aggregate`. Other options are FedAvg's.
    """

    def __init__(self, rule="geometric-median", byzantine=1, **options):
        super().__init__(**options)
        self.rule, self.byzantine = phalanx.aggregators.Aggregator.make(rule), byzantine

    def configure_train(self, server_round, arrays, config, grid):
        self.sent = {name: array.numpy() for name, array in arrays.items()}
        return super().configure_train(server_round, arrays, config, grid)

    def aggregate_train(self, server_round, replies):
        # An absent node proves nothing, so it never lowers the number tolerated.
        contents = [reply.content for reply in replies if not reply.has_error()]
        try:
            updates = [self._update(content) for content in contents]
            step = phalanx.aggregate(updates, self.rule, byzantine=self.byzantine)
        except phalanx.InputError as error:
            log(WARNING, "Round %d leaves the model as it was: %s", server_round, error)
            return None, None
        model = {name: Array(value) for name, value in self._shifted(step, +1).items()}
        return ArrayRecord(model), self._medians(contents)

    def aggregate_evaluate(self, server_round, replies):
        return self._medians([reply.content for reply in replies if not reply.has_error()])

    def _update(self, content):
        """How far a node moved the model. A malformed reply becomes NaN, which the screen drops."""
        try:
            (record,) = content.array_records.values()
            model = {name: record[name].numpy() for name in self.sent}
            if _layout(model) == _layout(self.sent):
                return self._shifted(model, -1)
        except Exception:  # a stranger's bytes may fail to decode in any way
            pass
        return self._shifted(self.sent, np.nan)

    def _shifted(self, arrays, sign):
        """`arrays + sign * sent`, for all but counters."""
        return {
            name: np.asarray(arrays[name] + sign * sent if sent.dtype.kind == "f" else arrays[name])
            for name, sent in self.sent.items()
        }

    def _medians(self, contents):
        """The median of each metric that most nodes report as a finite number."""
        claims = {}
        for content in contents:
            for name, value in next(iter(content.metric_records.values()), {}).items():
                if np.isscalar(value) and np.isfinite(value):
                    claims.setdefault(name, []).append(value)
        common = [name for name, values in claims.items() if 2 * len(values) > len(contents)]
        return MetricRecord({name: float(np.median(claims[name])) for name in common})


def _layout(arrays):
    return [(array.shape, array.dtype) for array in arrays.values()]
