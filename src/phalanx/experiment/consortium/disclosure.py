"""`join --dry-run`: check a party's rows, and say what would leave it. None of it is sent."""

import json
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from phalanx.core.errors import RunError
from phalanx.core.messages import Request
from phalanx.core.random import Key
from phalanx.data.holdings import Holdings
from phalanx.data.schema import declared_schema
from phalanx.data.settings import DataSettings
from phalanx.data.shares import Shares
from phalanx.data.summary import Summary
from phalanx.experiment.consortium.contribution import Contribution
from phalanx.privacy.terms import Terms
from phalanx.protocols.plan import Plan
from phalanx.protocols.site import Site
from phalanx.runners.network import wire
from phalanx.runners.network.audit import Audit, printable
from phalanx.runners.network.identity import PARTY, Identity, Signer
from phalanx.runners.network.line import Line
from phalanx.runners.network.offer import Welcome, accept, offer_of
from phalanx.runners.network.switchboard import Switchboard
from phalanx.runners.network.vetting import SCORE_BINS

_LEDGER_UNREAD = "The plan alone meets --max-epsilon. Earlier runs are counted when you join."


def disclosure(address: str, identity: Path, contribution: Contribution) -> str:
    """The plan on offer and everything that this party would send under it, as text."""
    member = Identity(identity, PARTY)
    offer = _fetch_offer(address, member)
    terms = Terms()
    if offer is None:
        lead = f"No coordinator answers at {address}, so this assumes the default settings."
        plan = Plan.make({"device": contribution.device, **contribution.parts})
    else:
        plan = accept(offer, contribution.parts, contribution.device)
        terms = replace(contribution.terms, ledger=None, identity=Signer(member, "", ()))
        lead = f"The coordinator's plan:\n{_listing(offer_of(plan))}"
    key = Key.from_system()
    holdings = contribution.holdings(plan, key)
    _check_declared(plan, holdings)
    wishes = contribution.terms
    if offer is None and (wishes.max_epsilon or wishes.require_secure_aggregation):
        return (
            f"The data has {holdings.counts[0]:,} training rows. No coordinator answers at "
            f"{address}, and what would be sent under this party's terms depends on its plan."
        )
    party = np.array([0])
    site = Site(plan, holdings, party, key, terms=terms)
    told = site.survey(Request("summarise", 0), party)[0].settings
    paragraphs = [
        lead,
        f"The data has {holdings.counts[0]:,} training rows.",
        *(
            f"At set-up, this would be sent about the {name} rows:\n{_listing(_filled(summary))}"
            for name, summaries in told.items()
            for summary in summaries
        ),
        *_later(plan, bool(holdings.test)),
        *([_LEDGER_UNREAD] if wishes.max_epsilon else []),
        "None of this has been sent.",
    ]
    return "\n\n".join(paragraphs)


def _check_declared(plan: Plan, holdings: Holdings) -> None:
    """Refuse rows that do not fit what the plan declares. The rest depends on the other parties."""
    data, task = plan.data, plan.objective.task
    if data.declared:
        schema = declared_schema(data, task)
        holdings.check_labels(schema, data)
        Shares.encode(
            (*holdings.train, *holdings.test), schema, plan.torch_dtype, torch.device("cpu")
        )
    elif data.classes is not None:
        labels_only = DataSettings(features=1, classes=data.classes, positive=data.positive)
        holdings.check_labels(declared_schema(labels_only, task), data)


def _filled(summary: dict[str, Any]) -> dict[str, Any]:
    """A summary without the fields that say nothing, and with an entry for each column."""
    told = Summary.make(summary).model_dump(exclude_defaults=True)
    columns = [column for column in told.pop("columns", ()) if column["kind"] != "empty"]
    return told | {f"column {column.pop('name')}": column for column in columns}


def _listing(table: dict[str, Any]) -> str:
    lines = (f"  {key}: {json.dumps(value, ensure_ascii=False)}" for key, value in table.items())
    return "\n".join(printable(line, len(line)) for line in lines)


def _later(plan: Plan, tested: bool) -> list[str]:
    """What follows the summary."""
    privacy = plan.privacy
    noisy = privacy is not None and privacy.noisy
    masked = privacy is not None and privacy.secure_aggregation
    form = "whole" if plan.compressor.label == "none" else f"compressed by {plan.compressor.label}"
    if privacy is not None and noisy:
        form = f"clipped, with noise added at the {privacy.noise_at}"
    receiver = "the coordinator" if plan.topology is None else "the neighbours"
    measured = "the number of rows, and averages such as their smoothness"
    evaluated = "the mean loss" if masked else "the mean loss and its gradient"
    if noisy:
        measured, evaluated = "at most a noisy count of the rows", "the budget spent"
    if tested and (privacy is None or not noisy or privacy.public_test):
        evaluated += f"; for the test rows, counts by class and {SCORE_BINS} bins of scores"
    return [
        f"For automatic settings: {measured}.",
        f"In each of {plan.rounds:,} rounds, to {receiver}: the vectors of {plan.method.label}, "
        f"{form}{', masked' * masked}, and the model's buffers if it has any.",
        f"At each evaluation: {evaluated}.",
    ]


def _fetch_offer(address: str, member: Identity) -> dict[str, Any] | None:
    with closing(Switchboard(member)) as board:
        line = Line(board, Audit(None), address, {"token": "", "dry_run": True})
        try:
            return Welcome.read(line.receive(redial=False), member.member.name).plan
        except ConnectionError:
            return None
        except wire.WireError as error:
            raise RunError(f"the coordinator broke the protocol: {printable(str(error))}") from None
