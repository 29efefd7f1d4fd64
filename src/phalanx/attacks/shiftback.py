"""An attack on sampled cohorts."""

from pydantic import PositiveFloat
from torch import Tensor

from phalanx.attacks.base import Attack, View
from phalanx.kernels.rows import mix


class ShiftBack(Attack):
    """Pulls the model back to its start when attackers are a cohort's majority (Malinovsky et
    al., 2024).

    In such a round they send `factor * (x - start)` as their gradient; in any other they behave.
    The start is the first model that they are shown.
    """

    name = "shift-back"
    trains = True

    factor: PositiveFloat = 1.0
    """With `1 / method.lr`, one successful round undoes the whole run."""

    def forge(self, view: View) -> Tensor:
        assert view.own is not None
        point, asked = view.request.arrays.get("point"), view.request.parties
        if point is None or point.shape != view.own.shape[1:]:
            return view.own
        start = view.state.setdefault("start", point)
        cohort = len(view.honest) + len(view.attackers) if asked is None else len(asked)
        if 2 * len(view.attackers) <= cohort:
            return view.own
        return mix(point, self.factor, start, -self.factor)
