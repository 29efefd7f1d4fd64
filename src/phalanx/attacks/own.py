"""Attacks in which the attackers run the method's own estimator."""

import numpy as np
from torch import Tensor

from phalanx.attacks.base import Attack, View
from phalanx.kernels.jit import Array
from phalanx.kernels.rows import mix


class BitFlip(Attack):
    """Each attacker negates its own message."""

    name = "bit-flip"
    trains = True

    def forge(self, view: View) -> Tensor:
        assert view.own is not None
        base = view.request.base_of(view.attackers)
        return -view.own if base is None else mix(view.own, -1.0, base, 2.0)


class LabelFlip(Attack):
    """Attackers train on reversed classes, or on negated numbers."""

    name = "label-flip"
    trains = True

    def relabel(self, labels: Array, classes: int) -> Array:
        if classes:
            return classes - 1 - labels
        # A user's own loss declares no classes, but whole-number labels usually are.
        if labels.min() >= 0 and not (labels % 1).any():
            return np.asarray(labels.max() - labels)
        return -labels

    def forge(self, view: View) -> Tensor:
        assert view.own is not None
        return view.own
