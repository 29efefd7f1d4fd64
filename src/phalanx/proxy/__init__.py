"""The proxy compiler: a synthetic program that a vendor can time in place of a private step.

Workload -> Trace -> Profile   ->   Release -> Program -> targets
private: stay with the owner        may be shared
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from phalanx.proxy.checking import check
    from phalanx.proxy.ledger import Ledger
    from phalanx.proxy.mechanism import privacy_loss, release
    from phalanx.proxy.privacy import Privacy
    from phalanx.proxy.program import synthesize
    from phalanx.proxy.releases import Release
    from phalanx.proxy.targets import emit
    from phalanx.proxy.tracing import capture, receive, send
    from phalanx.proxy.workload import Workload

__all__ = [
    "Ledger",
    "Privacy",
    "Release",
    "Workload",
    "capture",
    "check",
    "emit",
    "privacy_loss",
    "receive",
    "release",
    "send",
    "synthesize",
]

# Searched in this order, so that whoever only holds a release never loads PyTorch.
_MODULES = "privacy releases program targets ledger mechanism tracing workload checking"


def __getattr__(name: str) -> Any:
    if name in __all__:
        for module in _MODULES.split():
            if found := getattr(importlib.import_module(f"{__name__}.{module}"), name, None):
                return found
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
