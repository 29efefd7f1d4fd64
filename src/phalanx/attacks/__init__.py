"""What Byzantine parties send in a simulation."""

from phalanx.attacks.base import Attack, View
from phalanx.attacks.omniscient import Alie, Ipm, SignFlip
from phalanx.attacks.own import BitFlip, LabelFlip

__all__ = ["Alie", "Attack", "BitFlip", "Ipm", "LabelFlip", "SignFlip", "View"]
