"""Whether a call may go ahead. `settle` ends it."""

from time import monotonic

from ratelimits.core import refusals, waiting
from ratelimits.core.access import Ruling, screen
from ratelimits.core.admission import NO_ORIGIN, Admission, Lifeline, Origin
from ratelimits.core.mirrors import mirror_limits
from ratelimits.core.refusals import Refusal
from ratelimits.core.routes import Route
from ratelimits.core.shedding import shed
from ratelimits.engine.budget import Subjects
from ratelimits.engine.leases import leases
from ratelimits.engine.store import store
from ratelimits.policy.callers import Caller
from ratelimits.policy.limits import EffectiveLimits, subject_of
from ratelimits.reporting.usage.tallies import tallies


async def decide(
    caller: Caller, route: Route, cost: int, origin: Origin = NO_ORIGIN, aio: bool = False
) -> Admission:
    """Charge the call to every limit that applies, or to none and say why not.

    Await it with `aio=True`. Blocking code calls `io.run(decide(...))`.
    """
    started, lifeline, limits = monotonic(), Lifeline(), route.limits_for(caller)
    subjects: Subjects = ()
    decision = slot = None

    # May they come in at all, and has the site room for them?
    ruling = screen(caller, route, limits, origin)
    refusal = ruling if isinstance(ruling, Refusal) else shed(route, limits, origin, lifeline)

    # Does the cost fit?
    if refusal is None and ruling is not Ruling.UNLIMITED and limits.limits:
        subjects = subjects_of(caller, limits, origin)
        if origin.mirrors:  # some limits count it again, such as under its IPv6 network
            limits, subjects = mirror_limits(limits, subjects, origin.mirrors)
        if limits.waits:  # it has concurrency slots, or may hold a call for its turn
            turn = waiting.Turn(caller, limits, subjects, cost, route, lifeline)
            decision, slot = await turn.take(aio)
        else:
            counting = leases() if limits.leased and route.charge == "always" else store()
            decision = await counting.hit(
                aio, limits.budget, subjects, cost, on_outage=route.on_outage
            )
        if not decision.allowed:
            decision = await waiting.across_overrides(aio, caller, route, subjects, cost, decision)
            refusal = refusals.of_decision(decision, cost, limits)
        elif limits.budget.quotas.counters and not decision.delay:  # or it began as it waited
            tallies().slow_calls.begin(lifeline, (caller, limits, subjects, cost, decision))

    took = monotonic() - started
    return Admission(
        route, caller, limits, cost, refusal, decision, subjects, slot, lifeline, started, took
    )


def subjects_of(caller: Caller, limits: EffectiveLimits, origin: Origin) -> Subjects:
    """Whom the limits count: one subject for each of `limits.pers`."""
    if limits.by_account:
        return (caller.subject,)
    return tuple(
        origin.named.get(per) or subject_of(per, caller, origin.address.subject)
        for per in limits.pers
    )
