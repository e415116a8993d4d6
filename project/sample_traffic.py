"""A month of made-up history, so that the demo's dashboard has something to show.

Everything that it adds is named "Sample", or is an address reserved for documentation.
"""

import math
import random
from collections import Counter, defaultdict
from collections.abc import Iterator
from typing import Any, NamedTuple

from django.db import transaction
from django.utils.text import slugify

from ratelimits.engine import clock
from ratelimits.engine.budget import Budget
from ratelimits.engine.protocol import CHARGE
from ratelimits.engine.rates import DAY, HOUR, MINUTE
from ratelimits.engine.store import store
from ratelimits.models import (
    Account,
    APIKey,
    Change,
    Limit,
    MeterUsage,
    Plan,
    Refusal,
    Span,
    Traffic,
    Usage,
)
from ratelimits.models.changes import acting
from ratelimits.models.history import Slice, moment
from ratelimits.reporting.usage import quotas
from ratelimits.reporting.usage.batches import Charge
from ratelimits.reporting.usage.reports.clients import Client
from ratelimits.reporting.usage.tallies import tallies
from ratelimits.subjects import Kind, Subject

AUTHOR = "sample data"
DAYS = 30
MOVED, STORY = 41, 35  # minutes ago, the first account went to a smaller plan, and ran into it
CALM = 17  # the last minutes have no refusals, so that no alert is sent about made-up traffic
ENDPOINTS = {"GET zone-detail": (0.92, 1), "GET zone-list": (0.08, 10)}  # share, cost
TEAM = [
    {"rate": "120/minute", "meter": "requests"},
    {"rate": "60/minute", "meter": "requests", "shadow": True},
    {"rate": "900000/30d"},
]
# Plan: its limit by the minute, as history names it, and the most that it admits in one.
PLANS = {
    "enterprise": ("2000/minute, burst 500", 2000),
    "pro": ("200/minute, burst 50", 200),
    "free": ("20/minute, burst 5", 20),
    "anonymous": ("10/minute, burst 5", 10),
    "sample-team": ("120/minute", 120),
}
# An account's name or an address, its plan, requests a minute, and bursts an hour.
CLIENTS = [
    ("Sample: Harbour Maps", "pro", 26, 0.02),
    ("Sample: Night Freight", "enterprise", 210, 0.0),
    ("Sample: Kite Calendar", "sample-team", 11.5, 0.1),
    ("Sample: Tidal Travel", "sample-team", 9.5, 0.06),
    ("Sample: Orchard Payroll", "pro", 12, 0.08),
    ("Sample: Weekend Project", "free", 0.7, 0.25),
    ("203.0.113.7", "anonymous", 0.2, 0.4),
    ("198.51.100.23", "anonymous", 0.1, 0.1),
]


class Caller(NamedTuple):
    subject: str
    plan: str
    keys: list[int]
    pace: float
    bursts: float
    moved: bool = False


