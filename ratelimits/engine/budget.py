"""A budget: counters that are charged together, packed once into the script's arguments."""

import itertools
import math
import zlib
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import cached_property, lru_cache

from ratelimits.engine import protocol
from ratelimits.engine.counters import COST, REQUESTS, Counter
from ratelimits.engine.decision import Decision, Reading, Split
from ratelimits.engine.protocol import (
    DETAILS,
    ENTRY,
    HIT,
    KEY,
    NOTE,
    REFUSED,
    REPLY,
    ROW,
    Kind,
)
from ratelimits.engine.rates import BUCKETS, DAY, Algorithm

Subjects = tuple[str, ...]  # indexed by Counter.per
Key = tuple[int, str]  # which subject's, and its suffix
_new = object.__new__


class Budget:
    def __init__(self, counters: Iterable[Counter]) -> None:
        """`counters` must have been through `counters.identify`."""
        self.counters = tuple(counters)
        self.has_slots = any(not counter.rate.period for counter in self.counters)
        self.first = self.counters[0].per if self.counters else 0
        self._keys = list(dict.fromkeys(k for c in self.counters for k in _keys_of(c) if k))
        credits = (credit for counter in self.counters for credit in counter.credit_counters)
        self._numbered = dict(enumerate((*self.counters, *credits), 1))
        self._spec = (math.inf, math.inf, b"")  # from when it holds, until when, the spec

    @classmethod
    def alone(cls, *counters: Counter) -> "Budget":
        """Just these, on the call's only subject, each taking the call's cost as its charge."""
        return cls(replace(counter, per=0, meter=COST) for counter in counters)

    @staticmethod
    @lru_cache(maxsize=4096)
    def apart(counter: Counter) -> "Budget":
        """`alone`, and with no effect on the rest of its family."""
        return Budget.alone(counter.apart())

    def keys(self, prefix: str, subjects: Subjects) -> list[str]:
        """One hash tag for each subject, so that its keys share a Cluster slot."""
        return [f"{prefix}{{{subjects[per]}}}{suffix}" for per, suffix in self._keys]

    def spec(self, now: float) -> bytes:
        """The script's first argument. It is packed again at each edge of a calendar."""
        starts, ends, spec = self._spec
        if not starts <= now < ends:
            spec = self._pack(now)
            self._spec = (*self._between_edges(now), spec)
        return spec

    def _between_edges(self, now: float) -> tuple[float, float]:
        edges = [found for counter in self.counters if (found := _edges(counter, now))]
        starts = max((edge[0] for edge in edges), default=-math.inf)
        return starts, min((edge[1] for edge in edges), default=math.inf)

    def _pack(self, now: float) -> bytes:
        by_key: dict[Key | None, list[tuple[int, Counter]]] = defaultdict(list)
        credit_numbers = itertools.count(len(self.counters) + 1)
        groups = [
            [(number, counter), *((next(credit_numbers), c) for c in counter.credit_counters)]
            for number, counter in enumerate(self.counters, 1)
        ]
        for group in sorted(groups, key=lambda group: _slices(group[0][1])):
            by_key[_keys_of(group[0][1])[0]] += group

        spec = b""
        for key, numbered in by_key.items():
            families = [counter.family for _, counter in numbered]
            whole = [families.count(c.family) >= c.family_size for _, c in numbered]
            rows = b"".join(
                _row(number, counter) + self._details(counter, is_whole, now)
                for (number, counter), is_whole in zip(numbered, whole, strict=True)
            )
            directory = b"".join(_entry(counter) for _, counter in numbered)
            shape = (
                zlib.crc32(directory + bytes(whole) + _bucket_amounts(c for _, c in numbered)) or 1
            )
            end = len(spec) + KEY.size + len(rows) + 1
            last_row, next_key = end - ROW.size - DETAILS.size, end + len(directory)
            spec += KEY.pack(self._place(key), shape, last_row, next_key) + rows + directory
        return spec

    def _details(self, counter: Counter, whole: bool, now: float) -> bytes:
        period = counter.rate.period
        if counter.credit:
            edges = [0, min(counter.credit.expires_at or math.inf, 2**37), 0]
        else:
            edges = list(_edges(counter, now) or (0, 0, 0))
        return DETAILS.pack(
            self._place(_keys_of(counter)[1]),
            whole,
            math.inf if counter.overage is None else counter.overage,
            period * 1000 if counter.carries and period % DAY == 0 else 0,
            *(round(edge * 1000) for edge in edges),
        )

    def _place(self, key: Key | None) -> int:
        return self._keys.index(key) + 1 if key else 0

    def read(self, reply: bytes, mode: int) -> Decision:
        """The script's reply. `extra` has a meaning for each verdict: see REPLY in protocol.py."""
        verdict, number, remaining, reset, wait, now, extra, horizon = REPLY.unpack_from(reply)
        decision = _new(Decision)  # the class holds the defaults; this is faster than __init__
        decision.allowed = not verdict
        decision.remaining = int(remaining)
        decision.reset_after = reset / 1000
        decision.counter = self._numbered.get(number)
        decision.at = now
        if verdict == REFUSED:
            decision.retry_after, decision.max_wait = wait / 1000, extra / 1000
        elif mode != HIT and not verdict:
            decision.delay, decision.horizon = wait / 1000, horizon / 1000
            decision.granted = int(extra)
        if len(reply) > REPLY.size:
            self._read_notes(reply[REPLY.size :], decision)
        return decision

    def _read_notes(self, notes: bytes, decision: Decision) -> None:
        readings, shadowed, splits, credits = [], [], [], []
        for what, number, *values in sorted(NOTE.iter_unpack(notes)):
            counter, (first, second, third, fourth) = self._numbered[number], map(int, values)
            if what == protocol.READING:
                readings.append(Reading(_less(counter, third), first, second / 1000))
                decision.raised += fourth
            elif what == protocol.SHADOWED:
                shadowed.append(counter)
            elif what == protocol.FREES:
                if counter is decision.counter:
                    decision.frees_after = first / 1000
            elif what == protocol.WITHHELD:
                if counter is decision.counter:
                    decision.withheld = first
            elif what == protocol.KEPT:
                decision.kept = (*decision.kept, (counter, first))
            elif what == protocol.CREDIT_READING:
                spent = first + third if decision.allowed else first
                credits.append(Reading(counter, spent, second / 1000))
            else:
                after, paid = (second, fourth) if decision.allowed else (first, 0)
                earlier, total = max(first - third, 0), max(after - third, 0)
                splits.append(Split(counter, paid, total - earlier, total, after))
        decision.readings, decision.shadowed = readings, shadowed
        decision.splits, decision.credits = splits, credits

    def only(self, keep: Callable[[Counter], object]) -> "Budget":
        return Budget(filter(keep, self.counters))

    def metered(self, meter: str, label: str = "") -> "Budget":
        """The counters that such a charge goes to, each taking the call's cost as its charge."""
        return Budget(replace(c, meter=COST) for c in self.counters if c.takes(meter, label))

    @cached_property
    def slots(self) -> "Budget":
        return self.only(lambda counter: not counter.rate.period)

    @cached_property
    def slot_lifetime(self) -> float:
        return min(counter.lifetime for counter in self.slots.counters)

    @cached_property
    def costs(self) -> "Budget":
        return self.metered(COST)

    @cached_property
    def quotas(self) -> "Budget":
        return self.only(lambda counter: counter.is_quota)

    @cached_property
    def parts(self) -> list["Budget"]:
        """One budget for each subject."""
        pers = dict.fromkeys(counter.per for counter in self.counters)
        return [Budget(c for c in self.counters if c.per == per) for per in pers]


