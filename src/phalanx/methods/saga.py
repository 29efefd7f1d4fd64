"""Methods on the SAGA estimator, which remembers each row's last gradient."""

from pydantic import PositiveFloat
from torch.nn.modules.batchnorm import _BatchNorm

from phalanx.core.errors import InputError
from phalanx.core.facts import Facts
from phalanx.core.parts import Trait
from phalanx.estimators import saga
from phalanx.kernels.jit import Array, Indices
from phalanx.methods.diana import ShiftMethod
from phalanx.objectives.base import Space
from phalanx.objectives.ledger import ledger_for
from phalanx.objectives.oracle import Oracle
from phalanx.protocols.base import Protocol
from phalanx.protocols.central.rounds import Central
from phalanx.protocols.central.uplinks import Direct
from phalanx.protocols.method import Method
from phalanx.protocols.plan import Plan
from phalanx.theory.theorems import byrd_saga_lr


class SagaMethod(Method):
    """The settings of methods that keep a table with an entry for every row."""

    table_gib: PositiveFloat = 2.0
    """The most memory that the tables in one process may take. An entry is one number per
    output for a linear model, each layer's width for an MLP, and otherwise a whole gradient."""

    def needs(self) -> frozenset[Trait]:
        return super().needs() | {Trait.PER_EXAMPLE_GRADIENTS}

    def measure(self, oracle: Oracle, space: Space, parties: Indices) -> dict[str, Array]:
        instead = "byrd-svrg and byz-vr-marina reduce variance without a table"
        if any(isinstance(layer, _BatchNorm) for layer in oracle.model.module.modules()):
            raise InputError(
                f"{self.label} needs a gradient for each row, which batch normalisation does not "
                f"have; {instead}"
            )
        rows = int(oracle.shares.counts[parties].sum())
        width = ledger_for(oracle, len(space.start)).width
        gib = rows * width * space.start.element_size() / 2**30
        if gib > self.table_gib:
            raise InputError(
                f"{self.label} would store {width:,} numbers for each of {rows:,} rows, which is "
                f"{gib:.3g} GiB, above method.table_gib = {self.table_gib:g}; {instead}"
            )
        return super().measure(oracle, space, parties)


class Saga(SagaMethod):
    """Each party corrects its batch gradient by a table of past gradients (Defazio et al., 2014).

    `v = mean over the batch of (gradient - stored gradient) + mean of all stored gradients`.
    """

    name = "saga"

    def protocol(self, plan: Plan, space: Space) -> Protocol:
        return Central(saga.Saga(self.batch_size), Direct(plan.compressor), self.step_size)


class ByrdSaga(Saga):
    """SAGA under a robust aggregator (Wu, Ling, Chen and Giannakis, 2020)."""

    name = "byrd-saga"
    robust = analysed = True

    def theory_lr(self, plan: Plan, facts: Facts) -> float:
        rule, setting = plan.aggregator, self.setting(plan, facts)
        if rule.label != "geometric-median" or rule.steps() or setting.omega:
            raise InputError(
                "the theorem is for geometric-median with aggregator.bucket_size = 1, and no "
                "compressor"
            )
        if not setting.constants.convexity:
            raise InputError("the theorem needs a linear model with objective.l2 and no bias")
        return byrd_saga_lr(setting, facts.byzantine / facts.count)


class BrCsaga(Saga):
    """Byrd-SAGA with each estimate compressed as it is (Zhu and Ling, 2021)."""

    name = "br-csaga"
    robust = True

    def needs(self) -> frozenset[Trait]:
        return super().needs() | {Trait.UNBIASED_COMPRESSOR}


class Broadcast(SagaMethod, ShiftMethod):
    """SAGA gradients, compressed against a learned shift (Zhu and Ling, 2021)."""

    name = "broadcast"
    robust = True

    def protocol(self, plan: Plan, space: Space) -> Protocol:
        return Central(saga.Saga(self.batch_size), self.uplink(plan, space), self.step_size)
