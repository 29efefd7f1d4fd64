"""Runs whose parties are on other machines."""

from phalanx.core.extras import require

require("network", "cryptography")
