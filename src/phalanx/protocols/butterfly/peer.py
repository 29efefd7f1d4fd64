"""The party half of BTARD: contributor, aggregator, validator and judge."""

import hashlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from phalanx.aggregators.clipping import CenteredClipping
from phalanx.aggregators.defence import screen
from phalanx.core.errors import RunError
from phalanx.core.messages import Arrays, Request
from phalanx.core.random import Key
from phalanx.estimators.base import Step
from phalanx.kernels.jit import Array, Indices
from phalanx.objectives.oracle import Batch
from phalanx.protocols.butterfly import evidence
from phalanx.protocols.butterfly.evidence import Transcript

Conduct = Callable[[str, Tensor, Indices, Request], Tensor]
"""Given what is about to be said, the parties' stacked values, and the request: what they say."""


def truthful(moment: str, values: Tensor, parties: Indices, request: Request) -> Tensor:
    return values


@dataclass(frozen=True)
class Peer:
    """Answers each exchange of a round. A simulation's cheats replace `conduct`."""

    rule: CenteredClipping
    batch_size: int
    count: int
    size: int
    conduct: Conduct = truthful

    def answer(self, step: Step, request: Request) -> Arrays:
        exchanges = {
            "commit": self._commit,
            "reveal": self._reveal,
            "aggregate": self._aggregate,
            "publish": self._publish,
            "report": self._report,
            "review": self._review,
            "validate": self._validate,
            "judge": self._judge,
        }
        with np.errstate(all="ignore"):  # others' numbers may be anything
            return exchanges[request.name](step, request)

    def _gradient(
        self, step: Step, reader: int, author: int, point: Tensor, terms: Array
    ) -> Tensor:
        """`[d]`: the gradient that `author` owes, from the rows of `reader`.

        It is always computed alone, because stacking could change its last bits.
        """
        shares, (round, seed, _) = step.oracle.shares, terms.tolist()
        key = Key.from_seed(seed)
        rows = key.generator("batch", round, author).integers(
            shares.counts[reader], size=(1, self.batch_size)
        )
        batch = Batch(np.array([author]), rows + shares.starts[reader], key.seed("dropout", round))
        return step.oracle.gradients(point.to(shares.device), batch)[0].cpu()

    def _commit(self, step: Step, request: Request) -> Arrays:
        point, terms = request.arrays["point"], request.arrays["terms"].numpy(force=True)
        true = torch.stack(
            [self._gradient(step, p, p, point, terms) for p in step.parties.tolist()]
        )
        gradients = self.conduct("gradient", true, step.parties, request)
        step.memory.set("gradient", gradients)
        count = len(request.arrays["contributors"])
        return {
            "hashes": _stack([evidence.commitments(row, count) for row in gradients.numpy()]),
            "pledge": _stack([evidence.digest(nonce) for nonce in _nonces(step)]),
            "overflow": torch.from_numpy(np.isin(np.arange(len(true)), screen(true))),
        }

    def _reveal(self, step: Step, request: Request) -> Arrays:
        return {"gradient": self.conduct("parts", _held(step, "gradient"), step.parties, request)}

    def _aggregate(self, step: Step, request: Request) -> Arrays:
        """One peer checks the parts that were sent to it, combines them, and commits to that."""
        parts, hashes = (request.arrays[name].numpy(force=True) for name in ("parts", "hashes"))
        bad = np.any([evidence.digest(part) for part in parts] != hashes, axis=1)
        if parts.size:
            bad[screen(torch.from_numpy(parts))] = True
        tolerated = min(int(request.arrays["terms"][2]), (len(parts) - 1) // 2)
        usable = np.zeros_like(parts) if bad.any() else parts
        centre = torch.from_numpy(evidence.centre_of(self.rule, usable, tolerated))
        centre = self.conduct("aggregate", centre[None], step.parties, request)
        step.memory.set("centre", _padded(centre, self.size))
        step.memory.set(
            "inbox", _padded(torch.from_numpy(parts).view(1, -1), self.size + self.count)
        )
        complaints = self.conduct("complaints", torch.from_numpy(bad[None]), step.parties, request)
        return {"hash": _stack([evidence.digest(centre.numpy())]), "complaints": complaints}

    def _publish(self, step: Step, request: Request) -> Arrays:
        width = -(-self.size // len(request.arrays["contributors"]))
        centres = self.conduct("published", _held(step, "centre")[:, :width], step.parties, request)
        return {"centre": centres, "nonce": _stack(_nonces(step))}

    def _report(self, step: Step, request: Request) -> Arrays:
        aggregate, count = (
            request.arrays["aggregate"].numpy(force=True),
            len(request.arrays["contributors"]),
        )
        units = evidence.direction(int(request.arrays["draw"]), self.size, count)
        gradients = _held(step, "gradient").numpy()
        reports = _stack([evidence.report_of(row, aggregate, units, count) for row in gradients])
        return {"report": self.conduct("report", reports, step.parties, request)}

    def _review(self, step: Step, request: Request) -> Arrays:
        """Each aggregator compares the reports on its part with what it was sent."""
        names = ("contributors", "reports")
        contributors, reports = (request.arrays[name].numpy(force=True) for name in names)
        count, accusations = len(contributors), []
        units = evidence.direction(int(request.arrays["draw"]), self.size, count)
        parts = evidence.parts_of(self.size, count)
        inboxes, centres = _held(step, "inbox").numpy(), _held(step, "centre").numpy()
        for row, position in enumerate(np.searchsorted(contributors, step.parties)):
            unit = units[parts[position]]
            received = inboxes[row, : count * len(unit)].reshape(count, len(unit))
            expected = evidence.offsets(received, centres[row, : len(unit)], unit)
            errors = abs(reports[:, position] - expected)
            accusations.append(~(errors <= 1e-9 * expected[:, :1]).all(axis=1))
        return {
            "accusations": self.conduct("accusations", _stack(accusations), step.parties, request)
        }

    def _validate(self, step: Step, request: Request) -> Arrays:
        """Each validator redoes its target's work of the last round."""
        transcript = Transcript.of(request.arrays)
        targets = dict(request.arrays["pairs"].tolist())
        accusations = np.zeros((len(step.parties), len(transcript.contributors)), bool)
        for row, party in enumerate(step.parties.tolist()):
            position = int(np.searchsorted(transcript.contributors, targets[party]))
            _, forged, misreported = self._recompute(step, party, transcript, [position])
            accusations[row, position] = forged[0] or misreported[0]
        said = self.conduct("accusations", torch.from_numpy(accusations), step.parties, request)
        return {"accusations": said}

    def _judge(self, step: Step, request: Request) -> Arrays:
        """Every peer redoes the whole round. `[k, c, 3]`: who is guilty of which offence."""
        transcript = Transcript.of(request.arrays)
        count = len(transcript.contributors)
        verdicts = np.zeros((len(step.parties), count, 3), bool)
        for reader, rows in step.oracle.shares.distinct(step.parties):
            gradients, forged, misreported = self._recompute(step, reader, transcript, range(count))
            shifted = np.zeros(count, bool)
            # An aggregator that was sent a forgery could not have found the true centre.
            if len(transcript.aggregate) and not forged.any():
                for position, part in enumerate(evidence.parts_of(self.size, count)):
                    true = evidence.centre_of(self.rule, gradients[:, part], transcript.terms[2])
                    shifted[position] = not np.array_equal(true, transcript.aggregate[part])
            verdicts[rows] = np.stack([forged, misreported, shifted], axis=1)
        return {
            "verdict": self.conduct("verdict", torch.from_numpy(verdicts), step.parties, request)
        }

    def _recompute(
        self, step: Step, reader: int, transcript: Transcript, positions: Sequence[int]
    ) -> tuple[Array, Array, Array]:
        """Some contributors' true gradients, and whose commitments and reports differ from them."""
        point, count = torch.from_numpy(transcript.point), len(transcript.contributors)
        authors = transcript.contributors[positions].tolist()
        true = np.stack([self._gradient(step, reader, a, point, transcript.terms) for a in authors])
        hashes = np.stack([evidence.commitments(row, count) for row in true])
        forged = (hashes != transcript.hashes[positions]).any(axis=(1, 2))
        if not len(transcript.reports):
            return true, forged, np.zeros_like(forged)
        units = evidence.direction(int(transcript.draw[0]), self.size, count)
        reports = np.stack(
            [evidence.report_of(g, transcript.aggregate, units, count) for g in true]
        )
        return true, forged, (reports != transcript.reports[positions]).any(axis=(1, 2))


def _nonces(step: Step) -> list[Array]:
    """Each party's secret share of the round's draw."""
    texts = (f"nonce:{step.round}:{party}:".encode() + step.key.secret for party in step.parties)
    return [np.frombuffer(hashlib.sha256(text).digest(), np.uint8) for text in texts]


def _held(step: Step, name: str) -> Tensor:
    def missing() -> Tensor:
        raise RunError(f"the coordinator asked for a {name} that this party has not computed")

    return step.memory.get(name, missing).cpu()


def _padded(rows: Tensor, width: int) -> Tensor:
    """Memory keeps one shape, while parts grow as peers leave."""
    return torch.nn.functional.pad(rows, (0, width - rows.shape[1]))


def _stack(rows: list[Array]) -> Tensor:
    return torch.from_numpy(np.stack(rows))
