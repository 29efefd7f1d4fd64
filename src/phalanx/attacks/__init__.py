"""What Byzantine parties send in a simulation."""

from phalanx.attacks.base import Attack, View
from phalanx.attacks.camouflage import MinMax, MinSum
from phalanx.attacks.cheats import CheatingAggregator, FalseAccuser
from phalanx.attacks.claims import FalseCounts
from phalanx.attacks.dissensus import Dissensus
from phalanx.attacks.mimic import Mimic
from phalanx.attacks.noise import Gaussian, NonFinite
from phalanx.attacks.omniscient import Alie, Ipm, SignFlip, ZeroGradient
from phalanx.attacks.optimal import OptimalAlie, OptimalIpm
from phalanx.attacks.own import BitFlip, LabelFlip
from phalanx.attacks.shiftback import ShiftBack

__all__ = [
    "Alie",
    "Attack",
    "BitFlip",
    "CheatingAggregator",
    "Dissensus",
    "FalseAccuser",
    "FalseCounts",
    "Gaussian",
    "Ipm",
    "LabelFlip",
    "Mimic",
    "MinMax",
    "MinSum",
    "NonFinite",
    "OptimalAlie",
    "OptimalIpm",
    "ShiftBack",
    "SignFlip",
    "View",
    "ZeroGradient",
]
