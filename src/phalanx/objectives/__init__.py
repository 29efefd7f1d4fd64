"""Objectives, and the oracles that compute their gradients on the parties' data."""

from phalanx.objectives.base import Objective
from phalanx.objectives.losses import CrossEntropy, SquaredError

__all__ = ["CrossEntropy", "Objective", "SquaredError"]
