"""Objectives, and the oracles that compute their gradients on the parties' data."""

from phalanx.objectives.adversarial import Adversarial
from phalanx.objectives.auprc import Auprc
from phalanx.objectives.auroc import Auroc
from phalanx.objectives.base import Objective
from phalanx.objectives.defined import Conditional, Minimax
from phalanx.objectives.invariant import InvariantLogistic
from phalanx.objectives.losses import CrossEntropy, SquaredError
from phalanx.objectives.maml import Maml
from phalanx.objectives.saddle import onto_simplex
from phalanx.objectives.worstclass import WorstClass

__all__ = [
    "Adversarial",
    "Auprc",
    "Auroc",
    "Conditional",
    "CrossEntropy",
    "InvariantLogistic",
    "Maml",
    "Minimax",
    "Objective",
    "SquaredError",
    "WorstClass",
    "onto_simplex",
]
