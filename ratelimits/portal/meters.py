"""Limits with what is in use of them right now, as the pages show them."""

from typing import Any

from ratelimits.core.grants.caps import counts_alike
from ratelimits.engine import clock
from ratelimits.engine.backends.server import Unavailable
from ratelimits.models import Account, APIKey, Limit
from ratelimits.policy.cache import database
from ratelimits.policy.callers import read_keys
from ratelimits.policy.limits import EffectiveLimits, scaled, subject_of
from ratelimits.policy.live import policy
from ratelimits.reporting.billing.accounts import LimitUsage
from ratelimits.reporting.usage.reports import charts
from ratelimits.reporting.usage.reports.clients import Count, readings
from ratelimits.reporting.usage.reports.times import Times

Row = dict[str, Any]


def of_account(account: Account) -> list[Row] | None:
    """None while Redis cannot be asked. A limit that other customers share tells of their use."""
    try:
        return [_row(use) for use in account.usage() if use.limit.per not in Limit.SHARED]
    except Unavailable:
        return None


def _row(use: LimitUsage) -> Row:
    rate = use.limit.parsed
    scaled_burst = rate.burst and scaled(rate, use.amount, rate.amount or 1).capacity
    capacity = scaled_burst or use.amount
    # Overage is shown beside the gauge. After an upgrade, it may also be within the new amount.
    row = _gauge(max(use.used - use.overage, min(use.used, capacity)), capacity)
    if use.resets_at and use.used:
        row["resets"] = Times().resets(use.resets_at.timestamp() - clock.now())
    return row | {"limit": use.limit, "window": rate.period and rate.window_in_words, "use": use}


def caps_of(key: APIKey) -> list[Row]:
    """Each of its caps, with its use if that can be read."""
    caps, used = list(key.caps().filter(shadow=False)), _use_of_caps(key)
    rows = []
    for cap in caps:
        row = {"cap": cap, "words": cap.parsed.in_words(f"{cap.meter} {cap.label}".strip())}
        # Of two that count the same thing, only the stricter has a counter.
        alike = [cap, *(other for other in caps if counts_alike(cap, other))]
        counted = next((other for other in alike if other.pk in used), None)
        rows.append(row | (_gauge(used[counted.pk], cap.parsed.capacity) if counted else {}))
    return rows


def _use_of_caps(key: APIKey) -> dict[int | None, int]:
    caller = dict(read_keys(database(), [key.digest or ""])).get(key.digest or "")
    if not (caller and caller.key):  # an imported key that has not been used yet
        return {}
    limits = EffectiveLimits(policy().current(), None, caller.key.caps, caller.variant())
    live = readings([Count(c, subject_of("key", caller, "")) for c in limits.budget.counters])
    return {count.counter.limit_id: reading.used for count, reading in (live or {}).items()}


def _gauge(used: int, capacity: int) -> Row:
    return {"used": used, "capacity": capacity, "gauge": charts.gauge(used, capacity)}
