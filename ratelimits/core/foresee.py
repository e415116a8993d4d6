"""What `decide` would answer, for telling staff why. Nothing is charged, held or tallied."""

from ratelimits.core import refusals, waiting
from ratelimits.core.access import Ruling, screen
from ratelimits.core.addresses import UNKNOWN
from ratelimits.core.admission import Admission, Origin
from ratelimits.core.decide import subjects_of
from ratelimits.core.mirrors import mirror_limits
from ratelimits.core.refusals import Refusal
from ratelimits.core.routes import Route
from ratelimits.engine import io
from ratelimits.engine.store import store
from ratelimits.policy.callers import Caller


def foresee(caller: Caller, route: Route, cost: int, origin: Origin) -> Admission:
    """The steps of `decide`, less shedding, which goes by the load on one worker at one instant.

    A limit that `origin` says too little for is not asked. Never give the result to `settle`.
    """
    limits = route.limits_for(caller)
    ruling = screen(caller, route, limits, origin)
    if isinstance(ruling, Refusal):
        return Admission(route, caller, limits, cost, ruling)
    if ruling is Ruling.UNLIMITED:
        return Admission(route, caller, limits, cost)

    limits, subjects = mirror_limits(limits, subjects_of(caller, limits, origin), origin.mirrors)
    budget = limits.budget.only(lambda counter: can_tell(limits.pers[counter.per], origin))
    if not budget.counters:
        return Admission(route, caller, limits, cost)
    decision, refusal = io.run(store().peek(False, budget, subjects, cost)), None
    if not decision.allowed and not decision.max_wait:  # with that, the call would be held
        decision = io.run(waiting.across_overrides(False, caller, route, subjects, cost, decision))
        refusal = refusals.of_decision(decision, cost, limits)
    return Admission(route, caller, limits, cost, refusal, decision, subjects)


def can_tell(per: object, origin: Origin) -> bool:
    """Whether it is known whom a limit of this kind would count."""
    if per == "name" or callable(per):
        return per in origin.named
    return per != "ip" or origin.address is not UNKNOWN
