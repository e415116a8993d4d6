"""A request's way in: identify, screen, price, decide. `settle.finish` is its way out."""

import logging
import math
from decimal import Decimal, InvalidOperation
from time import perf_counter
from typing import Any

from django.http import HttpRequest

from ratelimits.conf import conf
from ratelimits.engine.budget import Subjects
from ratelimits.engine.counters import safe
from ratelimits.engine.leases import leases
from ratelimits.engine.rates import MAX_AMOUNT
from ratelimits.engine.slots import Held, new_token
from ratelimits.engine.store import store
from ratelimits.gate import access, names, refusals, waiting
from ratelimits.gate.identity import call_site, identify
from ratelimits.gate.keys import check_key, sign_in
from ratelimits.gate.refusals import Refusal
from ratelimits.gate.routes import Mark, Route, is_preflight, route_for_mark, route_of
from ratelimits.gate.shedding import shed
from ratelimits.gate.visit import Charge, Visit, visit_of
from ratelimits.policy import live
from ratelimits.policy.callers import Caller
from ratelimits.policy.terms import Terms, plan_of, subject_of
from ratelimits.reporting.notices import notices


async def admit(
    aio: bool,
    request: HttpRequest,
    visit: Visit,
    seen: Any,
    view: Any = None,
    mark: Mark | None = None,
    cost: int | None = None,
) -> Refusal | None:
    """Charge the request to every limit that applies, or to none and say why.

    `seen` is the request as the view sees it, and `view` the DRF view if its throttle is asking.
    With a `mark`, only that decorator's limits apply.
    """
    began = perf_counter()
    policy, snapshot = await live.current(aio)
    if mark is None:
        visit.planned = True
        route = visit.route = route_of(snapshot, request, visit.pending, view)
    else:
        route = route_for_mark(snapshot, request, mark)
        visit.route = visit.route or route
    visit.applied += route.marks
    if route.free or (request.method == "OPTIONS" and is_preflight(request)):
        return None

    # Identify.
    if not visit.key_checked:
        await check_key(aio, request, visit, policy)
        if visit.keyed and route.planned and seen is request and not _is_drf(request):
            sign_in(request, visit.keyed)
    if visit.key_refusal and (route.planned or route.scopes):
        return await _refuse_key(aio, request, visit)
    caller = visit.caller = await identify(aio, request, seen, visit, policy)
    account, plan = caller.account, plan_of(snapshot, caller)
    terms = visit.terms = route.terms(plan, caller.variant())

    # Screen.
    verdict: Refusal | bool | None = None
    if account and account.suspended:
        verdict = refusals.suspended()
    elif route.scopes:
        verdict = access.check_scopes(route, caller)
    if not verdict and snapshot.has_rules and (route.planned or terms.limits):
        verdict = access.check_rules(snapshot, request, visit, caller)
    if snapshot.sheds and route.planned and not isinstance(verdict, Refusal):
        verdict = shed(snapshot, request, visit, route, plan) or verdict

    # Price and decide.
    if not verdict and terms.limits:
        if cost is None:
            cost = await _price(aio, route, seen) if route.compute else route.cost
        subjects: Subjects = (caller.subject,)
        if not terms.by_account:
            subjects = await subjects_of(aio, request, seen, visit, terms, caller)
        verdict = await _decide(aio, visit, route, terms, subjects, cost)
    visit.deciding += perf_counter() - began
    if verdict and verdict is not True:
        visit.refusal = verdict
        return verdict
    return None


async def _decide(
    aio: bool, visit: Visit, route: Route, terms: Terms, subjects: Subjects, cost: int
) -> Refusal | None:
    budget = terms.budget
    token = new_token() if budget.has_slots else 0
    if terms.delays:
        waiting.note_worker()
    if terms.leased and route.charge == "always":
        decision = await leases().hit(aio, budget, subjects, cost, route.on_outage)
    else:
        decision = await store().hit(aio, budget, subjects, cost, token, route.on_outage)
    if decision.patience:
        decision = await waiting.hold(aio, visit, route, budget, subjects, cost, token, decision)
    if decision.allowed:
        held = Held(budget, subjects, token, decision, visit) if token else None
        visit.charges = (*visit.charges, Charge(terms, subjects, cost, decision, held))
        return None
    account = visit.caller and visit.caller.account
    if account and account.variant and account.variant.overrides and decision.retry_after:
        decision = await waiting.across_overrides(
            aio, route, terms, account, subjects, cost, decision
        )
    return refusals.of_decision(decision, cost, terms)


async def authenticate(request: HttpRequest, visit: Visit, view: Any) -> Refusal | None:
    """Check the request's key. With a `view` that nothing else guards, check its scopes too."""
    policy, snapshot = await live.current(False)
    if not visit.key_checked:
        await check_key(False, request, visit, policy)
    if visit.key_refusal:
        return await _refuse_key(False, request, visit)
    if visit.keyed and (view is not None or not conf().ENABLED):
        visit.refusal = access.check_scopes(route_of(snapshot, request, (), view), visit.keyed)
    return visit.refusal


async def terms_for(aio: bool, request: HttpRequest, seen: Any) -> list[tuple[Terms, Subjects]]:
    """What the request was charged to or, if nothing has applied its plan, what it would be."""
    visit = visit_of(request)
    if visit.planned:
        return [(charge.terms, charge.subjects) for charge in visit.charges]
    policy, snapshot = await live.current(aio)
    if not visit.key_checked:
        await check_key(aio, request, visit, policy)
    caller = await identify(aio, request, seen, visit, policy)
    terms = route_of(snapshot, request).terms(plan_of(snapshot, caller), caller.variant())
    return [(terms, await subjects_of(aio, request, seen, visit, terms, caller))]


async def _refuse_key(aio: bool, request: HttpRequest, visit: Visit) -> Refusal:
    """Say what is wrong with the key or, once its address has failed too often, to slow down."""
    refusal = visit.refusal or visit.key_refusal
    assert refusal
    if refusal.status == 401:
        _, snapshot = await live.current(aio)
        refusal = await access.count_failure(aio, snapshot, request, visit) or refusal
    visit.refusal = refusal
    return refusal


async def _price(aio: bool, route: Route, seen: Any) -> int:
    """A computed cost, rounded up. One that is negative or no number gives the usual cost."""
    assert route.compute
    value = await call_site(aio, route.compute, seen)
    try:
        if (number := Decimal(str(value))) >= 0:
            return math.ceil(min(number, Decimal(MAX_AMOUNT + 1)))
    except (InvalidOperation, ValueError):
        pass
    message = "The cost computed for %s is not a number from 0 up, so it costs %d."
    notices().log(logging.WARNING, message, route.label or "a view", max(route.cost, 1))
    return max(route.cost, 1)


async def subjects_of(
    aio: bool, request: HttpRequest, seen: Any, visit: Visit, terms: Terms, caller: Caller
) -> Subjects:
    subjects = []
    for per in terms.pers:
        if callable(per):
            value = await call_site(aio, per, seen)
            subjects.append(caller.subject if value is None else f"x{safe(value)}")
        elif per == "name":
            endpoint = visit.route and visit.route.endpoint
            subjects.append(names.named_in(request, endpoint.name_field if endpoint else ""))
        else:
            subjects.append(subject_of(per, caller, visit.address(request).subject))
    return tuple(subjects)


def _is_drf(request: HttpRequest) -> bool:
    """A DRF view's own authenticators decide whether it takes keys."""
    match = request.resolver_match
    return match is not None and hasattr(getattr(match.func, "cls", None), "authentication_classes")
