"""Rules that turn the parties' vectors into one, whatever a few of them contain."""

from phalanx.aggregators.base import Aggregator
from phalanx.aggregators.coordinate import Mean, Median
from phalanx.aggregators.geometric import GeometricMedian
from phalanx.aggregators.krum import Krum

__all__ = ["Aggregator", "GeometricMedian", "Krum", "Mean", "Median"]
