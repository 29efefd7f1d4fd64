"""Objectives, and the oracles that compute their gradients on the parties' data."""

from phalanx.objectives.base import Objective
from phalanx.objectives.defined import Conditional, Minimax
from phalanx.objectives.losses import CrossEntropy, SquaredError
from phalanx.objectives.saddle import onto_simplex

__all__ = ["Conditional", "CrossEntropy", "Minimax", "Objective", "SquaredError", "onto_simplex"]
