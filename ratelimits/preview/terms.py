"""How the limits of one kind of caller differ between two policies."""

import functools
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from django.utils.translation import gettext as _
from django.utils.translation import ngettext_lazy

from ratelimits import models
from ratelimits.core.routes import Route
from ratelimits.engine.calendars import Calendar
from ratelimits.engine.counters import COST, Counter, Credit
from ratelimits.engine.rates import Rate
from ratelimits.policy.callers import Variant
from ratelimits.policy.limits import EffectiveLimits
from ratelimits.policy.snapshot import Limit, Plan, Snapshot
from ratelimits.preview.affordability import Shortfall, priced_routes, shortfalls


@dataclass(frozen=True, eq=False)
class Sentence:
    """Told apart by identity, since Django's lazy plurals all compare equal."""

    text: Any


UNLIMITED = Sentence(
    ngettext_lazy("%(who)s becomes unlimited.", "%(who)s become unlimited.", "count")
)
_MOSTLY_UNLIMITED = Sentence(
    ngettext_lazy(
        "%(who)s becomes unlimited, except on endpoints with limits of their own.",
        "%(who)s become unlimited, except on endpoints with limits of their own.",
        "count",
    )
)
_MOVED = Sentence(
    ngettext_lazy("%(who)s moves from %(what)s.", "%(who)s move from %(what)s.", "count")
)
_LOWER = Sentence(
    ngettext_lazy(
        "%(who)s gets a lower limit: %(what)s.", "%(who)s get a lower limit: %(what)s.", "count"
    )
)
_HIGHER = Sentence(
    ngettext_lazy(
        "%(who)s gets a higher limit: %(what)s.", "%(who)s get a higher limit: %(what)s.", "count"
    )
)
_NEW = Sentence(
    ngettext_lazy(
        "%(who)s gets a new limit: %(what)s.", "%(who)s get a new limit: %(what)s.", "count"
    )
)
_LIFTED = Sentence(
    ngettext_lazy(
        "%(who)s is no longer held to %(what)s.", "%(who)s are no longer held to %(what)s.", "count"
    )
)
_OVERAGE = Sentence(
    ngettext_lazy(
        "%(who)s gets different overage past %(what)s.",
        "%(who)s get different overage past %(what)s.",
        "count",
    )
)
_TOO_DEAR = Sentence(
    ngettext_lazy(
        "%(who)s can never afford %(what)s. Such calls get a 403.",
        "%(who)s can never afford %(what)s. Such calls get a 403.",
        "count",
    )
)


class Difference(NamedTuple):
    sentence: Sentence
    what: str = ""
    harmful: bool = True
    tightens: str = ""  # the `per` of a limit that now refuses sooner

    def say(self, who: object, count: int) -> str:
        return str(self.sentence.text % {"who": who, "what": self.what, "count": count})


class Counted(NamedTuple):
    """What a limit counts. Limits of two policies that agree on this are one limit, edited."""

    per: str
    endpoint_id: int | None
    meter: str
    label: str
    window: str


