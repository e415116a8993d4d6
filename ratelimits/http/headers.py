"""The headers that tell a client its budget, and tell caches whose response it is."""

import functools
from math import ceil
from typing import Any

from django.http import HttpRequest
from django.http.response import HttpResponseBase

from ratelimits.conf import conf
from ratelimits.core.admission import Admission
from ratelimits.core.refusals import Refusal
from ratelimits.engine.decision import Decision
from ratelimits.http.admissions import Admissions
from ratelimits.http.callers import keys
from ratelimits.policy.callers import Caller
from ratelimits.policy.limits import EffectiveLimits

BUDGET_HEADERS = (
    "RateLimit-Limit",
    "RateLimit-Remaining",
    "RateLimit-Reset",
    "X-RateLimit-Limit",
    "X-RateLimit-Remaining",
    "X-RateLimit-Reset",
    "RateLimit-Policy",
    "RateLimit",
    "RateLimit-Overage",
    "RateLimit-Credits",
)
OWN_CACHE_CONTROL = "own_cache_control"  # on a response: the view's, before "private" was added


def add_headers(
    request: HttpRequest,
    admissions: Admissions,
    response: HttpResponseBase,
    refusal: Refusal | None,
) -> None:
    if refusal:
        headers = refusal_headers(refusal)
    else:
        caller, headers = _admitted(admissions.settled)
        keyed = (caller and caller.key) or keys.verified(request)
        if caller or keyed:
            vary_on_key(response)
        if keyed:
            make_private(response)
    sent = response.headers
    for name, value in headers.items():
        sent[name] = value
    if headers and "HTTP_ORIGIN" in request.META:
        expose(response)


def _admitted(settled: list[Admission]) -> tuple[Caller | None, dict[str, str]]:
    """The caller and the budget of the admission that is closest to a limit, with the credits and
    overage of the latest that has any."""
    shown: Admission | None = None
    billed: Admission | None = None
    for admission in settled:
        if admission.caller and not admission.refusal:
            if shown is None or _calls_left(admission) < _calls_left(shown):
                shown = admission
            if admission.decision is not None and admission.decision.splits:
                billed = billed if billed and billed.started > admission.started else admission
    if shown is None:
        return None, {}
    headers = budget_headers(shown.decision, shown.limits)
    if billed and billed.decision is not None:
        headers |= billing_headers(billed.decision)
    return shown.caller, headers


def _calls_left(admission: Admission) -> tuple[float, bool]:
    decision = admission.decision
    if decision is None:
        return float("inf"), True
    return decision.calls_left(admission.cost), False


def refusal_headers(refusal: Refusal) -> dict[str, str]:
    headers = {"Cache-Control": "no-store", **budget_headers(refusal.decision, refusal.limits)}
    if refusal.decision is not None and refusal.decision.splits:
        headers |= billing_headers(refusal.decision)
    if refusal.retry_after:
        headers["Retry-After"] = str(refusal.retry_after)
    if refusal.status == 401:
        headers["WWW-Authenticate"] = "Api-Key"
    return headers


def budget_headers(decision: Decision | None, limits: EffectiveLimits | None) -> dict[str, str]:
    """Of the limit that is closest to running out, in the families that the site sends."""
    if decision is None or (counter := decision.counter) is None:
        return {}
    families, wait, headers = conf().HEADERS, decision.retry_after or decision.reset_after, {}
    size, remaining = f"{counter.rate.capacity - decision.withheld}", f"{decision.remaining}"
    if "ratelimit" in families:
        headers["RateLimit-Limit"] = size
        headers["RateLimit-Remaining"] = remaining
        headers["RateLimit-Reset"] = f"{ceil(wait)}"
    if "x-ratelimit" in families:
        headers["X-RateLimit-Limit"] = size
        headers["X-RateLimit-Remaining"] = remaining
        # A window ends on a whole millisecond, which a remembered decision misses by a fraction.
        headers["X-RateLimit-Reset"] = f"{ceil(round(decision.at + wait * 1000) / 1000)}"
    if limits and "policy" in families and limits.policy_header:
        headers["RateLimit-Policy"] = limits.policy_header
    if limits and "ietf" in families:
        headers["RateLimit"] = f'"{limits.name(counter)}";r={remaining};t={ceil(wait)}'
    return headers


def billing_headers(decision: Decision) -> dict[str, str]:
    """Each lists meters with their units: "cost=20, tokens=1834"."""
    if decision.degraded or not conf().HEADERS:  # in an outage, these are one process's share
        return {}
    figures = {
        "RateLimit-Overage": decision.overage_by_meter(),
        "RateLimit-Credits": decision.credits_by_meter(),
    }
    return {
        name: ", ".join(f"{meter}={units}" for meter, units in sorted(by_meter.items()))
        for name, by_meter in figures.items()
        if by_meter
    }


def key_headers() -> tuple[str, str]:
    return "Authorization", conf().API_KEY_HEADER


def vary_on_key(response: HttpResponseBase) -> None:
    extend(response, "Vary", *key_headers())


def expose(response: HttpResponseBase) -> None:
    extend(response, "Access-Control-Expose-Headers", "Retry-After", *BUDGET_HEADERS)


def make_private(response: Any) -> None:
    """Not every shared cache honours Vary."""
    current = response.headers.get("Cache-Control", "")
    if not hasattr(response, OWN_CACHE_CONTROL):
        setattr(response, OWN_CACHE_CONTROL, current)
    response.headers["Cache-Control"] = _private(current)


def extend(response: HttpResponseBase, name: str, *more: str) -> None:
    """Add to a header that is a list."""
    listed = response.headers.get(name, "")
    if not (name == "Vary" and listed == "*"):
        response.headers[name] = _merged(listed, more)


@functools.lru_cache(maxsize=256)
def _merged(listed: str, more: tuple[str, ...]) -> str:
    names = {item.strip().lower(): item.strip() for item in (*listed.split(","), *more)}
    return ", ".join(filter(None, names.values()))


@functools.lru_cache(maxsize=256)
def _private(cache_control: str) -> str:
    directives = cache_control.split(",")
    kept = [d for d in directives if not d.strip().lower().startswith(("public", "s-max"))]
    return _merged(",".join(kept), ("private",))
