"""`usage/`: the caller's plan, and what is left of each of its limits."""

import math
from datetime import UTC, datetime
from typing import Any

from rest_framework.permissions import AllowAny
from rest_framework.request import Request
from rest_framework.response import Response

from ratelimits.conf import conf
from ratelimits.core.access import Ruling, check_rules
from ratelimits.core.decide import subjects_of
from ratelimits.decorators import cost, exempt, rate_limit
from ratelimits.drf.base import CallerView
from ratelimits.engine import io
from ratelimits.engine.counters import Counter
from ratelimits.engine.decision import Decision, Reading
from ratelimits.engine.store import store
from ratelimits.http.admissions import admissions_of, django_request
from ratelimits.http.callers.origins import origin_of
from ratelimits.policy import live
from ratelimits.policy.accounts import all_limits
from ratelimits.policy.callers import Caller
from ratelimits.policy.limits import EffectiveLimits, overridden, plan_of
from ratelimits.policy.snapshot import Snapshot
from ratelimits.reporting.billing.overage import overage_without_waiting
from ratelimits.subjects import Kind
from ratelimits.views.contract import Json, contract

_COUNTED_AS = {
    Kind.ACCOUNT: "account",
    Kind.TENANT: "tenant",
    Kind.USER: "user",
    Kind.ADDRESS: "address",
}


@exempt
@cost(0)
@rate_limit("60/minute", group="ratelimits.usage")
class UsageView(CallerView):
    """Your plan, and what is left of each limit. Asking uses none of it."""

    permission_classes = (AllowAny,)

    def get(self, request: Request, *args: Any, **kwargs: Any) -> Response:
        data: Json = {
            "counted_as": None,
            "plan": None,
            "limits": [],
            "credits": {},
            "degraded": False,
        }
        admissions = admissions_of(django_request(request))
        caller = admissions and admissions.caller()  # None while the limiter is off
        if not (caller and conf().ENABLED):
            return Response(data)
        snapshot = live.policy().current()
        data["counted_as"] = _COUNTED_AS[caller.subject.kind]
        if plan := plan_of(snapshot, caller):
            data["plan"] = {"slug": plan.slug, "name": plan.name}
        return Response(data | _read(request, snapshot, caller))


def _read(request: Request, snapshot: Snapshot, caller: Caller) -> Json:
    origin, effective = origin_of(django_request(request)), all_limits(snapshot, caller)
    enforced = effective.budget.only(lambda counter: not counter.shadow)
    if not enforced.counters or check_rules(snapshot, origin, caller) is Ruling.UNLIMITED:
        return {}
    subjects = subjects_of(caller, effective, origin)
    decision = io.run(store().peek(False, enforced, subjects))
    readings = {_name(each.counter): _of_all(each, decision) for each in decision.readings}
    usual = EffectiveLimits(snapshot, effective.plan, effective.limits).budget.counters
    amounts = {counter.limit_id: counter.rate.amount for counter in usual}
    limits = [
        contract(snapshot).limit(effective, counter)
        | _state(readings[_name(counter)], subjects[counter.per], decision.at / 1000)
        | {"override": _override(snapshot, caller, counter.limit_id, counter.rate.amount, amounts)}
        for counter in enforced.counters
    ]
    credits = {} if decision.degraded else decision.credits_by_meter()
    return {"limits": limits, "credits": credits, "degraded": decision.degraded}


def _of_all(reading: Reading, decision: Decision) -> Reading:
    """In an outage it is of this process's share, and the others are taken to be as full."""
    if not (decision.parts or {}).get(reading.counter.per, decision).degraded:
        return reading
    processes, capacity = store().fallback.processes, reading.counter.rate.capacity
    used = reading.used * processes  # each share is rounded up
    return reading._replace(used=capacity if capacity < used < capacity + processes else used)


def _name(counter: Counter) -> tuple[int, str, int]:
    """A reading's counter has a smaller amount in a short window."""
    return counter.per, counter.group, counter.id


def _state(reading: Reading, subject: str, now: float) -> Json:
    rate, overage = reading.counter.rate, overage_without_waiting(subject, reading)
    reset = reading.reset_after if rate.period else None  # nobody knows when a slot is freed
    return {
        "amount": rate.amount,
        "used": reading.used,
        "remaining": reading.remaining,
        "debt": max(reading.used - rate.capacity - overage, 0),
        "overage": overage,
        "reset": None if reset is None else math.ceil(reset),
        "reset_at": None if reset is None else _moment(now + reset),
    }


def _override(
    snapshot: Snapshot,
    caller: Caller,
    limit_id: int | None,
    amount: int,
    usual: dict[int | None, int],
) -> Json | None:
    variant = caller.variant()
    if not variant or usual.get(limit_id, amount) == amount:
        return None
    winner = overridden(snapshot, snapshot.limit_by_id[limit_id], variant)[1]
    ends_at = _moment(winner.ends) if winner and winner.ends < math.inf else None
    return winner and {"plan_amount": usual[limit_id], "ends_at": ends_at}


def _moment(seconds: float) -> str:
    return datetime.fromtimestamp(math.ceil(round(seconds, 3)), UTC).strftime("%Y-%m-%dT%H:%M:%SZ")
