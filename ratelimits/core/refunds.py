"""Giving back a reservation or a slow call, which may have outlived its limits or an outage."""

import contextlib
from collections.abc import Collection, Iterable, Sequence
from dataclasses import replace

from ratelimits.core.admission import Admission
from ratelimits.engine import io, parts
from ratelimits.engine.budget import Budget, Subjects, budget_of
from ratelimits.engine.decision import Decision, Refunded
from ratelimits.engine.outage.record import Counted
from ratelimits.engine.rates import Algorithm
from ratelimits.engine.store import store
from ratelimits.policy.accounts import account_counters, with_todays_counters
from ratelimits.policy.cache import SQLUnavailable
from ratelimits.reporting.usage.batches import is_recorded
from ratelimits.reporting.usage.under_way import by_meter, is_still_owed


def limits_in_force(held: Sequence[Counted], today: Sequence[Counted]) -> Sequence[Counted]:
    """If those of a hold have been replaced, it is today's that its end must put right.

    Credits pay only on the terms that it was held on. The script then tells the new limits.
    """
    has_quota = any(counter.is_quota for counter, _ in held)
    has_credits = any(counter.credits for counter, _ in (*held, *today))
    return held if _records(today) <= _records(held) or (has_quota and has_credits) else today


def _records(counted: Iterable[Counted]) -> set[tuple[int, Algorithm]]:
    return {(counter.id, counter.rate.algorithm) for counter, _ in counted}


async def of_slow_call(
    aio: bool, admission: Admission, paid: Decision, budget: Budget, meters: Collection[str]
) -> Refunded:
    """Give back all that it paid to these meters."""
    subjects, done = admission.subjects, []
    budget = budget.only(lambda counter: counter not in paid.shadowed)
    for meter, held, units in by_meter(budget, subjects, admission.cost):
        if meter in meters:
            today = await io.blocking(aio, _on_todays_terms, admission, held)
            in_force = limits_in_force(held, [pair for pair in today if pair[0].takes(meter)])
            done.append(await give_back(aio, held, in_force, units, paid, subjects))
    return parts.join_refunds(done, paid.at)


def _on_todays_terms(admission: Admission, held: Sequence[Counted]) -> Sequence[Counted]:
    caller = admission.caller
    if caller and caller.account and admission.route.planned:
        with contextlib.suppress(SQLUnavailable):
            return with_todays_counters(held, caller.subject, account_counters(caller.account.id))
    return held


async def give_back(
    aio: bool,
    held: Sequence[Counted],
    in_force: Sequence[Counted],
    units: int,
    paid: Decision,
    asked: Subjects,
) -> Refunded:
    """`asked` are the subjects that `paid` is the decision for."""
    budget, subjects = budget_of(in_force)
    paid = _for_subjects(paid, asked, subjects)
    if not paid.degraded or is_still_owed(paid):
        return await store().refund(aio, budget, subjects, units, paid)
    # An outage took it, and SQL has passed it on to the quotas.
    short = {counter.id for counter, _ in held if not counter.is_quota}
    in_redis = budget.only(lambda c: c.id not in short and is_recorded(subjects[c.per]))
    rest = budget.only(lambda counter: counter not in in_redis.counters)
    await store().refund(aio, rest, subjects, units, paid)
    back = await store().refund(aio, in_redis, subjects, units, Decision(True, at=paid.at))
    if back.at:
        store().fallback.free_share(in_redis, subjects, units, paid.at)
    return back


def _for_subjects(paid: Decision, were: Subjects, are: Subjects) -> Decision:
    """With its parts on Cluster in the order of other limits' subjects, which may be more."""
    if not paid.parts or were == are:
        return paid
    parts, whole = {were[per]: part for per, part in paid.parts.items()}, replace(paid, parts=None)
    return replace(paid, parts={per: parts.get(who, whole) for per, who in enumerate(are)})
