"""A ceiling for one address, given or derived so that no plan's lawful traffic meets it."""

import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple

from django.utils import timezone

from ratelimits import models
from ratelimits.engine.counters import COST, REQUESTS
from ratelimits.engine.rates import HOUR, Algorithm, Rate
from ratelimits.policy.cache import database
from ratelimits.policy.callers import Variant, read_accounts
from ratelimits.policy.limits import EffectiveLimits
from ratelimits.policy.snapshot import Plan, Snapshot

MOST = 60_000_000  # a minute, or at once


class Ceiling(NamedTuple):
    """A token bucket."""

    per_minute: int
    burst: int  # its whole capacity

    @classmethod
    def parse(cls, text: str, burst: int | None = None) -> "Ceiling":
        """Raises ValueError."""
        rate = Rate.parse(text)
        per_minute = rate.amount * 60 / rate.period if rate.period else 0
        if not 1 <= per_minute <= MOST:
            raise ValueError(f'A ceiling is from 1/minute to 1,000,000/second, not "{text}".')
        if burst is not None and not 1 <= burst <= MOST:
            raise ValueError(f"A burst is from 1 to {MOST:,}, not {burst}.")
        return cls(math.ceil(per_minute), burst or min(rate.amount, math.ceil(per_minute)))

    @property
    def exceeded(self) -> str:
        return f"Limit of {self.per_minute} requests/minute from one address exceeded."

    def most_in(self, seconds: int) -> int:
        """The most that it admits in any window of this length."""
        return self.burst + math.ceil(self.per_minute * seconds / 60)


FLOOR = Ceiling(600, 100)  # leaves room for browsers, and for several people at one address


def check_headroom(headroom: float) -> float:
    if not 1 <= headroom <= 1000:
        raise ValueError("The headroom is a factor from 1 to 1000.")
    return headroom


def derive(snapshot: Snapshot, headroom: float) -> tuple[Ceiling, list[str]]:
    """Return the ceiling, and notes on where it comes from. Raises ValueError."""
    check_headroom(headroom)
    peaks: list[tuple[float, int, str]] = []
    unbounded = set()
    for plan, rate in _short_term_rates(snapshot):
        if rate is None or rate.period > HOUR:
            unbounded.add(plan.slug)
        if rate is not None:
            # Two fixed windows can be spent back to back. A quota says nothing of bursts.
            burst = rate.capacity * (2 if rate.algorithm is Algorithm.FIXED_WINDOW else 1)
            per_minute = rate.amount * 60 / rate.period
            peaks.append((per_minute, burst if rate.period <= HOUR else 0, plan.slug))
    if not peaks:
        raise ValueError("No plan has a rate to derive a ceiling from. Give one with --rate.")
    per_minute, _, largest = max(peaks)
    wanted = (per_minute * headroom, max(peak[1] for peak in peaks) * headroom)
    ceiling = Ceiling(
        *(min(max(math.ceil(n), low), MOST) for n, low in zip(wanted, FLOOR, strict=True))
    )
    notes = [f"The ceiling is at least {headroom:g} times the largest plan, {largest}."]
    notes += [
        f"The plan {slug} has no limit of an hour or less, so its callers may meet the ceiling."
        for slug in sorted(unbounded)
    ]
    return ceiling, notes


def _short_term_rates(snapshot: Snapshot) -> Iterator[tuple[Plan, Rate | None]]:
    """Each plan's, as it is and under each override that has not ended."""
    # The ceiling outlives an emergency, so limits that are scaled down count in full.
    snapshot = snapshot.at_scale(max(snapshot.controls.scale_percent, 100))
    for plan in snapshot.plans.values():
        yield plan, _shortest(snapshot, plan, None)
    pending = models.Override.objects.lasting_past(timezone.now())
    for _, caller in read_accounts(database(), set(pending.values_list("account", flat=True))):
        if caller.account and (variant := caller.account.variant):
            plan_ids = {caller.account.plan_id, caller.account.plan_at(math.inf)}
            for plan_id, override in itertools.product(plan_ids, variant.overrides):
                plan = snapshot.plans[plan_id]
                yield plan, _shortest(snapshot, plan, variant._replace(overrides=(override,)))


def _shortest(snapshot: Snapshot, plan: Plan, variant: Variant | None) -> Rate | None:
    """Any one limit bounds a caller's traffic. That of the shortest period bounds its bursts."""
    effective = EffectiveLimits(snapshot, plan, snapshot.limits(plan, None), variant)
    rates = [
        (effective.pers[c.per] == "everyone", c.rate.period, c.rate.amount, c.rate)
        for c in effective.budget.counters
        if c.rate.period and c.meter in (COST, REQUESTS) and not c.shadow
    ]
    return min(rates, key=lambda entry: entry[:3])[3] if rates else None
