"""Rules that turn the parties' vectors into one, whatever a few of them contain."""

from phalanx.aggregators.base import Aggregator
from phalanx.aggregators.clipping import CenteredClipping
from phalanx.aggregators.coordinate import MeaMed, Mean, Median, TrimmedMean
from phalanx.aggregators.geometric import GeometricMedian
from phalanx.aggregators.krum import Bulyan, Krum, MultiKrum
from phalanx.aggregators.pre import Arc, Bucketing, Clipping, Nnm, PreAggregator
from phalanx.aggregators.spectral import Caf
from phalanx.aggregators.subsets import Mda, Monna, Smea

__all__ = [
    "Aggregator",
    "Arc",
    "Bucketing",
    "Bulyan",
    "Caf",
    "CenteredClipping",
    "Clipping",
    "GeometricMedian",
    "Krum",
    "Mda",
    "MeaMed",
    "Mean",
    "Median",
    "Monna",
    "MultiKrum",
    "Nnm",
    "PreAggregator",
    "Smea",
    "TrimmedMean",
]
