"""The limits that one plan, endpoint and account add up to, ready to be charged."""

import copy
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import replace
from functools import cached_property
from typing import Any

from django.utils.text import slugify
from django.utils.translation import gettext as _

from ratelimits.engine import clock
from ratelimits.engine.budget import Budget
from ratelimits.engine.calendars import Calendar
from ratelimits.engine.counters import COST, REQUESTS, Counter, identify
from ratelimits.engine.leases import can_lease
from ratelimits.engine.rates import DAY, MAX_AMOUNT, Rate
from ratelimits.models import Limit as LimitRow
from ratelimits.models.customers.overrides import followed_amount
from ratelimits.models.policy.limits import what_it_counts
from ratelimits.policy.billed import with_billing
from ratelimits.policy.callers import Caller, Override, Variant
from ratelimits.policy.snapshot import Limit, Plan, Snapshot
from ratelimits.subjects import EVERYONE, Kind

_OF_STRANGERS = ("ip", "name")  # callers on other plans may be counted under the same subject
_declared: dict[str, set[int]] = defaultdict(set)  # the periods that decorators give each group


class EffectiveLimits:
    def __init__(
        self,
        snapshot: Snapshot,
        plan: Plan | None,
        limits: Iterable[Limit],
        variant: Variant | None = None,
    ) -> None:
        self.plan = plan
        self.limits = list(limits)
        self.pers: list[Any] = list(dict.fromkeys(limit.per for limit in self.limits))
        self.by_account = self.pers == ["account"]
        counters = identify(self._counter(snapshot, limit, variant) for limit in self.limits)
        counters = with_billing(counters, dict(variant.credits) if variant else {})
        if snapshot.controls.shadow_all:  # under the same ids, so that the counts carry on
            counters = [replace(counter, shadow=True) for counter in counters]
        self.budget = Budget(counters)
        self.leased = bool(plan and plan.leased and counters and can_lease(self.budget))
        self.delays = any(counter.max_delay for counter in counters)
        self.waits = self.delays or self.budget.has_slots
        self.weighted = snapshot.weighted

    def _counter(self, snapshot: Snapshot, limit: Limit, variant: Variant | None) -> Counter:
        rate, calendar = limit.rate, Calendar()
        if variant and limit.id and limit.per not in LimitRow.SHARED:
            rate = rate if limit in variant.caps else overridden(snapshot, limit, variant)[0]
            calendar = variant.calendar if rate.period >= DAY else calendar
        if 0 < rate.period < DAY and snapshot.controls.scale_percent != 100:
            rate = scaled(rate, snapshot.controls.scale_percent, 100)
        return Counter(
            rate,
            self.pers.index(limit.per),
            _group(limit),
            limit.meter,
            limit.shadow,
            limit.max_delay,
            calendar,
            limit_id=limit.id,
            label=limit.label,
            gates=limit.gates,
            overage=limit.overage,
            carries=bool(limit.id) or _has_all_declared(self.limits, limit),
            owner=str(limit.plan_id) if limit.per in _OF_STRANGERS else "",
        )

    def extended(self, pers: Iterable[Kind], counters: Iterable[Counter]) -> "EffectiveLimits":
        """With more counters, on more subjects of these kinds."""
        more = copy.copy(self)
        more.pers, more.by_account = [*self.pers, *pers], False
        more.budget = Budget([*self.budget.counters, *counters])
        more.policy_header = self.policy_header  # the caller's own limits, and no others
        return more

    @cached_property
    def policy_header(self) -> str:
        return ", ".join(
            f'"{self.name(c)}";q={c.rate.amount};'
            + (f"w={c.rate.period}" if c.rate.period else 'qu="concurrent-requests"')
            for c in self.budget.counters
            if not c.shadow
        )

    def name(self, counter: Counter) -> str:
        """A short name that no other counter here has: "hour", "day-tokens"."""
        names = [policy_name(c) for c in self.budget.counters if not c.shadow or c is counter]
        place = [c for c in self.budget.counters if not c.shadow or c is counter].index(counter)
        repeats = names[:place].count(names[place])
        return f"{names[place]}-{repeats + 1}" if repeats else names[place]

    def label(self, counter: Counter) -> str:
        """For history: the limit with the value that it has now."""
        per = self.pers[counter.per]
        notes = [str(counter.rate)]
        notes += [f"burst {counter.rate.burst}"] if counter.rate.burst else []
        notes += [counter.meter] if counter.meter not in (COST, REQUESTS) else []
        notes += [counter.label] if counter.label else []
        notes += (
            [str(LimitRow.Per(per).label)]
            if per != "account" and per in LimitRow.Per.values
            else []
        )
        notes += [_("per IPv6 /48")] if per is Kind.NETWORK else []
        notes += [_("per untrusted proxy")] if per is Kind.PROXY else []
        return ", ".join(notes if counter.limit_id else [*notes, _("set in code")])


