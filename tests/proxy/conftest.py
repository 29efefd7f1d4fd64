import pytest

from phalanx.proxy.catalogue import OPERATORS
from phalanx.proxy.privacy import Privacy
from phalanx.proxy.releases import Entry, Release


@pytest.fixture(scope="session")
def everything():
    """A release with every operator of the catalogue, in and out of loops, and every message."""
    entries = [
        Entry(
            operator=name,
            shape=operator.scaled(operator.typical, 0.2),
            seconds=1e-3,
            calls=19 if name.startswith("product") else 1,
            last=operator.scaled(operator.typical, 0),
        )
        for name, operator in OPERATORS.items()
    ]
    sizes = {"receive_bytes": 300, "collective_bytes": 200, "send_bytes": 2**33}
    return Release(privacy=Privacy(mode="exact"), dtype="float32", entries=entries, **sizes)