class Terms:
    """What one policy gives to the callers on each plan. Each answer is worked out once."""

    def __init__(self, snapshot: Snapshot) -> None:
        self.snapshot = snapshot
        self._endpoints = {endpoint.id: endpoint for endpoint in snapshot.endpoints.all}
        self._limits = functools.cache(self._limits_of)
        self.spends_credits = functools.cache(self._spends_credits)
        self.too_dear = functools.cache(self._too_dear)

    def _limits_of(self, plan: Plan | None) -> list[Limit]:
        places = [None, *(e for e in self._endpoints.values() if not e.exempt)]
        return [limit for place in places for limit in self.snapshot.limits_on(plan, place)]

    def counters(self, plan: Plan | None, variant: Variant | None) -> list[tuple[Counted, Counter]]:
        """Those that refuse, the strictest last."""
        limits = {limit.id: limit for limit in self._limits(plan)}
        effective = EffectiveLimits(self.snapshot, plan, limits.values(), variant)
        found = []
        for counter in sorted(effective.budget.counters, key=lambda c: -c.rate.amount):
            limit = limits[counter.limit_id]
            if not counter.shadow:
                counted = Counted(
                    limit.per, limit.endpoint_id, limit.meter, counter.label, counter.rate.window
                )
                found.append((counted, replace(counter, per=0)))
        return found

    def _spends_credits(self, plan_id: int, meter: str) -> bool:
        holder = Variant(Calendar(), (), credits=((meter, (Credit(0, 1),)),))
        return any(c.credits for _key, c in self.counters(self.snapshot.plans.get(plan_id), holder))

    def _too_dear(self, plan: Plan | None) -> dict[str, Shortfall]:
        found = shortfalls(self.snapshot, plan, self._routes) if plan else ()
        return {shortfall.route.label: shortfall for shortfall in found}

    @functools.cached_property
    def _routes(self) -> list[Route]:
        return priced_routes(self.snapshot)

    def in_words(self, counted: Counted, rate: Rate) -> str:
        words = [rate.in_words("" if counted.meter == COST else counted.meter)]
        if counted.label:
            words.append(f"({counted.label})")
        if counted.per != models.Limit.Per.ACCOUNT:
            words.append(str(models.Limit.Per(counted.per).label))
        if counted.endpoint_id:
            words.append(_("on %s") % self._endpoints[counted.endpoint_id])
        return " ".join(words)


class Side(NamedTuple):
    """One kind of caller, under one policy."""

    terms: Terms
    plan: Plan | None
    variant: Variant | None = None

    def rates(self) -> dict[Counted, Rate]:
        return {key: counter.rate for key, counter in self.terms.counters(self.plan, self.variant)}

    def too_dear(self) -> dict[str, Shortfall]:
        return self.terms.too_dear(self.plan)


def differences(old: Side, new: Side) -> Iterator[Difference]:
    if old.plan and new.plan and old.plan.id != new.plan.id:
        plans = {"old": old.plan.name, "new": new.plan.name}
        yield Difference(_MOVED, _("“%(old)s” to “%(new)s”") % plans)
    yield from _of_rates(old, new)
    yield from _of_overage(old, new)
    known = old.too_dear()
    for label, shortfall in new.too_dear().items():
        if label not in known:
            yield Difference(_TOO_DEAR, shortfall.cause)


def _of_overage(old: Side, new: Side) -> Iterator[Difference]:
    """Less of it refuses calls, and more of it is billed, so each is shown first."""
    was = {key: c.overage for key, c in old.terms.counters(old.plan, old.variant)}
    for key, counter in new.terms.counters(new.plan, new.variant):
        if (before := was.get(key, 0)) != counter.overage:
            caps = (_cap_in_words(cap) for cap in (before, counter.overage))
            what = f"{new.terms.in_words(key, counter.rate)}: {' → '.join(caps)}"
            less = counter.overage is not None and (before is None or counter.overage < before)
            yield Difference(_OVERAGE, what, tightens=key.per if less else "")


def _cap_in_words(overage: int | None) -> str:
    return _("no cap") if overage is None else f"{overage:,}"


def _of_rates(old: Side, new: Side) -> Iterator[Difference]:
    was, now = old.rates(), new.rates()
    if was and not now:
        yield Difference(UNLIMITED)
        return
    if all(key.endpoint_id for key in now) and not all(key.endpoint_id for key in was):
        yield Difference(_MOSTLY_UNLIMITED)
    for key, rate in was.items():
        if key not in now:
            yield Difference(_LIFTED, old.terms.in_words(key, rate))
    for key, rate in now.items():
        words = new.terms.in_words(key, rate)
        if key not in was:
            yield Difference(_NEW, words, tightens=key.per)
        elif (rate.amount, rate.capacity) != (was[key].amount, was[key].capacity):
            lower = rate.amount < was[key].amount or rate.capacity < was[key].capacity
            edit = f"{old.terms.in_words(key, was[key])} → {words}"
            yield Difference(
                _LOWER if lower else _HIGHER, edit, harmful=lower, tightens=key.per if lower else ""
            )
