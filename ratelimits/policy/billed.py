"""Which quotas an account is billed by: credits add to them, and units past them are overage."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from ratelimits.engine.counters import Counter, Credit
from ratelimits.engine.rates import Algorithm


def with_billing(
    counters: Sequence[Counter], credits: Mapping[str, tuple[Credit, ...]]
) -> list[Counter]:
    """Mark one quota of each meter, and give it the meter's credits, so that a unit is paid once.

    That is the one with overage, or else the longest. The meter's other limits still hold. Where
    it has quotas only on labels, one of each label's is marked.
    """
    chosen: list[Counter] = []
    candidates = [counter for counter in counters if _can_be_billed(counter)]
    for meter in {quota.meter for quota in candidates}:
        quotas = [quota for quota in candidates if quota.meter == meter]
        labels = {quota.label for quota in quotas}
        for label in {""} & labels or labels:
            chosen.append(max((quota for quota in quotas if quota.label == label), key=_rank))
    return [_billed(c, credits.get(c.meter, ())) if c in chosen else c for c in counters]


def _can_be_billed(counter: Counter) -> bool:
    paces = counter.rate.algorithm is Algorithm.LEAKY_BUCKET
    return bool(counter.limit_id) and counter.is_quota and not counter.group and not paces


def _rank(quota: Counter) -> tuple[bool, int, int]:
    return quota.overage != 0, quota.rate.period, -quota.rate.capacity


def _billed(quota: Counter, credits: tuple[Credit, ...]) -> Counter:
    """A charge that passes a plain rolling window is a debt, which time pays off."""
    fixed = quota.rate.algorithm is Algorithm.FIXED_WINDOW
    return replace(quota, credits=credits, billed=fixed or quota.overage != 0 or bool(credits))