class History:
    """Totals for every span that still keeps the time that they are added at."""

    def __init__(self, now: int) -> None:
        self.now = now
        self.rows: dict[tuple[Any, ...], Counter[str]] = defaultdict(Counter)
        self.metered: dict[tuple[str, str, str], Counter[tuple[int, int]]] = defaultdict(Counter)

    def add(self, model: type[Slice], at: int, who: dict[str, Any], **totals: float) -> None:
        for span in Span:
            if self.now - at < model.KEPT[span].total_seconds():
                self.rows[model, span, at // span * span, *who.items()].update(totals)

    def meter(self, at: int, subject: str, plan: str, **meters: int) -> None:
        for span in MeterUsage.KEPT:
            for meter, units in meters.items():
                self.metered[subject, plan, meter][span, at // span * span] += units

    def units(self, subject: str, since: float) -> int:
        return sum(
            totals["units"]
            for (model, span, start, *who), totals in self.rows.items()
            if (model, span) == (Usage, Span.HOUR) and start >= since and who[0][1] == subject
        )

    def save(self) -> None:
        for model in (Traffic, Usage, Refusal):
            model.objects.filter(digest=None).delete()  # rows of real traffic have a digest
            model.objects.bulk_create(
                model(span=span, start=moment(start), **dict(who), **totals)
                for (kind, span, start, *who), totals in self.rows.items()
                if kind is model
            )
        MeterUsage.objects.filter(digest__range=(0, 999)).delete()  # real digests have 64 bits
        MeterUsage.objects.bulk_create(
            MeterUsage(
                span=span,
                start=moment(start),
                digest=number,
                subject=subject,
                plan=plan,
                meter=meter,
                units=units,
            )
            for number, ((subject, plan, meter), slices) in enumerate(self.metered.items())
            for (span, start), units in slices.items()
        )


def add_accounts() -> None:
    """Needs the starter plans."""
    with acting(AUTHOR):
        team = Plan.objects.create(slug="sample-team", name="Sample: Team")
        for fields in TEAM:
            Limit.objects.create(plan=team, **fields)
        for name, slug, _pace, _bursts in CLIENTS:
            if slug != "anonymous":
                plan = Plan.objects.get(slug=slug)
                account = Account.objects.create(slug=slugify(name), name=name, plan=plan)
                for key in ("sample-web", "sample-sync"):  # nobody learns their secrets
                    APIKey.objects.issue(account=account, name=key, expires_at=None)


def is_in_history() -> bool:
    return Traffic.objects.filter(digest=None).exists()


def backdate_policy() -> None:
    """Date every change so far before the history, which could not have happened without them."""
    Change.objects.update(at=moment(clock.now() - (DAYS + 1) * DAY))


@transaction.atomic
def seed() -> None:
    """Replace the sample history with one that ends now. Deleting the sample accounts ends it."""
    now, chance = int(clock.now()) // MINUTE * MINUTE, random.Random(0)
    callers, history = list(_callers()), History(now)
    Change.objects.filter(author=AUTHOR, action="changed").delete()
    for caller in callers:
        for at, wanted, burst in _demand(caller, now, chance):
            _serve(history, caller, at, wanted, burst, chance)
    history.save()
    for caller in callers:
        if caller.moved:
            _record_move(caller, now)
        if caller.keys:
            _spend(caller, history)


def _callers() -> Iterator[Caller]:
    accounts = Account.objects.in_bulk([slugify(row[0]) for row in CLIENTS], field_name="slug")
    for name, plan, pace, bursts in CLIENTS if accounts else ():
        if plan == "anonymous":
            yield Caller(Kind.ADDRESS.of(name), plan, [], pace, bursts)
        elif account := accounts.get(slugify(name)):
            keys = list(account.keys.order_by("pk").values_list("pk", flat=True))
            yield Caller(account.subject, plan, keys, pace, bursts, name == CLIENTS[0][0])


def _record_move(caller: Caller, now: int) -> None:
    Change.objects.create(
        at=moment(now - MOVED * MINUTE),
        author=AUTHOR,
        action="changed",
        kind="account",
        object_id=Subject(caller.subject).id,
        account_id=int(Subject(caller.subject).id),
        summary=f"account {CLIENTS[0][0]} (plan: Enterprise → Pro)",
    )


def _demand(caller: Caller, now: int, chance: random.Random) -> Iterator[tuple[int, int, bool]]:
    """When, how many requests, and whether as a burst. Before the last day, an hour at a time."""
    recent = (now - DAY) // HOUR * HOUR
    steps = [(at, 60) for at in range(recent - (DAYS - 1) * DAY, recent, HOUR)]
    for at, minutes in steps + [(at, 1) for at in range(recent, now + 1, MINUTE)]:
        daily = 1 + 0.55 * math.sin((at % DAY / DAY - 0.33) * math.tau)
        weekly = 0.65 if at // DAY % 7 in (2, 3) else 1.1
        usual = caller.pace * minutes * daily * weekly * chance.uniform(0.8, 1.2)
        yield at, int(usual + chance.random()), False
        ago, most = (now - at) // MINUTE, PLANS[caller.plan][1]
        if caller.moved and STORY - 7 < ago <= STORY:
            yield at, int(most * chance.uniform(1.7, 2.4)), True
        elif not caller.moved and ago > CALM and chance.random() < caller.bursts * minutes / 60:
            yield at, int(most * chance.uniform(1.5, 7)), True


def _serve(
    history: History, caller: Caller, at: int, wanted: int, burst: bool, chance: random.Random
) -> None:
    ago = history.now - at
    plan = "enterprise" if caller.moved and ago > MOVED * MINUTE else caller.plan
    limit, most = PLANS[plan]
    struggling = 9 * HOUR <= ago < 10 * HOUR
    mix = ENDPOINTS
    if burst:
        mix = {"GET zone-list": (1.0, 10)} if plan == "free" else {"GET zone-detail": (1.0, 1)}
    for endpoint, (share, cost) in mix.items():
        if not (count := int(wanted * share + chance.random())):
            continue
        key = caller.keys[-1 if burst or cost > 1 else 0] if caller.keys else 0
        who = {"subject": caller.subject, "plan": plan, "key_id": key, "endpoint": endpoint}
        shed = count // 2 if struggling and plan != "enterprise" and not burst else 0
        refused = max(count - int(most * 0.8), 0) if burst else 0
        allowed = count - shed - refused
        shadowed = allowed - 60 if burst and plan == "sample-team" else 0
        history.add(Usage, at, who, allowed=allowed, units=allowed * cost, refused=refused)
        if caller.keys:
            history.meter(at, caller.subject, plan, requests=allowed, cost=allowed * cost)
        causes = (("rate_limit_exceeded", limit), ("overloaded", ""), ("shadow", "60/minute"))
        for (code, label), total in zip(causes, (refused, shed, shadowed), strict=True):
            if total:
                history.add(Refusal, at, who | {"code": code, "limit": label}, count=total)
        errors = int(allowed * (0.021 if struggling else 0.002) + chance.random())
        seconds = allowed * (0.11 if struggling else 0.034) * chance.uniform(0.85, 1.2)
        outcomes = {"allowed": allowed, "refused": refused, "shed": shed}
        history.add(Traffic, at, {}, **outcomes, errors=min(errors, allowed), seconds=seconds)


def _spend(caller: Caller, history: History) -> None:
    """Charge the live counters of an hour and longer with what the history says was used."""
    client, now = Client.find(caller.subject), history.now
    long = [(c, subject) for c, subject in client.own_counts() if c.rate.period >= HOUR]
    quotas.reset(long)
    for counter, subject in long:
        period = counter.rate.period
        used = history.units(subject, now - period if period > DAY else now // period * period)
        used = min(used, counter.rate.amount)
        at = store().amend(Budget.alone(counter), subject, CHARGE, used).at
        tallies().charges.append(Charge([(counter, subject)], [(at, used)]))
