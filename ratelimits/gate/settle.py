"""A request's way out: refunds, slots, headers and tallies."""

import logging
from time import perf_counter
from typing import Any

from django.http import HttpRequest
from django.http.response import HttpResponseBase

from ratelimits import signals
from ratelimits.conf import conf
from ratelimits.engine import clock, io
from ratelimits.engine.counters import COST
from ratelimits.engine.store import store
from ratelimits.gate import names, streams
from ratelimits.gate.bans import bans
from ratelimits.gate.headers import dress
from ratelimits.gate.refusals import Refusal
from ratelimits.gate.shedding import in_flight
from ratelimits.gate.visit import Charge, Visit
from ratelimits.policy import live
from ratelimits.policy.callers import Caller
from ratelimits.reporting.notices import notices
from ratelimits.reporting.tallies import ALLOWED, SHADOW, tallies

logger = logging.getLogger("ratelimits.refusals")


async def finish(
    aio: bool, request: HttpRequest, visit: Visit, response: HttpResponseBase | None
) -> None:
    """Called once, by the outermost entry point. There is no response if the view raised."""
    visit.finished = True
    status = 500 if response is None else response.status_code
    if visit.in_flight:
        in_flight().discard(visit)
    route, refusal, units = visit.route, visit.refusal, 0
    for charge in visit.charges:
        if refusal or (route and route.charge != "always"):
            charge = await _refund(aio, visit, charge, status)
        units = max(units, charge.cost)
        if charge.held:
            await streams.release_after(aio, charge.held, response)
    if response is not None:
        if visit.signed_in_as:
            names.remember_browser(request, response, visit.signed_in_as)
        dress(request, visit, response)
    if refusal and conf().ENABLED:
        await _report(aio, request, visit, refusal, response)
    elif visit.caller and route:
        _tally(visit, visit.caller, route.label, units, status)


async def _refund(aio: bool, visit: Visit, charge: Charge, status: int) -> Charge:
    """A limit's refusal gives back everything; an outcome that is not charged for, the cost."""
    assert visit.route
    budget, refusal = charge.terms.budget, visit.refusal
    if refusal and (refusal.terms or refusal.raised):
        budget = budget.only(lambda counter: counter.rate.period)
    elif visit.route.charge == ("successes" if status >= 400 else "failures"):
        budget = budget.costs
    else:
        return charge
    await store().refund(aio, budget, charge.subjects, charge.cost, charge.decision)
    shown = charge.decision.counter
    if shown and shown.meter == COST and shown.rate.period:
        charge.decision.remaining = min(
            charge.decision.remaining + charge.cost, shown.rate.capacity
        )
    return charge._replace(cost=0)


def _tally(visit: Visit, caller: Caller, label: str, units: int, status: int) -> None:
    add, seconds = tallies().events.append, perf_counter() - visit.started
    if visit.charges:
        terms, subjects, _, decision, _ = visit.charges[0]
        at = decision.at
    else:
        assert visit.terms
        terms, subjects, at = visit.terms, (), clock.now() * 1000
        units = visit.route.cost if visit.route else 0
    add(
        (
            at,
            caller,
            label,
            terms,
            subjects,
            ALLOWED,
            None,
            units,
            status >= 500,
            seconds,
            visit.deciding,
        )
    )
    for charge in visit.charges:
        for counter in charge.decision.shadowed:
            add((at, caller, label, charge.terms, (), SHADOW, counter, 0, False, 0.0, 0.0))


async def _report(
    aio: bool, request: HttpRequest, visit: Visit, refusal: Refusal, response: Any
) -> None:
    if response is not None:
        response._has_been_logged = True  # or Django would write a line for each one of a flood
    caller = visit.caller or Caller(visit.address(request).subject)
    label, terms = visit.route.label if visit.route else "", refusal.terms or visit.terms
    counter = refusal.decision.counter if refusal.decision is not None and refusal.terms else None
    code = (
        refusal.code
        if counter or refusal.status != 429 or refusal.decision is None
        else "failed_attempts"
    )
    tallies().events.append(
        (clock.now() * 1000, caller, label, terms, (), code, counter, 0, False, 0.0, visit.deciding)
    )
    if refusal.status == 429 and caller.subject[0] == "i":
        address = visit.address(request)
        if live.listener().policy.snapshot.controls.ban_after and address.number is not None:
            bans().refused(address.subject)

    plan = terms.plan.slug if terms and terms.plan else None
    facts = {"subject": caller.subject, "plan": plan, "endpoint": label}
    if notices().first((caller.subject, code)):
        limit = terms.label(counter) if terms and counter else None
        line = facts | {"code": code, "limit": limit, "retry_after": refusal.retry_after}
        text = " ".join(f"{name}={value!r}" for name, value in line.items())
        logger.warning("refused %s", text, extra={"ratelimits": line})
    if signals.refused.receivers:
        send = signals.refused.send_robust
        await io.blocking(aio, lambda: send(Refusal, request=request, refusal=refusal, **facts))
