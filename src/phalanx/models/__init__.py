"""Models: built-in ones, the user's own, and their flat-vector form."""

from phalanx.models.base import Model
from phalanx.models.builtin import Cnn, Linear, Logistic, Mlp

__all__ = ["Cnn", "Linear", "Logistic", "Mlp", "Model"]
