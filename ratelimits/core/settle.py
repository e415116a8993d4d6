"""Ending a call: its slot is freed, what it should not pay comes back, and it is tallied."""

import functools
import logging
from dataclasses import replace
from time import monotonic

from ratelimits.core import refunds
from ratelimits.core.admission import Admission, Outcome
from ratelimits.core.refusals import Refusal
from ratelimits.core.routes import Route
from ratelimits.core.shedding import in_flight
from ratelimits.engine import clock
from ratelimits.engine.budget import Budget, Subjects
from ratelimits.engine.counters import COST, REQUESTS, Counter
from ratelimits.engine.decision import Refunded
from ratelimits.engine.store import store
from ratelimits.policy.limits import EffectiveLimits
from ratelimits.policy.snapshot import Limit, Plan, Snapshot
from ratelimits.reporting.notices import notices
from ratelimits.reporting.usage.batches import ALLOWED, HUNG_UP, SHADOW, Event
from ratelimits.reporting.usage.tallies import tallies
from ratelimits.reporting.usage.under_way import Ending, final_charges

logger = logging.getLogger("ratelimits.refusals")
_NO_REFUND = Refunded()


async def settle(
    admission: Admission, outcome: Outcome, aio: bool = False, part_of_another: bool = False
) -> Admission:
    """Return the admission as it was charged in the end.

    One that is `part_of_another`, as a decorator's is beside a plan's, is no call of its own in
    history.
    """
    route, limits = admission.route, admission.limits
    if route.snapshot.sheds and admission.lifeline:
        in_flight().discard(admission.lifeline)
    if admission.slot:
        await admission.slot.release(aio)

    if admission.refusal:
        _report_refusal(admission, admission.refusal)
    elif limits:
        waived, back, paid = _waived(route, outcome), _NO_REFUND, admission
        if waived:
            admission, back = await _refund(aio, admission, limits.budget, waived)
        is_tallied = _tally_apart(paid, limits.budget, waived, back, part_of_another)
        if outcome is not Outcome.REFUSED_LATER:  # whatever refused it reports that
            _tally(admission, outcome, part_of_another, () if is_tallied else admission.subjects)
    return admission


def _waived(route: Route, outcome: Outcome) -> tuple[str, ...]:
    """The meters whose units come back."""
    if outcome is Outcome.REFUSED_LATER:
        return COST, REQUESTS
    is_free = outcome is not Outcome.HUNG_UP and route.waives(outcome is not Outcome.SUCCEEDED)
    return (COST,) if is_free else ()


async def _refund(
    aio: bool, admission: Admission, budget: Budget, waived: tuple[str, ...]
) -> tuple[Admission, Refunded]:
    decision, cost = admission.decision, admission.cost
    if decision is None:
        return admission._replace(cost=0), _NO_REFUND
    if tallies().under_way.is_held(admission.lifeline):
        back = await refunds.of_slow_call(aio, admission, decision, budget, waived)
    else:  # slots have no period, and are free already
        budget = budget.only(lambda c: c.rate.period) if REQUESTS in waived else budget.costs
        back = await store().refund(aio, budget, admission.subjects, cost, decision)
    return admission._replace(cost=0, decision=decision.refunded(cost)), back


def _tally_apart(
    paid: Admission, budget: Budget, waived: tuple[str, ...], back: Refunded, has_no_event: bool
) -> bool:
    """Note what the limits were paid, if the call's Event cannot. Returns whether it did."""
    decision, has_quotas = paid.decision, budget.quotas.counters
    if decision is None or not (has_quotas or decision.degraded):
        return False
    was_held = tallies().under_way.end(paid.lifeline)
    needs_charge = (has_no_event or decision.degraded) and REQUESTS not in waived
    if is_apart := bool(was_held or needs_charge or (waived and decision.credits)):
        ending = Ending(was_held, waived, back)
        tallies().charges.extend(final_charges(budget, paid.subjects, paid.cost, decision, ending))
    return is_apart


def _tally(admission: Admission, outcome: Outcome, part_of_another: bool, payers: Subjects) -> None:
    caller, limits, decision = admission.caller, admission.limits, admission.decision
    assert caller and limits
    at = clock.now() * 1000 if decision is None else decision.at
    endpoint, cost = admission.route.label, admission.cost
    if not part_of_another:
        code = HUNG_UP if outcome is Outcome.HUNG_UP else ALLOWED
        crashed, took = outcome is Outcome.CRASHED, monotonic() - admission.started
        call = (at, caller, endpoint, limits, payers)
        tallies().events.append(Event(*call, code, None, cost, crashed, took, admission.deciding))
    for counter in () if decision is None else decision.shadowed:
        tallies().events.append(Event(at, caller, endpoint, limits, (), SHADOW, counter))


def _report_refusal(admission: Admission, refusal: Refusal) -> None:
    """Tally it, and log the first of its kind in a minute."""
    caller, endpoint, limits = admission.caller, admission.route.label, admission.limits
    assert caller
    counter = admission.decision.counter if admission.decision is not None else None
    own = None if refusal.decision is None or refusal.for_failures else refusal.decision.counter
    if own and not counter:  # the view asked, through `limiter.slot` or `limiter.reserve`
        caps = caller.key.caps if caller.key else ()
        limits, counter = _as_own_limit(admission.route.snapshot, limits and limits.plan, caps, own)
    code = "failed_attempts" if refusal.for_failures else refusal.code
    at, deciding = clock.now() * 1000, admission.deciding
    tallies().events.append(
        Event(at, caller, endpoint, limits, (), code, counter, deciding=deciding)
    )
    if notices().first((caller.subject, code)):
        facts = {
            "subject": caller.subject,
            "plan": limits.plan.slug if limits and limits.plan else None,
            "endpoint": endpoint,
            "code": code,
            "limit": limits.label(counter) if limits and counter else None,
            "retry_after": refusal.retry_after,
        }
        text = " ".join(f"{name}={value!r}" for name, value in facts.items())
        logger.warning("refused %s", text, extra={"ratelimits": facts})


@functools.lru_cache(maxsize=256)  # tallies add up only what has the very same limits and counter
def _as_own_limit(
    snapshot: Snapshot, plan: Plan | None, caps: tuple[Limit, ...], counter: Counter
) -> tuple[EffectiveLimits, Counter]:
    """A counter from outside the call's own limits, in the form by which history names one."""
    rows = {cap.id: cap for cap in caps} | snapshot.limit_by_id
    limit = rows.get(counter.limit_id) or Limit(counter.rate, "account", counter.meter)
    return EffectiveLimits(snapshot, plan, [limit]), replace(counter, per=0, meter=limit.meter)
