"""The least protection that a site accepts."""

from typing import TYPE_CHECKING

from phalanx.core.errors import InputError
from phalanx.privacy.terms import Terms
from phalanx.protocols.plan import Plan

if TYPE_CHECKING:
    from phalanx.protocols.private.guard import Guard
    from phalanx.protocols.site import Site


def check_floor(plan: Plan, terms: Terms) -> None:
    """Refuse an experiment below the floor. Earlier runs are counted once the noise is known."""
    privacy, most = plan.privacy, terms.max_epsilon
    if terms.require_secure_aggregation and (privacy is None or not privacy.secure_aggregation):
        raise InputError(
            "this party requires secure aggregation, but the experiment does not set "
            "privacy.secure_aggregation = true"
        )
    if most is None:
        return
    if privacy is None or privacy.epsilon is None:
        problem = "sets no privacy.epsilon"
    elif privacy.noise_at != "party":
        problem = 'leaves the noise to the coordinator; it needs privacy.noise_at = "party"'
    elif privacy.epsilon > most:
        problem = f"sets privacy.epsilon = {privacy.epsilon:g}"
    elif privacy.public_test:
        problem = "would publish exact metrics of its test rows, by privacy.public_test"
    else:
        return
    raise InputError(f"this party joined with --max-epsilon {most:g}, but the experiment {problem}")


def guard_for(site: "Site", terms: Terms | None) -> "Guard | None":
    """Hold the site's plan to its terms. An ordinary run needs no guard."""
    privacy = site.plan.privacy
    if terms is None:
        if privacy is not None:
            raise InputError("this runner keeps no privacy ledger, so it cannot run [privacy]")
        return None
    check_floor(site.plan, terms)
    if privacy is None:
        return None
    from phalanx.protocols.private.guard import Guard  # needs the privacy extra

    return Guard(site, terms)


def note_exposure(plan: Plan, terms: Terms) -> None:
    """Before anything leaves: record in the ledger if it will be without the site's own noise."""
    unprotected = plan.privacy is None or plan.privacy.noise_at != "party"
    if unprotected and terms.ledger is not None and not terms.simulated:
        from phalanx.privacy.ledger import Ledger  # needs POSIX file locks

        Ledger(terms.ledger).note_unprotected()