def declare(limits: Iterable[Limit]) -> None:
    """Note a decorator's limits. Others may be counted in the same place, at other periods."""
    for limit in limits:
        _declared[_group(limit)].add(limit.rate.period)


def _has_all_declared(limits: Iterable[Limit], limit: Limit) -> bool:
    """If so, a count at any other period is from before the code was edited."""
    group = _group(limit)
    return _declared.get(group) == {x.rate.period for x in limits if _group(x) == group}


def policy_name(counter: Counter) -> str:
    name = counter.rate.window.replace(" ", "-")
    if counter.meter in (COST, REQUESTS):
        return name
    return "-".join(filter(None, (name, counter.meter, counter.label and slugify(counter.label))))


def plan_of(snapshot: Snapshot, caller: Caller, at: float | None = None) -> Plan | None:
    if caller.account:
        return snapshot.plans.get(caller.account.plan_at(at or clock.now()))
    if caller.tenant and caller.tenant.plan in snapshot.by_slug:
        return snapshot.by_slug[caller.tenant.plan or ""]
    known = caller.tenant or caller.user_id is not None
    return snapshot.defaults.get("users" if known else "anonymous")


def subject_of(per: str, caller: Caller, address: str) -> str:
    """Whom a limit counts. A caller with no key, or no user, is counted as itself."""
    if per == "key" and caller.key:
        return Kind.KEY.of(caller.key.lineage)
    if per == "user" and caller.user_id is not None:
        return Kind.USER.of(caller.user_id)
    return {"ip": address, "everyone": EVERYONE}.get(per, caller.subject)


def _group(limit: Limit) -> str:
    """Which of its subject's keys holds the count. Not the plan's, so a change of plan keeps it."""
    group = limit.group or (f":e{limit.endpoint_id}" if limit.endpoint_id else "")
    if limit.per == "everyone":
        return f"{group}:p{limit.plan_id or ''}"
    return group if limit.per == "account" or callable(limit.per) else f"{group}:{limit.per[0]}"


def overridden(snapshot: Snapshot, limit: Limit, variant: Variant) -> tuple[Rate, Override | None]:
    """A limit's rate for an account, and the override that made it so.

    Of the overrides on this limit, and of those on all limits, the latest to start counts. Where
    there are both, a cut of this limit stands, and a raise of it gives way to a higher one of all.
    """
    latest = variant.overrides[::-1]
    general = next((o for o in latest if o.limit_id is None), None)
    own = next((o for o in latest if applies_to(snapshot, o.limit_id, limit)), None)
    rate = scaled(limit.rate, general.percent or 0, 100) if general else limit.rate
    if own is None:
        return rate, general
    granted_on = snapshot.limit_by_id[own.limit_id].rate.amount
    if own.amount is None:
        is_raise, wanted = (own.percent or 0) >= 100, scaled(limit.rate, own.percent or 0, 100)
    else:
        is_raise = own.amount >= granted_on
        amount = followed_amount(own.amount, granted_on, limit.rate.amount)
        wanted = replace(
            scaled(limit.rate, amount, limit.rate.amount or amount or 1), amount=amount
        )
    return (rate, general) if is_raise and rate.amount > wanted.amount else (wanted, own)


def applies_to(snapshot: Snapshot, limit_id: int | None, limit: Limit) -> bool:
    """Whether an override of `limit_id` changes `limit`: itself, or its like on another plan."""
    named = snapshot.limit_by_id.get(limit_id)
    if named is None or named.id == limit.id:
        return named is not None
    other_plan = named.plan_id and limit.plan_id and named.plan_id != limit.plan_id
    alike = what_it_counts(named, named.rate) == what_it_counts(limit, limit.rate)
    return bool(other_plan) and alike


def scaled(rate: Rate, times: int, over: int) -> Rate:
    def scale(number: int) -> int:
        return min(-(-number * times // over), MAX_AMOUNT)

    return replace(rate, amount=scale(rate.amount), burst=rate.burst and scale(rate.burst))