def _row(number: int, counter: Counter) -> bytes:
    rate, kind = counter.rate, _kind(counter)
    drains = rate.algorithm in BUCKETS
    extras = 1 + len(counter.credits) if counter.serves_past_amount else 0
    books = protocol.BOOKS if drains and not extras else protocol.LIVE
    return ROW.pack(
        number,
        kind,
        protocol.SHADOW if counter.shadow else books,
        _weight(counter),
        extras,
        max(rate.amount, drains),  # a bucket of nothing still divides by its amount
        rate.capacity,
        round((rate.period or counter.lifetime) * 1000),
        round(counter.max_delay * 1000),
    )


def _entry(counter: Counter) -> bytes:
    name = counter.id * protocol.KINDS + _kind(counter)
    return ENTRY.pack(name.to_bytes(7, "little"), counter.family, counter.rate.period, 0)


def _kind(counter: Counter) -> Kind:
    return Kind.CREDIT if counter.credit else Kind[counter.rate.algorithm.name]


def _bucket_amounts(counters: Iterable[Counter]) -> bytes:
    """These are part of a key's shape, so that even a refusal stores a bucket's new amount."""
    rates = (counter.rate for counter in counters if counter.rate.period >= DAY)
    return b"".join(b"%d," % rate.amount for rate in rates if rate.algorithm in BUCKETS)


def _slices(counter: Counter) -> int:
    """The record that may have the most goes last in its key, where a call need not copy them."""
    return counter.rate.period if _kind(counter) is Kind.SLIDING_WINDOW else 0


def budget_of(counted: Sequence[tuple[Counter, str]]) -> tuple[Budget, Subjects]:
    """Of counters that each come with their subject, and take the call's cost as their charge."""
    subjects = tuple(dict.fromkeys(subject for _, subject in counted))
    return _metered(tuple((c, subjects.index(s)) for c, s in counted)), subjects


@lru_cache(maxsize=4096)
def _metered(counters: tuple[tuple[Counter, int], ...]) -> Budget:
    return Budget(replace(c, per=per, meter=COST, max_delay=0) for c, per in counters)


def _weight(counter: Counter) -> int:
    if counter.meter == REQUESTS or not counter.rate.period:
        return protocol.BY_CALL
    if counter.meter == COST:
        return protocol.BY_COST
    return protocol.GATE if counter.gates and not counter.label else protocol.IDLE


def _less(counter: Counter, withheld: int) -> Counter:
    """The counter with the amount that it has in a short window."""
    if not withheld:
        return counter
    return replace(counter, rate=replace(counter.rate, amount=counter.rate.amount - withheld))


def _keys_of(counter: Counter) -> tuple[Key | None, Key | None]:
    """The counter's key of records, and its sorted set."""
    records, members = (counter.per, counter.group), (counter.per, f"{counter.group}#{counter.id}")
    if not counter.rate.period:
        return None, members
    return records, members if counter.rate.algorithm is Algorithm.SLIDING_LOG else None


def _edges(counter: Counter, now: float) -> tuple[int, int, int] | None:
    if _kind(counter) is not Kind.FIXED_WINDOW:
        return None
    return counter.calendar.edges(counter.rate, now)
