"""Differential privacy and secure aggregation: accounts, noise and masks, apart from any protocol.

`settings`, `terms` and `ledger` are light. The other modules need the `privacy` extra.
"""

from phalanx.privacy.settings import Privacy
from phalanx.privacy.terms import Identity, Terms

__all__ = ["Identity", "Privacy", "Terms"]
