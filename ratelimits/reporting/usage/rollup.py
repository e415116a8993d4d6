"""Adding batches to history, each exactly once, in whatever order and however often they come."""

import json
import logging
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from django.db import connections
from django.db.models import Q

from ratelimits.engine import clock
from ratelimits.engine.counters import COST, REQUESTS
from ratelimits.models import APIKey, Receipt, Refusal, Run, Sender, Traffic, Usage
from ratelimits.models.history import moment
from ratelimits.reporting.usage import meters
from ratelimits.reporting.usage.batches import (
    HUNG_UP,
    OVERLOADED,
    SERVED,
    SHADOW,
    Contents,
    Metered,
    Once,
    Spent,
    Tally,
)
from ratelimits.reporting.usage.inbox import Batch
from ratelimits.reporting.usage.ledger import holds
from ratelimits.reporting.usage.ledger.posting import post
from ratelimits.reporting.usage.recovery import claims, credits, late, marks
from ratelimits.reporting.usage.slices import Table
from ratelimits.reporting.usage.upserts import chunks, storable, upsert
from ratelimits.subjects import OTHERS, Kind

logger = logging.getLogger("ratelimits")
MAX_ROWS = 100_000  # by minute, held in memory and written in one transaction


@dataclass
class Received:
    """Which of one sender's batches history holds."""

    highest: int
    missing: list[list[int]]  # below it: the first and last of each gap
    stalls: bool = False  # as in Contents

    def take(self, number: int) -> bool:
        """Note a batch, and say whether it is new."""
        if number > self.highest:
            self.missing.append([self.highest + 1, number])
            self.highest = number
        for place, (first, last) in enumerate(self.missing):
            if first <= number <= last:
                sides = ([first, number - 1], [number + 1, last])
                self.missing[place : place + 1] = [gap for gap in sides if gap[0] <= gap[1]]
                return True
        return False


class Senders:
    """What one transaction reads and adds."""

    def __init__(self, using: str) -> None:
        self._using, self._received = using, dict[str, Received]()
        self._silent: list[Sender] = []  # they were taken for killed

    def take(self, batch: Batch) -> bool:
        """Note a batch, and say whether it is new."""
        if batch.sender not in self._received:
            rows = Sender.objects.using(self._using).filter(name=batch.sender)
            row = rows.first() or Sender(number=0, missing="", stalls=False)
            missing = json.loads(row.missing or "[]")
            self._received[batch.sender] = Received(row.number, missing, row.stalls)
            if row.comeback:
                self._silent.append(row)
        return self._received[batch.sender].take(batch.number)

    def note_stalls(self, batch: Batch, stalls: bool) -> None:
        if batch.number == (received := self._received[batch.sender]).highest:
            received.stalls = stalls

    def take_comebacks(self) -> list[tuple[str, bytes]]:
        """Of the silent ones that have sent a new batch."""
        back = [row for row in self._silent if self._received[row.name].highest > row.number]
        Sender.objects.filter(pk__in=[row.pk for row in back]).update(comeback=None)
        return [(row.name, bytes(row.comeback or b"")) for row in back]

    def write(self) -> None:
        now = connections[self._using].ops.adapt_datetimefield_value(moment(clock.now()))
        each, columns = self._received.items(), ["number", "missing", "stalls", "seen_at"]
        rows = [(name, r.highest, json.dumps(r.missing), r.stalls, now) for name, r in each]
        upsert(self._using, Sender, rows, unique=["name"], replace=columns)


def store_batches(batches: Iterable[Batch]) -> bool:
    """The totals and the batches' numbers are committed together, so a repeat adds nothing.

    Every batch that it takes from `batches` is stored. False if it stopped at MAX_ROWS.
    """
    with Run.lock() as using:
        totals, senders = Totals(), Senders(using)
        for batch in filter(senders.take, batches):
            totals.add(contents := unpack(batch), batch.sender)
            senders.note_stalls(batch, contents.stalls)
            if len(totals) >= MAX_ROWS:
                break
        finished = len(totals) < MAX_ROWS
        for sender, comeback in senders.take_comebacks():
            totals.add(Contents.unpack(comeback), sender)
        totals.write(using)
        senders.write()
    return finished


def unpack(batch: Batch) -> Contents:
    try:
        return Contents.unpack(batch.body)
    except ValueError as error:
        logger.error("A batch of tallies cannot be read, and is skipped: %s", error)
        return Contents((), (), {})


def first_of_each_key(using: str, charges: Sequence[Once]) -> tuple[list[Once], list[Spent]]:
    """The charges that history is to take, and what Redis has counted of the others."""
    receipts, held = Receipt.objects.using(using), set[str]()
    for keys in chunks([once.key for once in charges]):
        held.update(receipts.filter(key__in=keys).values_list("key", flat=True))
    new, repeated = [], list[Spent]()
    for once in sorted(charges, key=lambda once: not once.in_redis):
        if once.key not in held:
            held.add(once.key)
            new.append(once)
        elif once.in_redis:
            repeated += once.spent
    return new, repeated


