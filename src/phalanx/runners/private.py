"""The terms on which a simulation's parties take part in a private run."""

from dataclasses import replace
from functools import partial
from pathlib import Path

from torch import Tensor

from phalanx.compressors.base import DENSE
from phalanx.core.messages import Replies, Request
from phalanx.kernels.jit import Indices
from phalanx.privacy.terms import LEDGER_NAME, Terms
from phalanx.protocols.site import Site
from phalanx.runners.adversary import Adversary


def simulated_terms(adversary: Adversary | None) -> Terms:
    """Attackers forge their vectors before they mask them."""
    return Terms(simulated=True, tamper=None if adversary is None else partial(_forged, adversary))


def keep_ledger(site: Site, folder: Path) -> None:
    """Before set-up: move the site's accounts from memory to the run folder."""
    if site.guard is not None:
        site.guard.terms = replace(site.guard.terms, ledger=folder / LEDGER_NAME)


def _forged(adversary: Adversary, request: Request, parties: Indices, vectors: Tensor) -> Tensor:
    base = 0 if request.base is None else request.base
    plain = replace(request, codec=DENSE)
    return adversary.corrupt(plain, Replies(parties, vectors + base, {}), parties).vectors - base
