"""What Byzantine parties send in a simulation."""

from phalanx.attacks.base import Attack, View
from phalanx.attacks.camouflage import MinMax, MinSum
from phalanx.attacks.dissensus import Dissensus
from phalanx.attacks.mimic import Mimic
from phalanx.attacks.noise import Gaussian, NonFinite
from phalanx.attacks.omniscient import Alie, Ipm, SignFlip, ZeroGradient
from phalanx.attacks.optimal import OptimalAlie, OptimalIpm
from phalanx.attacks.own import BitFlip, LabelFlip

__all__ = [
    "Alie",
    "Attack",
    "BitFlip",
    "Dissensus",
    "Gaussian",
    "Ipm",
    "LabelFlip",
    "Mimic",
    "MinMax",
    "MinSum",
    "NonFinite",
    "OptimalAlie",
    "OptimalIpm",
    "SignFlip",
    "View",
    "ZeroGradient",
]
