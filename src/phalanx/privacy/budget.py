"""One run's spending, held to its own budget and to the site's floor."""

import math

import numpy as np

from phalanx.core.errors import BudgetSpent, InputError
from phalanx.kernels.jit import Array, Indices
from phalanx.privacy import accounting
from phalanx.privacy.entropy import Entropy
from phalanx.privacy.ledger import Entry, Ledger
from phalanx.privacy.mechanism import Mechanism
from phalanx.privacy.settings import USUAL_DELTA, Privacy

_COUNT_NOISE = 10
"""As a multiple of the noise that would spend everything; it costs about 0.5% of epsilon."""
_SLACK = 1.001
"""Lets a run whose epsilon is exactly the floor pass, whatever the rounding."""
_REPLAYS = 4
"""The search for what a budget allows ends at this multiple of the planned steps."""


def count_mechanism(privacy: Privacy) -> Mechanism:
    """How a party's row count is released."""
    assert privacy.epsilon is not None
    noise = _COUNT_NOISE * accounting.single_noise(privacy.epsilon, privacy.delta)
    return Mechanism(1.0, float(math.ceil(noise)))


class Budget:
    """Writes each release to the ledger before it leaves, or refuses it."""

    def __init__(
        self, ledger: Ledger, run: str, privacy: Privacy, max_epsilon: float | None = None
    ) -> None:
        assert privacy.epsilon is not None
        self.ledger, self.run, self.privacy = ledger, run, privacy
        self._epsilon = privacy.epsilon
        self._max_epsilon = math.inf if max_epsilon is None else max_epsilon
        # A floor would mean little at whatever delta the coordinator chose.
        self._floor_delta = min(privacy.delta, USUAL_DELTA)

    def count(self, rows: Indices, entropy: Entropy) -> Array:
        """`[accounts]` noisy row counts, drawn and charged once in a run that fits the floor."""
        mechanism, ledger = count_mechanism(self.privacy), self.ledger
        with ledger.locked():
            if len(ledger.counts.get(self.run, ())) != len(rows):
                # The count decides the rounds' mechanism, so one Gaussian release stands in for it.
                whole = _SLACK * accounting.single_noise(self._epsilon, self.privacy.delta)
                self._check_floor(accounting.plus(ledger.spend(), Mechanism(1.0, whole), 1))
                noisy = rows.astype(np.float64)
                entropy.add_noise(noisy, mechanism.noise)
                ledger.append(self._entry(mechanism, 1, rows=np.rint(noisy).tolist()))
        return np.array(ledger.counts[self.run])

    def begin(self, mechanism: Mechanism, planned: int) -> None:
        """Fix what the rounds will run; refuses if `planned` releases would break the floor."""
        self._mechanism, self._steps = mechanism, self.ledger.steps(self.run, mechanism)
        self._cap = _REPLAYS * planned + int(self._steps.max())
        with self.ledger.locked():
            wanted = min(planned, self._reckon())
            self._check_floor(accounting.plus(self._others(None), mechanism, wanted))

    def charge(self, accounts: Indices, steps: int) -> None:
        """Record `steps` releases by each of `accounts`, or raise and record nothing."""
        ledger = self.ledger
        with ledger.locked():
            if ledger.foreign != self._seen:
                self._reckon()
            if self._steps[accounts].max() + steps > self._allowed:
                raise self.exhausted()
            some = None if len(accounts) == ledger.accounts else accounts.tolist()
            ledger.append(self._entry(self._mechanism, steps, accounts=some))

    def left(self) -> Indices:
        """`[accounts]`: how many more releases each may make."""
        return self._allowed - self._steps

    def spent(self) -> float:
        """This run's epsilon so far, at the account that has spent most."""
        return accounting.epsilon(self.ledger.spend(self.run), self.privacy.delta)

    def spent_in_all(self) -> float:
        """The epsilon of every run in the ledger together, as the floor reckons it."""
        return accounting.epsilon(self.ledger.spend(), self._floor_delta)

    def exhausted(self) -> BudgetSpent:
        return BudgetSpent(f"the privacy budget is spent: epsilon is {self.spent():.4g}")

    def released(self) -> int:
        """The most releases of any account, for a checkpoint, which must not outlive them."""
        self.ledger.sync()
        return int(self._steps.max())

    def check_covers(self, released: int) -> None:
        """Refuse to resume from a checkpoint that has seen more than the ledger has."""
        if released > self.released():
            raise InputError(
                f"cannot resume: the run has made {released:,} releases, but the ledger "
                f"{self.ledger.path} holds {self.released():,}; restore that file"
            )

    def _reckon(self) -> int:
        """Work out how many releases are allowed; returns what the run's budget alone allows."""
        mechanism, delta = self._mechanism, self.privacy.delta
        own = accounting.most_steps(
            mechanism, self._others(self.run), self._epsilon, delta, self._cap
        )
        self._allowed, self._seen = own, self.ledger.foreign
        if self._max_epsilon < math.inf:
            self._allowed = accounting.most_steps(
                mechanism, self._others(None), self._max_epsilon, self._floor_delta, own
            )
        return own

    def _others(self, run: str | None) -> accounting.Spend:
        return self.ledger.spend(run, but=(self.run, self._mechanism))

    def _check_floor(self, spend: accounting.Spend) -> None:
        if self._max_epsilon == math.inf:
            return
        total = accounting.epsilon(spend, self._floor_delta)
        if total > self._max_epsilon:
            before = self.spent_in_all()
            cause = f"{before:.3g} is already spent"
            if before == math.inf:
                cause = "the data has been in a run without noise of this party's own"
            raise InputError(
                f"this experiment would take epsilon to {total:.4g} at delta = "
                f"{self._floor_delta:g}, above --max-epsilon {self._max_epsilon:g}; by the ledger "
                f"{self.ledger.path}, {cause}"
            )

    def _entry(
        self,
        mechanism: Mechanism,
        steps: int,
        accounts: list[int] | None = None,
        rows: list[float] | None = None,
    ) -> Entry:
        rate, noise = mechanism
        return Entry(
            run=self.run, rate=rate, noise=noise, steps=steps, accounts=accounts, rows=rows
        )
