"""The named methods. Each is a short recipe over estimators, uplinks and protocols."""

from phalanx.methods.marina import ByzVrMarina, ByzVrMarina2
from phalanx.methods.sgd import BrSgdm, Sgd
from phalanx.protocols.method import Method

__all__ = ["BrSgdm", "ByzVrMarina", "ByzVrMarina2", "Method", "Sgd"]
