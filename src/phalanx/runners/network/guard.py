"""A party's check on its coordinator: it answers what the agreed plan calls for, and no more."""

from collections import Counter

from phalanx.core.messages import Request
from phalanx.core.settings import Settings
from phalanx.protocols.site import Site
from phalanx.runners.network import wire
from phalanx.runners.network.offer import check_no_code

SET_UP = ("summarise", "measure", "start")
WELCOME = wire.Allowance(header=256 * 2**20)
"""Until set-up ends, a message may hold a plan or an encoding, and no arrays."""

_VECTORS = 8
_NAMES_A_ROUND = 12
_RETRIES = 8


class Guard:
    """Watches one connection. A coordinator that resumes may go back, so it starts anew."""

    def __init__(self) -> None:
        self._round = 0
        self._asked: Counter[str] = Counter()
        self._set_up = -1

    def check_set_up(self, request: Request, site: Site) -> None:
        """Each survey comes once, in order, and `start` only fills in what the plan left open."""
        if request.name not in SET_UP[self._set_up + 1 :]:
            raise wire.WireError(f"it asked for {request.name!r} out of turn")
        self._set_up = SET_UP.index(request.name)
        if request.name != "start" or hasattr(site, "protocol"):
            return
        check_no_code(request.settings)
        # The server's step is the coordinator's own affair. Under privacy, the default batch
        # follows from the noisy row counts.
        free = {"server", "batch_size"} if site.plan.privacy else {"server"}
        for section, changes in request.settings.items():
            part = getattr(site.plan, section, None)
            if isinstance(part, Settings) and isinstance(changes, dict):
                for key in changes.keys() - free:
                    if getattr(part, key, None) not in (None, "auto", "theory"):
                        raise wire.WireError(
                            f"it changed {section}.{key} after the plan was agreed"
                        )

    @property
    def started(self) -> bool:
        return self._set_up == len(SET_UP) - 1

    def check(self, request: Request, site: Site) -> None:
        """A request of a round or of an evaluation."""
        if not self.started or request.name in SET_UP:
            raise wire.WireError(f"it asked for {request.name!r} out of turn")
        if request.round != self._round:
            if not self._round < request.round <= site.plan.rounds:
                raise wire.WireError(
                    f"it asked for round {request.round} after {self._round}, "
                    f"in a plan of {site.plan.rounds}"
                )
            self._round = request.round
            self._asked.clear()
        self._asked[request.name] += 1
        # A round is begun again at most once for each party that lost its state.
        if self._asked[request.name] > site.plan.parties.count + _RETRIES or (
            len(self._asked) > _NAMES_A_ROUND
        ):
            raise wire.WireError(f"it asked too often in round {request.round}")

    @staticmethod
    def check_arrays(message: wire.Message, model: wire.Layout) -> None:
        """Weights and buffers must be those of this party's model."""
        for name, array in message.arrays.items():
            wanted = model.fields.get(name)
            # A name with a slash is one piece of a compressed message.
            if wanted is None and array.dtype.kind == "f" and array.size > 1 and "/" not in name:
                wanted = model.fields["point"]
            if wanted is not None and (array.shape, array.dtype) != wanted:
                raise wire.WireError(
                    f"its {name!r} is {array.dtype} of shape {array.shape}, but this party's "
                    f"model needs {wanted[1]} of shape {wanted[0]}; do both have the same model?"
                )

    @staticmethod
    def allowance(model: wire.Layout, count: int) -> wire.Allowance:
        """A few vectors, and a little for each pair of parties."""
        return wire.Allowance(2**16 + 512 * count, _VECTORS * model.bytes + 2**16 + 4096 * count**2)