class Totals:
    def __init__(self) -> None:
        who = ("subject", "key_id", "plan", "endpoint")
        self._traffic = Table(Traffic, (), ("allowed", "refused", "shed", "errors", "seconds"))
        self._usage = Table(Usage, who, ("refused", "allowed", "units"))
        self._refusals = Table(Refusal, (*who, "code", "limit", "limit_id"), ("count",))
        self._meters = meters.Totals()
        self._names: dict[str, str] = {}
        self._last_used: dict[int, int] = {}
        self._spent: list[Spent] = []
        self._once: list[Once] = []
        self._claims: dict[tuple[str, int], int] = defaultdict(int)

    def __len__(self) -> int:
        return len(self._usage) + len(self._refusals) + len(self._meters) + len(self._once)

    def add(self, contents: Contents, sender: str) -> None:
        self._names |= {subject: storable(name, 200) for subject, name in contents.names.items()}
        self._spent += contents.spent
        self._once += contents.once
        for counter, subject, at, units in contents.claims:
            self._claims[sender, holds.digest_of(counter, subject, at)] += units
        for tally in contents.tallies:
            self._add(tally)
        self._add_metered(contents.metered)

    def _add_metered(self, charges: Iterable[Metered]) -> None:
        for charge in charges:
            if Kind.ADDRESS.holds(charge.subject):
                self._meters.add(charge._replace(subject=OTHERS))
            else:
                self._meters.add(charge)
            if charge.meter == COST:
                row = self._usage.minute(charge.minute)[charge.subject, 0, charge.plan, ""]
                row[2] += charge.units

    def _add(self, tally: Tally) -> None:
        minute, outcome, count = tally.last // 60 * 60, tally.outcome, sum(tally.counts)
        where = (tally.plan, storable(tally.endpoint, 220))
        why = (outcome, storable(tally.limit, 200), tally.limit_id)
        usage, refusals = self._usage.minute(minute), self._refusals.minute(minute)
        last, last_used = tally.last, self._last_used
        refused = outcome not in (*SERVED, SHADOW, OVERLOADED)
        if outcome != SHADOW:
            site = self._traffic.minute(minute)[()]
            site[0 if outcome in SERVED else 1 if refused else 2] += count
            site[3] += 0 if outcome == HUNG_UP else tally.errors
            site[4] += tally.seconds
        if outcome in SERVED:
            self._meters.add_to_site(REQUESTS, count)
            self._meters.add_to_site(COST, sum(tally.units))
        for subject, key_id, calls, units in zip(*tally[-4:], strict=True):
            if outcome in SERVED:
                row = usage[subject, key_id, *where]
                row[1] += calls
                row[2] += units
                if Kind.ACCOUNT.holds(subject):
                    self._meters.add_calls(minute, subject, tally.plan, calls, units)
            else:
                refusals[subject, key_id, *where, *why][0] += calls
                if refused:
                    usage[subject, key_id, *where][0] += calls
            if key_id and last > last_used.get(key_id, 0):
                last_used[key_id] = last

    def write(self, using: str) -> None:
        repeated = self._take_once(using)
        post(using, self._spent, self._names)
        credits.deduct_late_units(using, self._spent)
        ends = holds.post(using, [spent for spent in self._spent if spent.held])
        ends = late.post(using, self._spent, ends)
        marks.doubt(using, [*repeated, *(end.spent for end in ends if end.missed)])
        marks.note_missed(using, self._spent)
        marks.note_lowered(using, [*repeated, *(end.spent for end in ends)])
        claims.post(using, self._claims)
        self._meters.write(using)
        for table in (self._traffic, self._usage, self._refusals):
            table.write(using, self._names)
        by_second = defaultdict(list)
        for key_id, second in self._last_used.items():
            by_second[second].append(key_id)
        for second, key_ids in by_second.items():
            when = moment(second)
            earlier = APIKey.objects.filter(Q(last_used_at=None) | Q(last_used_at__lt=when))
            for some in chunks(key_ids):
                earlier.filter(pk__in=some).update(last_used_at=when)

    def _take_once(self, using: str) -> list[Spent]:
        """Add the first charge of each key. Returns what Redis has counted of the others."""
        (new, repeated), now = first_of_each_key(using, self._once), moment(clock.now())
        for once in new:
            self._spent += once.spent
            self._add_metered(once.metered)
        receipts = [Receipt(key=once.key, at=now) for once in new]
        Receipt.objects.using(using).bulk_create(receipts, batch_size=500)
        return repeated
