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
from ratelimits.engine.budget import Subjects
from ratelimits.engine.counters import COST, REQUESTS, Counter
from ratelimits.engine.decision import Refunded
from ratelimits.policy.limits import EffectiveLimits
from ratelimits.policy.snapshot import Limit, Plan, Snapshot
from ratelimits.reporting.notices import notices
from ratelimits.reporting.usage.batches import ALLOWED, HUNG_UP, SHADOW, Event
from ratelimits.reporting.usage.slow_calls import PaidCall
from ratelimits.reporting.usage.tallies import tallies

logger = logging.getLogger("ratelimits.refusals")
_MISSED = Refunded()


async def settle(
    admission: Admission, outcome: Outcome, aio: bool = False, part_of_another: bool = False
) -> Admission:
    """Return the admission as it was charged in the end.

    One that is `part_of_another`, as a decorator's is beside a plan's, is no call of its own in
    history.
    """
    route, decision = admission.route, admission.decision
    if route.snapshot.sheds and admission.lifeline:
        in_flight().discard(admission.lifeline)
    waived = _waived(route, outcome) if admission.limits and not admission.refusal else ()
    back = _MISSED
    try:
        if admission.slot:
            await admission.slot.release(aio)
        if waived and decision is not None:
            call, owner = _paid_call(admission), admission.lifeline
            back = await refunds.of_call(aio, call, owner, waived, route.planned)
    finally:  # a client that hangs up meanwhile has still been served
        if admission.refusal:
            _report_refusal(admission, admission.refusal)
        elif admission.limits:
            payers = _tally_limits(admission, waived, back, part_of_another)
            if waived:
                decision = None if decision is None else decision.refunded(admission.cost)
                admission = admission._replace(cost=0, decision=decision)
            if outcome is not Outcome.REFUSED_LATER:  # whatever refused it reports that
                _tally(admission, outcome, part_of_another, payers)
    return admission


def _waived(route: Route, outcome: Outcome) -> tuple[str, ...]:
    """The meters whose units come back."""
    if outcome is Outcome.REFUSED_LATER:
        return COST, REQUESTS
    is_free = outcome is not Outcome.HUNG_UP and route.waives(outcome is not Outcome.SUCCEEDED)
    return (COST,) if is_free else ()


def _paid_call(admission: Admission) -> PaidCall:
    caller, limits, decision = admission.caller, admission.limits, admission.decision
    assert caller and limits and decision is not None
    return PaidCall(caller, limits, admission.subjects, admission.cost, decision)


def _tally_limits(
    admission: Admission, waived: tuple[str, ...], back: Refunded, part_of_another: bool
) -> Subjects:
    """End any hold, and note what the limits were paid if the call's Event cannot.

    Returns the subjects that the Event is to charge.
    """
    limits, decision = admission.limits, admission.decision
    assert limits
    if decision is None or not (limits.budget.quotas.counters or decision.degraded):
        return admission.subjects
    was_held = tallies().slow_calls.end(admission.lifeline)
    is_unusual = (part_of_another or decision.degraded) and REQUESTS not in waived
    if not (was_held or is_unusual or (waived and decision.credits)):
        return admission.subjects
    tallies().charges.extend(_paid_call(admission).final_charges(was_held, waived, back))
    return ()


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
