"""Wire formats for vectors. Their sizes are the bytes that a network carries."""

from phalanx.compressors.base import Compressor, Dense
from phalanx.compressors.quantised import Natural, Qsgd
from phalanx.compressors.sparse import RandK, TopK

__all__ = ["Compressor", "Dense", "Natural", "Qsgd", "RandK", "TopK"]
