"""What each quota has been charged, added up in SQL from batches alone.

It holds only final figures, and never more than was served. So a counter in Redis that is lower
has lost something, and raising it is right however often it is done.
"""

import json
import math
from copy import deepcopy
from dataclasses import astuple, dataclass, field, replace
from typing import Any, Self, cast

from ratelimits.engine.counters import Counter
from ratelimits.engine.protocol import Restore
from ratelimits.engine.rates import BUCKETS, Algorithm
from ratelimits.models import Quota
from ratelimits.reporting.usage.ledger import slices
from ratelimits.reporting.usage.ledger.buckets import Bucket
from ratelimits.reporting.usage.ledger.edits import Edit
from ratelimits.reporting.usage.ledger.rows import counter_of

_NEVER = 2**37  # a Unix time that every database can hold


@dataclass
class Window:
    """As in PastWindow."""

    starts: int
    ends: int
    amount: int
    taken: int


@dataclass
class Ledger:
    """One subject's use of one quota. Times are Unix milliseconds.

    The fields from `begins` to `unfilled` are stored by position, so add new ones after them.
    """

    counter: Counter
    ends: int = 0  # when none of it counts any more
    begins: int = 0  # earlier use belongs to another window, or was reset
    # For each slice of the period, oldest first: when its first unit was spent, and its units.
    entries: list[list[int]] = field(default_factory=list)
    share: float = 0  # of the amount, that a short window withholds
    latest: int = 0  # when the newest charge was made
    # A copy of this ledger without the units that were `paid_apart`, while any of those count.
    included: "Ledger | None" = None
    # A sliding quota's total from the first release, as one entry. Nothing says when each unit of
    # it frees, so it counts only where Redis, which knows that, is lost or down.
    undated: list[list[int]] = field(default_factory=list)
    # What it counted under another algorithm before its fixed window began, in case that returns.
    set_aside: list[list[int]] = field(default_factory=list)
    edits: list[Edit] = field(default_factory=list)  # in its window, oldest first
    # The `begins`, `ends` and `share` of a fixed window that another algorithm has interrupted.
    interrupted: tuple[int, int, float] | None = None
    debtless_at: int = 0  # when it took over from a quota that may not put it in debt
    # A bucket's charges as they were made, once a new rate has left only its level in `entries`.
    dated: list[list[int]] = field(default_factory=list)
    # Units that it took from a quota that Redis had forgotten, and when a repair gave them to
    # Redis (0 until then). Calls that were served meanwhile are not billed beyond the overage cap.
    unseen: tuple[int, int] | None = None
    unfilled: int = 0  # the room that was left at `debtless_at`, for the calls then under way
    ended: list[Window] = field(default_factory=list)  # since it was read; `past` stores them
    exact: bool = False  # what is added keeps its own time, and joins no slice
    held_since: int | None = None  # a sliding one keeps the entries that such a hold is judged by

    @classmethod
    def of(cls, row: Quota) -> Self:
        counter, ends = counter_of(row.counter), round(row.ends_at.timestamp() * 1000)
        if row.spent:
            return cls._load(counter, ends, *json.loads(row.spent))
        rate = counter.rate
        periods = row.used / max(rate.amount, 1) if rate.algorithm in BUCKETS else 1
        ledger, total = cls(counter, ends), [[ends - round(periods * rate.period * 1000), row.used]]
        return replace(ledger, undated=total) if ledger.slides else replace(ledger, entries=total)

    @classmethod
    def _load(cls, counter: Counter, *fields: Any) -> Self:
        ledger = cls(counter, *fields)
        ledger.edits = [Edit(*edit) for edit in cast(list[Any], ledger.edits)]
        included = cast(list[Any], ledger.included)
        ledger.included = cls._load(counter, *included) if included else None
        return ledger

    def with_undated(self) -> Self:
        if not self.undated:
            return self
        whole = deepcopy(replace(self, undated=[], ended=[]))
        for entry in self.undated:
            whole.add(self.counter, *entry)
        return whole

    def dump(self) -> str:
        return json.dumps(self._fields(), separators=(",", ":"))

    def _fields(self) -> list[Any]:
        included = self.included and [self.included.ends, *self.included._fields()]
        edits = [*map(astuple, self.edits)]
        seldom: list[Any] = [included, self.undated, self.set_aside, edits, self.interrupted]
        seldom += [self.debtless_at, self.dated, self.unseen, self.unfilled]
        always = [self.begins, self.entries, self.share, self.latest]
        return always + seldom if any(seldom) else always

    @property
    def is_fixed(self) -> bool:
        return self.counter.rate.algorithm is Algorithm.FIXED_WINDOW

    @property
    def is_bucket(self) -> bool:
        return self.counter.rate.algorithm in BUCKETS

    @property
    def slides(self) -> bool:
        return not (self.is_fixed or self.is_bucket)

    @property
    def charges(self) -> list[list[int]]:
        return self.dated or self.entries

    def follows(self, other: Counter, at: int) -> bool:
        """Whether Redis has given it a charge that this other limit of its family took."""
        if not self.is_bucket:
            return at < self.ends
        was_over = self.entries and at + other.rate.period * 1000 <= self.entries[0][0]
        # It may hold reservations, though its ledger has drained.
        return at < max(self.ends, self.latest + self.period) and not was_over

    def counting(self, now: float) -> list[list[int]]:
        """The entries that count at this time. A bucket has one, less what has drained."""
        if self.is_bucket:
            level = math.ceil(self.bucket.level(self.entries, now))
            return [[int(now), level]] if level else []
        if self.is_fixed:
            return self.entries if now < self.ends else []
        return [entry for entry in self.entries if entry[0] + self.period > now]

    def used(self, now: float) -> int:
        return sum(units for _, units in self.counting(now))

    @property
    def in_redis(self) -> Counter:
        """A log that has been replaced is kept as a window, from which an heir can read times."""
        rate, is_replaced = self.counter.rate, 0 < self.latest < self.ends - self.period
        if rate.algorithm is Algorithm.SLIDING_LOG and is_replaced:
            return replace(self.counter, rate=replace(rate, algorithm=Algorithm.SLIDING_WINDOW))
        return self.counter

    def to_restore(self) -> Restore:
        if self.is_fixed:
            return Restore(self.entries, self.ends, self.share)
        if self.is_bucket and self.entries:
            last = max(self.latest, self.entries[-1][0])
            return Restore(
                [*self.charges, (last, self.bucket.level(self.entries, last))],
                emptied=self.bucket.last_empty(self.entries),
            )
        return Restore(self.entries)

    def withheld_of(self, amount: int) -> int:
        return math.ceil(amount * self.share)

    def left(self, now: float) -> int:
        """Negative once it is past its amount."""
        capacity = self.counter.rate.capacity
        return capacity - self.withheld_of(capacity) - self.used(now)

    def paid_apart(self, now: float) -> int:
        """How much of its use was overage, or was paid by the credits of a quota beside it."""
        return max(self.used(now) - self.included.used(now), 0) if self.included else 0

    def spare(self, at: int) -> int:
        """How much of a charge at this time it would include, beside any later ones that it has."""
        if self.is_fixed:
            return self.left(at) + self.paid_apart(at)
        capacity, entries = self.counter.rate.capacity, (self.included or self).entries
        if self.is_bucket:
            return capacity - self.bucket.taken(entries, at, self.latest)
        return capacity - slices.fullest_window(entries, at, self.period)

    def cut_short(self, at: int) -> None:
        """For a reset: the window that is running at this time joins `ended`."""
        self.add(self.counter, at, 0)
        self._end_window(at, self.used(at))

    def _end_window(self, at: int, used: int) -> None:
        amount = self.counter.rate.capacity
        if self.begins < at:
            taken = min(used + self.withheld_of(amount), amount)
            self.ended.append(Window(self.begins, at, amount, taken))

    def add(self, counter: Counter, at: int, units: int) -> None:
        """`counter` is the limit as it stood then."""
        self._add(counter, at, units)
        if self.included:
            self.included._add(counter, at, units)
            self.included = None if self.included.entries == self.entries else self.included

    def exclude(self, at: int, units: int) -> None:
        """These of the units that were just added have been paid for apart from the plan."""
        if units and at >= self.begins:
            self.included = self.included or deepcopy(replace(self, edits=[]))
            self.included._add(self.counter, at, -units)

    def _add(self, counter: Counter, at: int, units: int) -> None:
        if at < self.begins:
            return
        if self.is_fixed and self.entries and at >= self.ends:
            self._end_window(self.ends, self.used(self.ends - 1))
        elif self._overtook(counter, at):  # this charge had opened one on its own calendar
            self.ends, self.entries = self.begins, self.entries if self.share else []
        was, rate = self.counter.rate, counter.rate
        self.edits = [edit for edit in self.edits if edit.at + self.period > at]
        self.undated = [entry for entry in self.undated if entry[0] + self.period > at]
        self.set_aside = [entry for entry in self.set_aside if entry[0] + self.period > at]
        earlier: list[list[int]] = []
        stays_bucket = self.is_bucket and rate.algorithm in BUCKETS
        if rate.algorithm is not was.algorithm and not stays_bucket:
            earlier = self._change_algorithm(counter, at)
        elif stays_bucket and rate.amount != was.amount:  # it drained at the old rate until now
            level = self.bucket.level(self.entries, at)
            self.counter, self.dated = counter, self.charges
            self.entries = self.bucket.at_level(level, at)
        self.counter = counter
        if self.is_fixed:
            self._add_to_window(at, units)
        else:
            self._add_to_slice(at, units)
        for entry in earlier:
            self._add(counter, *entry)
        if earlier:
            self.set_aside = [entry for entry in earlier if entry[0] < self.begins and entry[1]]

    def _change_algorithm(self, counter: Counter, at: int) -> list[list[int]]:
        """Empties it, and returns what it held. A fixed window that returns in time goes on where
        it left off, as in Redis, whatever the calendar is by then."""
        earlier, self.dated = [*self.set_aside, *self.charges], []
        if self.is_fixed:
            self.interrupted = self.begins, self.ends, self.share
        self.begins = min([self.begins, *(first for first, _ in self.set_aside)])
        self.entries, self.set_aside, self.ends, self.share = [], [], 0, 0
        if self.interrupted and counter.rate.algorithm is Algorithm.FIXED_WINDOW:
            (begins, ends, share), self.interrupted = self.interrupted, None
            if at < ends:
                self.begins, self.ends, self.share = begins, ends, share
        return earlier

    def _overtook(self, counter: Counter, at: int) -> bool:
        """Whether its window is unused, and was opened on a new calendar after this time."""
        if counter.calendar == self.counter.calendar or not (self.is_fixed and self.entries):
            return False
        is_alike = counter.rate.algorithm is self.counter.rate.algorithm
        return is_alike and at <= self.entries[0][0] and not any(n for _, n in self.entries)

    def _add_to_window(self, at: int, units: int) -> None:
        if at >= self.ends:
            starts, ends = window_at(self.counter, at)
            # The part of it that a window on another calendar has covered.
            covered = max(self.ends - starts, 0) if self.entries and starts else 0
            self.begins, self.entries = max(self.begins, self.ends, starts), []
            self.ends, self.share = ends, covered / (ends - starts)
            self.edits = [edit for edit in self.edits if edit.at >= self.begins]
        opened, calendar = self.entries[0][0] if self.entries else at, self.counter.calendar
        if units < 0:
            self.entries = slices.with_refund(self.entries or [[at, 0]], at, -units)
        elif self.counter.credit:  # its window never ends, and nothing takes over from it
            self.entries = [[opened, self.used(at) + units]]
        else:
            spent = [entry for entry in self.entries if entry[1]]
            self.entries = slices.with_charge(spent, at, units, self._width, calendar)
        if opened < self.entries[0][0]:  # Redis refunds no hold from before a window's first entry
            self.entries.insert(0, [opened, 0])

    def _add_to_slice(self, at: int, units: int) -> None:
        self.entries = self._with_charge(self.entries, at, units)
        dated = self.dated and self._with_charge(self.dated, at, units)
        self.dated = [] if dated == self.entries else dated
        latest = max(self.entries[-1][0], at)
        lasts = self.bucket.lasts(self.entries, latest) if self.is_bucket else self.period
        self.ends = latest + lasts

    def _with_charge(self, entries: list[list[int]], at: int, units: int) -> list[list[int]]:
        """Those that are over a period old are dropped, or joined if a bucket still has some."""
        width, calendar = self._width, self.counter.calendar
        if self.is_bucket and units > 0 and not self.bucket.level_then(entries, at):
            # Dated with earlier units, these would seem to have drained while it stood empty.
            entries = slices.split_at(entries, at, width, calendar)
        every = slices.with_charge(entries, at, units, width, calendar)
        latest = max(every[-1][0], at)
        needed_at = min(self.held_since or latest, latest) if self.slides else latest
        old = [entry for entry in every if entry[0] + self.period <= needed_at]
        left = self.bucket.as_one(old, old[-1][0]) if old and self.is_bucket else []
        return left + every[len(old) :]

    @property
    def period(self) -> int:
        return self.counter.rate.period * 1000

    @property
    def _width(self) -> int:
        """Of a slice."""
        return 1 if self.exact else self.period // slices.IN_A_PERIOD

    @property
    def bucket(self) -> Bucket:
        return Bucket(self.counter.rate.amount, self.period)

    @property
    def drains(self) -> float:
        """Units in each millisecond."""
        return self.counter.rate.amount / self.period if self.is_bucket else 0


def window_at(counter: Counter, at: int) -> tuple[int, int]:
    if counter.credit:  # what was spent of it stays spent, however its expiry is edited
        return 0, _NEVER * 1000
    rate, second = counter.rate, at // 1000
    start = second - second % rate.period
    edges = counter.calendar.edges(rate, second) or (start, start + rate.period)
    return edges[0] * 1000, edges[1] * 1000
