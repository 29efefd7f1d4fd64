"""The `[attack]` table."""

from abc import abstractmethod
from dataclasses import dataclass
from typing import ClassVar, Self

from pydantic import NonNegativeInt
from torch import Tensor

from phalanx.aggregators.defence import Defence
from phalanx.compressors.base import DENSE, Compressor
from phalanx.core.errors import RunError
from phalanx.core.messages import Arrays, Request
from phalanx.core.parts import Part
from phalanx.core.random import Key
from phalanx.core.shapes import mismatch
from phalanx.kernels.jit import Array, Indices


@dataclass(slots=True)
class View:
    """What the colluding attackers know in one exchange: everything but the defence's draws."""

    honest: Tensor
    """`[g, d]`: the honest vectors, as the aggregator will see them. There is at least one."""
    own: Tensor | None
    """`[b, d]`: what the attackers would send if they behaved, for attacks that train."""
    attackers: Indices
    request: Request
    key: Key
    state: Arrays
    """Kept between rounds, and checkpointed."""
    defence: Defence
    """Probe `defence.rehearsal()`, never the defence itself."""


class Attack(Part):
    """The vectors of the Byzantine parties."""

    section = "attack"
    package = "phalanx.attacks"
    trains: ClassVar[bool] = False
    """Whether the attackers run the method on data of their own."""

    count: NonNegativeInt | None = None
    """How many parties attack; they are the last ones. Default: `parties.byzantine`."""
    wire_format: bool = False
    """Whether attackers must send what they want through the compressor, as on a network. If not,
    they choose the decoded vector freely, as the theory allows."""

    @abstractmethod
    def forge(self, view: View) -> Tensor:
        """`[d]` for all the attackers to send, or `[b, d]`. Leave the view's tensors unchanged."""

    def send(self, view: View) -> Tensor:
        """What the aggregator gets from the attackers."""
        forged = self.forge(view)
        if not self.is_built_in():
            size = view.honest.shape[1]
            if problem := mismatch(forged, [(size,), (len(view.attackers), size)], None):
                raise RunError(f"the attack {self.label} {problem}")
        return self.deliver(view, forged) if self.wire_format else forged

    def deliver(self, view: View, forged: Tensor) -> Tensor:
        """`forged`, after any compression that the attackers are bound to."""
        request, attackers = view.request, view.attackers
        codec = request.codec
        if not self.wire_format or not isinstance(codec, Compressor) or codec is DENSE:
            return forged
        wanted, base = forged.expand(len(attackers), -1), request.base_of(attackers)
        increments = wanted.contiguous() if base is None else wanted - base
        seed = view.key.seed(f"forgery:{request.name}", request.round)
        return request.decode(codec.compress(increments, seed, attackers), attackers)

    def relabel(self, labels: Array, classes: int) -> Array | None:
        """The labels that attackers train on, if not the true ones. `classes` is 0 for numbers."""
        return None

    def resolve(self, parties: int, attackers: int) -> Self:
        """These settings, with the defaults that depend on the head count filled in."""
        return self.replace(count=attackers)
