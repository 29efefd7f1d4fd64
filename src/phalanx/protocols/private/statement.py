"""A private run's guarantee, in plain words."""

from phalanx.privacy.settings import SMALLEST_SUM
from phalanx.protocols.plan import Plan
from phalanx.protocols.private.rules import buckets_of

_NEIGHBOURS = {
    ("record", "party"): "one row added to or removed from one party's rows",
    ("party", "party"): "all of one party's rows replaced by any others",
    ("party", "coordinator"): "one party added or removed, with all its rows",
}
_UNMASKED = "summaries, row count, class shares, smoothness, loss and test counts"


def private_guarantee(plan: Plan) -> str:
    """What the run tolerates, and what it hides."""
    privacy = plan.privacy
    assert privacy is not None
    text = plan.method.guarantee(plan)
    if privacy.secure_aggregation:
        buckets, rule = buckets_of(plan), plan.aggregator
        sizes = " or ".join(map(str, sorted({len(bucket) for bucket in buckets.all()})))
        text = (
            f"{plan.method.label} with {rule.label} over {buckets.count} masked "
            f"bucket{'s' * (buckets.count > 1)} of {sizes} tolerates {plan.method.tolerated(plan)} "
            f"Byzantine of {buckets.parties} parties; "
            f"{buckets.spare(rule.least_inputs(plan.parties.byzantine))} may be absent."
        )
    if not privacy.noisy:
        return text
    adder = "each party" if privacy.noise_at == "party" else "the coordinator"
    return (
        f"{text} Each {privacy.unit} has ({privacy.epsilon:g}, {privacy.delta:g})-differential "
        f"privacy, by noise that {adder} adds."
    )


def terms_of(plan: Plan) -> dict[str, object]:
    """What the guarantee means, for `summary.json` and the report."""
    privacy = plan.privacy
    assert privacy is not None
    terms: dict[str, object] = {}
    if privacy.noise_at is not None:
        own = privacy.noise_at == "party"
        terms = {
            "unit": privacy.unit,
            "neighbours": _NEIGHBOURS[privacy.unit, privacy.noise_at],
            "budget": privacy.epsilon,
            "delta": privacy.delta,
            "trusted": "nobody: each party adds its own noise"
            if own
            else "the coordinator, to add the noise and to keep cohorts and its inputs secret",
            "covers": "everything that a party sends" if own else "the model of every round",
            "withheld": "summaries, smoothness, exact row counts, training losses and gradients",
            "outside": "test metrics, whose rows count as public; timing, attendance and refusals; "
            "the rows that a simulation's attackers copy from honest parties",
            "noise_multiplier": privacy.noise_multiplier,
            "clip": privacy.clip,
        }
    if privacy.secure_aggregation:
        seen = "" if privacy.noisy else f", and each party's {_UNMASKED}"
        terms["masking"] = (
            f"A coordinator that follows the protocol learns each bucket's sum, of {SMALLEST_SUM} "
            f"or more parties{seen}. With colluding members it learns the sum of the others in "
            "their bucket, and with a majority of a bucket, every vector in it. Sums with and "
            "without a party that missed a round differ by about that party's vector."
        )
    return terms
