"""Giving back a call or a reservation, which may have outlived its limits or an outage."""

import contextlib
from collections.abc import Collection, Iterable, Sequence
from dataclasses import replace

from ratelimits.engine import io, parts
from ratelimits.engine.budget import Subjects, budget_of
from ratelimits.engine.counters import REQUESTS, Counter
from ratelimits.engine.decision import Decision, Refunded
from ratelimits.engine.outage.record import Counted
from ratelimits.engine.rates import Algorithm
from ratelimits.engine.store import store
from ratelimits.policy.accounts import account_counters, with_todays_counters
from ratelimits.policy.cache import SQLUnavailable
from ratelimits.reporting.usage.batches import is_recorded
from ratelimits.reporting.usage.slow_calls import PaidCall, is_still_owed
from ratelimits.reporting.usage.tallies import tallies


def limits_in_force(held: Sequence[Counted], today: Sequence[Counted]) -> Sequence[Counted]:
    """If those of a hold have been replaced, it is today's that its end must put right.

    Credits pay only on the terms that it was held on. The script then tells the new limits.
    """
    has_quota = any(counter.is_quota for counter, _ in held)
    has_credits = any(counter.credits for counter, _ in (*held, *today))
    return held if _records(today) <= _records(held) or (has_quota and has_credits) else today


def _with_top_ups(in_force: Sequence[Counted], today: Sequence[Counted]) -> list[Counted]:
    """For a refund. An earlier one may have had its credits, and left its own on a later grant."""
    grants = {(counter.id, who): counter.credits for counter, who in today}

    def topped_up(counter: Counter, who: str) -> Counter:
        credits = {each.id: each for each in (*counter.credits, *grants.get((counter.id, who), ()))}
        return replace(counter, credits=tuple(credits.values())) if counter.credits else counter

    return [(topped_up(counter, who), who) for counter, who in in_force]


def _records(counted: Iterable[Counted]) -> set[tuple[int, Algorithm]]:
    return {(counter.id, counter.rate.algorithm) for counter, _ in counted}


async def of_call(
    aio: bool, call: PaidCall, owner: object, meters: Collection[str], is_on_plan: bool
) -> Refunded:
    """Give back all that it paid to these meters. `owner` is as in SlowCalls. Slots stay taken."""
    if tallies().slow_calls.is_held(owner):
        return await _of_slow_call(aio, call, meters, is_on_plan)
    budget = call.limits.budget
    budget = budget.only(lambda c: c.rate.period) if REQUESTS in meters else budget.costs
    return await store().refund(aio, budget, call.subjects, call.cost, call.paid)


async def _of_slow_call(
    aio: bool, call: PaidCall, meters: Collection[str], is_on_plan: bool
) -> Refunded:
    account, done = call.caller.account if is_on_plan else None, []
    own = await io.blocking(aio, _counters_now, account.id) if account else None
    paid, owed = call.paid, is_still_owed(call.paid)
    for meter, held, units in call.by_meter():
        if meter in meters:
            today = held if own is None else with_todays_counters(held, call.caller.subject, own)
            today = [pair for pair in today if pair[0].takes(meter)]
            done.append(await give_back(aio, held, today, units, paid, call.subjects, owed))
    return parts.join_refunds(done, paid.at)


def _counters_now(account_id: int) -> list[Counted] | None:
    with contextlib.suppress(SQLUnavailable):
        return account_counters(account_id)
    return None


async def give_back(
    aio: bool,
    held: Sequence[Counted],
    today: Sequence[Counted],
    units: int,
    paid: Decision,
    asked: Subjects,
    still_owed: bool,
) -> Refunded:
    """`paid` is the decision for the counters in `held`, and for the subjects in `asked`."""
    in_force = held if today is held else _with_top_ups(limits_in_force(held, today), today)
    unpaid = {(asked[c.per], c.group, c.id) for c in paid.shadowed}
    budget, subjects = budget_of([(c, s) for c, s in in_force if (s, c.group, c.id) not in unpaid])
    paid = _for_subjects(paid, asked, subjects)
    if not paid.degraded or still_owed:
        return await store().refund(aio, budget, subjects, units, paid)
    # An outage took it, and SQL has passed it on to the quotas.
    short = {counter.id for counter, _ in held if not counter.is_quota}
    recorded = budget.only(lambda counter: is_recorded(subjects[counter.per]))
    passed_on = recorded.only(lambda counter: counter.id not in short)
    rest = budget.only(lambda counter: counter not in passed_on.counters)
    await store().refund(aio, rest, subjects, units, paid)
    if not any(counter.is_quota and is_recorded(who) for counter, who in held):  # so SQL had none
        return Refunded(paid.at)
    in_redis = Decision(True, at=paid.at)
    back = await store().refund(aio, recorded, subjects, units, in_redis, quotas_only=True)
    if back.at:
        store().fallback.free_share(passed_on, subjects, units, paid.at)
    return back


def _for_subjects(paid: Decision, were: Subjects, are: Subjects) -> Decision:
    """With its parts on Cluster in the order of other limits' subjects, which may be more."""
    if were == are:
        return paid
    whole = replace(paid, parts=None, shadowed=())  # those go by the old order
    if not paid.parts:
        return whole
    own = {were[per]: replace(part, shadowed=()) for per, part in paid.parts.items()}
    return replace(whole, parts={per: own.get(who, whole) for per, who in enumerate(are)})
