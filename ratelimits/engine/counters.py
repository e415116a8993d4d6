"""Counters: a rate, whose use it counts, and the identity under which Redis keeps that use."""

import collections
import hashlib
import math
import zlib
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from ratelimits.engine.calendars import Calendar
from ratelimits.engine.rates import BUCKETS, DAY, HOUR, MINUTE, YEAR, Algorithm, Rate

COST, REQUESTS = "cost", "requests"
SLOT_LIFETIME = 15.0

# Stored in Redis. Only ever append to these.
_SHORT_PERIODS = ((1, 0), (MINUTE, 0), (HOUR, 0), (DAY, 0), (30 * DAY, 1))
_SHORT_METERS = (COST, REQUESTS)


class Credit(NamedTuple):
    """Prepaid units. Redis keeps what was spent of them under `id`."""

    id: int
    units: int
    expires_at: float | None = None  # Unix time


@dataclass(frozen=True, slots=True)
class Counter:
    rate: Rate
    per: int = 0  # which of the call's subjects it counts
    group: str = ""  # a subject's counters in one group share one Redis key
    meter: str = COST
    shadow: bool = False
    max_delay: float = 0.0
    calendar: Calendar = Calendar()  # noqa: RUF009 (immutable)
    lifetime: float = SLOT_LIFETIME  # seconds until a slot that nobody renews lapses
    limit_id: int | None = None
    id: int = 0  # set by `identify`
    label: str = ""  # it counts only the charges with this label
    gates: bool = True  # on a meter of the site's own: a request needs some of it left
    overage: int | None = 0  # units served past the amount; None for no cap
    credits: tuple[Credit, ...] = ()  # spent after the amount, and before overage
    billed: bool = False  # units past it are overage. No two such counters share a unit.
    credit: Credit | None = None  # on one of `credit_counters`: the credit that it counts
    carries: bool = False  # it takes over from a counter of another period that it replaces
    owner: str = ""  # and only from one with the same owner
    family_size: int = 1  # set by `identify`: how many counters of its budget share `family`
    family_id: int = 0  # set by `identify`, if it carries

    @property
    def is_quota(self) -> bool:
        """Whether its use is kept in SQL. Paid use is, even while all limits are in shadow."""
        is_paid_for = self.billed and self.serves_past_amount
        return self.rate.period >= DAY and (is_paid_for or not self.shadow)

    @property
    def serves_past_amount(self) -> bool:
        return bool(self.rate.period and (self.overage != 0 or self.credits))

    def apart(self) -> "Counter":
        """Not all of its family, so the script retires and charges no other for it."""
        return replace(self, family_size=self.family_size + 1)

    @property
    def family(self) -> int:
        """The counters of one subject and group that count the same traffic have the same."""
        return self.family_id or _checksum(str(self.id))

    @property
    def credit_counters(self) -> list["Counter"]:
        """One for each credit, soonest expiry first. They are read and restored as quotas are."""
        credits = self.credits if self.rate.period else ()
        return [
            Counter(
                Rate(credit.units, YEAR, Algorithm.FIXED_WINDOW),
                self.per,
                self.group,
                self.meter,
                id=_long_id(f"credit:{credit.id}"),
                credit=credit,
            )
            for credit in sorted(credits, key=lambda c: (c.expires_at or math.inf, c.id))
        ]

    def takes(self, meter: str, label: str = "") -> bool:
        """Whether a charge to this meter, with this label, goes to it."""
        return self.meter == meter and self.label in ("", label) and self.rate.period > 0

    def dump(self) -> list[Any]:
        """As JSON values, for a task's arguments or a row. It loads as counting subject 0."""
        rate, plain = self.rate, Counter(self.rate)
        more = {
            name: value
            for name in _OPTIONAL
            if (value := getattr(self, name)) != getattr(plain, name)
        }
        return [
            [rate.amount, rate.period, rate.algorithm.value, rate.burst, rate.months],
            list(self.calendar),
            *(self.group, self.meter, self.shadow, self.lifetime, self.limit_id, self.id),
            *([more] if more else []),
        ]

    @classmethod
    def load(cls, dumped: Sequence[Any]) -> "Counter":
        (amount, period, algorithm, *rest), calendar, group, meter, shadow, *last = dumped[:8]
        rate = Rate(amount, period, Algorithm(algorithm), *rest)
        more = dict(*dumped[8:])
        if last[1] and rate.period and not more:  # a limit's row, as the first release dumped it
            more = {"carries": True, "family_id": _family_id(cls(rate, meter=meter))}
        more["credits"] = tuple(Credit(*credit) for credit in more.get("credits", ()))
        more["credit"] = Credit(*more["credit"]) if "credit" in more else None
        return cls(rate, 0, group, meter, shadow, 0.0, Calendar(*calendar), *last, **more)


_OPTIONAL = (
    "label",
    "gates",
    "overage",
    "credits",
    "billed",
    "credit",
    "carries",
    "family_size",
    "family_id",
)


def identify(counters: Iterable[Counter]) -> list[Counter]:
    """Give each counter its id, which depends on period, meter and label, and on nothing else.

    Of windows that would count the very same thing, only the strictest is kept.
    """
    rivals: dict[tuple[object, ...], list[Counter]] = {}
    for counter in counters:
        rate = counter.rate
        kin = rivals.setdefault((*_traffic(counter), counter.shadow, rate.period, rate.months), [])
        hard = (c for c in kin if not (c.serves_past_amount or counter.serves_past_amount))
        twin = next((c for c in hard if c.rate.algorithm is rate.algorithm), None)
        if twin is None or (rate.algorithm in BUCKETS and twin.rate != rate):
            kin.append(counter)
        elif rate.amount < twin.rate.amount:
            kin[kin.index(twin)] = counter
    kept = [
        replace(counter, id=_id(counter, sorted(kin, key=_forgetfulness).index(counter)))
        for kin in rivals.values()
        for counter in kin
    ]
    sizes = collections.Counter(_family(c) for c in kept if c.carries and c.rate.period)
    return [
        replace(c, family_size=sizes[_family(c)], family_id=_family_id(c))
        if c.carries and c.rate.period
        else c
        for c in kept
    ]


def _traffic(counter: Counter) -> tuple[int, str, str]:
    return counter.per, counter.group, f"{counter.meter}:{counter.label}"


def _family(counter: Counter) -> tuple[int, str, str]:
    """Live or in shadow, so that a limit that goes live keeps its count."""
    per, group, what = _traffic(counter)
    return per, group, f"{counter.owner}:{what}"


def _family_id(counter: Counter) -> int:
    return _checksum(_family(counter)[-1])


def _forgetfulness(counter: Counter) -> tuple[bool, int]:
    """Of rivals, the one that holds the most has the id that a lone counter would."""
    drains = counter.rate.algorithm in BUCKETS
    return drains, counter.rate.amount if drains else 0


def _id(counter: Counter, ordinal: int) -> int:
    period = (counter.rate.period, counter.rate.months)
    usual = period in _SHORT_PERIODS and counter.meter in _SHORT_METERS
    if usual and not ordinal and not counter.label:
        short = _SHORT_PERIODS.index(period) * 8 + _SHORT_METERS.index(counter.meter) * 2
        return 1 + short + counter.shadow
    text = f"{period[0]}:{period[1]}:{counter.meter}:{counter.shadow:d}:{ordinal}"
    return _long_id(f"{text}:{counter.label}" if counter.label else text)


def _long_id(text: str) -> int:
    return 128 + int.from_bytes(hashlib.sha256(text.encode()).digest()[:6])


def _checksum(text: str) -> int:
    return zlib.crc32(text.encode()) or 1
