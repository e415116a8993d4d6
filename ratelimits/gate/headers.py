"""The headers that tell a client its budget, and tell caches whose response it is."""

import functools
from math import ceil

from django.http import HttpRequest
from django.http.response import HttpResponseBase

from ratelimits.conf import conf
from ratelimits.engine.decision import Decision
from ratelimits.gate.visit import Visit
from ratelimits.policy.terms import Terms

BUDGET_HEADERS = (
    "RateLimit-Limit",
    "RateLimit-Remaining",
    "RateLimit-Reset",
    "X-RateLimit-Limit",
    "X-RateLimit-Remaining",
    "X-RateLimit-Reset",
    "RateLimit-Policy",
    "RateLimit",
)
KEY_HEADERS = ("Authorization", "X-API-Key")
_NONE = ("", "")


def _store(response: HttpResponseBase) -> dict[str, tuple[str, str]]:
    """Django's own table of headers. Ours are made of numbers and checked names, and setting
    them here takes a tenth of the time."""
    store: dict[str, tuple[str, str]] = response.headers._store
    return store


def add_budget(response: HttpResponseBase, decision: Decision, terms: Terms | None) -> None:
    counter = decision.counter
    if counter is None:
        return
    store, families = _store(response), conf().HEADERS
    wait = decision.retry_after or decision.reset_after
    limit, remaining, reset = str(counter.rate.capacity), str(decision.remaining), str(ceil(wait))
    if "ratelimit" in families:
        store["ratelimit-limit"] = ("RateLimit-Limit", limit)
        store["ratelimit-remaining"] = ("RateLimit-Remaining", remaining)
        store["ratelimit-reset"] = ("RateLimit-Reset", reset)
    if "x-ratelimit" in families:
        store["x-ratelimit-limit"] = ("X-RateLimit-Limit", limit)
        store["x-ratelimit-remaining"] = ("X-RateLimit-Remaining", remaining)
        store["x-ratelimit-reset"] = ("X-RateLimit-Reset", str(ceil(decision.at / 1000 + wait)))
    if terms:
        if "policy" in families:
            store["ratelimit-policy"] = ("RateLimit-Policy", terms.policy_header)
        if "ietf" in families and counter in terms.budget.counters:
            store["ratelimit"] = ("RateLimit", f'"{terms.name(counter)}";r={remaining};t={reset}')


def dress(request: HttpRequest, visit: Visit, response: HttpResponseBase) -> None:
    store, refusal = _store(response), visit.refusal
    if refusal:
        store["cache-control"] = ("Cache-Control", "no-store")
        if refusal.retry_after:
            store["retry-after"] = ("Retry-After", str(refusal.retry_after))
        if refusal.status == 401:
            store["www-authenticate"] = ("WWW-Authenticate", "Api-Key")
        if refusal.decision is not None:
            add_budget(response, refusal.decision, refusal.terms)
    elif visit.key_checked:
        if charges := visit.charges:
            charge = charges[0]
            if len(charges) > 1:
                charge = min(charges, key=lambda c: c.decision.calls_left(c.cost))
            add_budget(response, charge.decision, charge.terms)
        vary_on_key(response)
        if visit.keyed:
            visit.cache_control = own = store.get("cache-control", _NONE)[1]
            store["cache-control"] = _private(own)
    if "HTTP_ORIGIN" in request.META and (refusal or visit.charges):
        expose(response)


def undress(visit: Visit, response: HttpResponseBase) -> None:
    """For Django's cache, which keeps a copy for each key but must not keep a budget."""
    for name in BUDGET_HEADERS if visit.charges else ():
        del response.headers[name]
    if visit.cache_control:
        response.headers["Cache-Control"] = visit.cache_control
    elif visit.cache_control is not None:
        del response.headers["Cache-Control"]


def vary_on_key(response: HttpResponseBase) -> None:
    store = _store(response)
    store["vary"] = _merged("Vary", store.get("vary", _NONE)[1], KEY_HEADERS)


def expose(response: HttpResponseBase) -> None:
    _extend(response, "Access-Control-Expose-Headers", "Retry-After", *BUDGET_HEADERS)


def allow_key_header(response: HttpResponseBase) -> None:
    _extend(response, "Access-Control-Allow-Headers", "x-api-key")


def _extend(response: HttpResponseBase, name: str, *more: str) -> None:
    _store(response)[name.lower()] = _merged(name, response.headers.get(name, ""), more)


@functools.lru_cache(maxsize=256)
def _merged(name: str, listed: str, more: tuple[str, ...]) -> tuple[str, str]:
    names = {item.strip().lower(): item.strip() for item in (*listed.split(","), *more)}
    return name, "*" if "*" in names and name == "Vary" else ", ".join(filter(None, names.values()))


@functools.lru_cache(maxsize=256)
def _private(cache_control: str) -> tuple[str, str]:
    """Not every shared cache honours Vary."""
    kept = [
        d for d in cache_control.split(",") if not d.strip().lower().startswith(("public", "s-max"))
    ]
    return _merged("Cache-Control", ",".join(kept), ("private",))
