"""Every way of saying no, in the words that the client gets."""

import functools
import math
from dataclasses import dataclass
from typing import NamedTuple

from django.utils.translation import get_language
from django.utils.translation import gettext as _

from ratelimits.engine.counters import COST, REQUESTS
from ratelimits.engine.decision import Decision
from ratelimits.engine.rates import Algorithm, Rate
from ratelimits.policy.limits import EffectiveLimits


class Exceeded(NamedTuple):
    """The limit that refused."""

    limit: str  # its rate, such as "1000/month"
    meter: str
    quota: bool  # it lasts a day or longer, so slowing down does not help


@dataclass(slots=True)
class Refusal:
    status: int
    code: str
    message: str
    retry_after: int | None = None  # whole seconds, rounded up
    decision: Decision | None = None
    limits: EffectiveLimits | None = None
    for_failures: bool = False  # of logins, keys or tokens
    captcha: bool = False  # solving one is a way through
    raised: bool = False  # as an exception, which the site's own handler may have answered
    exceeded: Exceeded | None = None


def whole(seconds: float) -> int:
    return max(math.ceil(seconds), 1)


def of_decision(
    decision: Decision, cost: int, limits: EffectiveLimits | None = None, charged_to: str = COST
) -> Refusal:
    """`charged_to` is the meter that the cost is in."""
    counter = decision.counter
    if counter is None:
        return unavailable()
    weighted = cost != 1 or bool(limits and limits.weighted)
    rate, meter = counter.rate, charged_to if counter.meter == COST else counter.meter
    noun = REQUESTS if meter == COST and not weighted else meter
    amount = rate.amount - decision.withheld
    limit, message = _words(amount, rate.period, rate.months, noun, get_language())
    exceeded = Exceeded(str(rate), meter if rate.period else REQUESTS, counter.is_quota)
    if decision.retry_after is not None or counter.credits:  # more credits would make it fit
        wait = whole(decision.reset_after if decision.retry_after is None else decision.retry_after)
        return Refusal(
            429, "rate_limit_exceeded", message, wait, decision, limits, exceeded=exceeded
        )
    message = _("This request costs %(cost)d, more than the limit of %(limit)s allows at once.") % {
        "cost": cost if counter.meter == COST and rate.period else 1,
        "limit": limit,
    }
    return Refusal(403, "cost_exceeds_plan", message, None, decision, limits, exceeded=exceeded)


@functools.lru_cache(maxsize=1024)
def _words(amount: int, period: int, months: int, meter: str, _language: str) -> tuple[str, str]:
    window = Rate(amount, period, Algorithm.FIXED_WINDOW, None, months).window_in_words
    if not period:
        limit = _("%(amount)d concurrent requests")
    elif meter == REQUESTS:
        limit = _("%(amount)d requests/%(window)s")
    elif meter == COST:
        limit = _("%(amount)d units/%(window)s")
    else:
        limit = _("%(amount)d %(meter)s/%(window)s")
    limit %= {"amount": amount, "meter": meter, "window": window}
    return limit, _("Limit of %(limit)s exceeded.") % {"limit": limit}


def unavailable() -> Refusal:
    return Refusal(503, "unavailable", _("The service is unavailable for a moment."), 1)


def overloaded(retry_after: int) -> Refusal:
    return Refusal(503, "overloaded", _("The service is overloaded."), retry_after)


def blocked(retry_after: float | None = None) -> Refusal:
    wait = None if retry_after is None else whole(retry_after)
    return Refusal(403, "blocked", _("This client is blocked."), wait)


def suspended() -> Refusal:
    return Refusal(403, "blocked", _("This account is suspended."))


def wrong_network() -> Refusal:
    return Refusal(403, "blocked", _("This API key cannot be used from this address."))


def bad_key(expired: bool = False) -> Refusal:
    message = _("This API key has expired.") if expired else _("This API key is not valid.")
    return Refusal(401, "invalid_key", message)


def missing_scopes(scopes: frozenset[str], keyed: bool) -> Refusal:
    message = _("This needs an API key with the scopes: %(scopes)s.")
    message = (
        message % {"scopes": ", ".join(sorted(scopes))} if scopes else _("This needs an API key.")
    )
    return (
        Refusal(403, "missing_scope", message) if keyed else Refusal(401, "key_required", message)
    )


def too_many_failures(decision: Decision, captcha: bool = False) -> Refusal:
    message, wait = _("Too many failed attempts."), whole(decision.retry_after or 1)
    return Refusal(
        429, "rate_limit_exceeded", message, wait, decision, for_failures=True, captcha=captcha
    )
