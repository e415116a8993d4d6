"""Open reservations and slow calls. No ledger has them, but a Redis that loses them gets them."""

import json
from collections import defaultdict
from collections.abc import Collection, Iterable
from copy import copy
from typing import NamedTuple

from django.db.models import QuerySet

from ratelimits.engine import clock
from ratelimits.engine.counters import Counter
from ratelimits.engine.outage.record import Family, family_of
from ratelimits.models import Hold
from ratelimits.models.history import digest
from ratelimits.reporting.usage.batches import Spent
from ratelimits.reporting.usage.ledger import Ledger, posting, window_at
from ratelimits.reporting.usage.ledger.rows import BySubject, counter_of, place
from ratelimits.reporting.usage.upserts import chunks, upsert

_COLUMNS = ("subject", "quota", "at", "units", "placed")


class End(NamedTuple):
    """An estimate that was settled or released."""

    spent: Spent
    placed: int  # as its Hold had it
    missed: bool  # by Redis, or a restore may have undone it


def of(using: str, subjects: Collection[str]) -> QuerySet[Hold]:
    return Hold.objects.using(using).filter(subject__in=subjects, units__gt=0)


def as_charges(holds: Iterable[Hold]) -> list[Spent]:
    charges = []
    for hold in holds:
        counter, beside = json.loads(hold.quota)
        charge = Spent("", "", counter, [hold.subject], [hold.units], hold.at, beside)
        charges.append(charge._replace(held=True))
    return charges


def preview(using: str, stored: BySubject, holds: Iterable[Hold]) -> dict[str, posting.Books]:
    """The books of the subjects in `stored`, as if their holds were charges."""
    copies = {subject: [copy(row) for row in rows] for subject, rows in stored.items()}
    return posting.preview(using, copies, as_charges(h for h in holds if h.subject in stored))


def apply(holds: dict[int, Hold], changes: Iterable[Spent]) -> list[End]:
    """Add estimates to these holds, by digest, and take them off."""
    ends = []
    for change in sorted(changes, key=lambda change: -change.units[0]):
        (subject,), (units,) = change.subjects, change.units
        name, quota = _digest(change), json.dumps([change.counter, change.beside])
        placed = change.first if change.told else 0
        new = Hold(digest=name, subject=subject, quota=quota, at=change.first, placed=placed)
        hold = holds.setdefault(name, new)
        hold.units += units
        if units <= 0:
            missed = change.told < max(hold.placed, 0 if change.owed else change.first)
            may_lack = hold.placed <= Hold.IN_DOUBT and not change.owed
            ends.append(End(change, hold.placed, missed or may_lack or is_stranded(change)))
    return ends


def is_stranded(end: Spent) -> bool:
    """Whether Redis did not find units that still count, because credits have them."""
    quota = counter_of(end.counter)
    if not (end.kept and quota.credits):
        return False
    if Ledger(quota).is_fixed:
        return end.told < window_at(quota, end.first)[1]
    return end.told < end.first + quota.rate.period * 1000


def post(using: str, changes: Collection[Spent]) -> list[End]:
    """Call it under Run.lock."""
    rows, holds = Hold.objects.using(using), dict[int, Hold]()
    for some in chunks([_digest(change) for change in changes]):
        holds |= rows.in_bulk(some, field_name="digest")
    ends = apply(holds, changes)
    for some in chunks([hold.pk for hold in holds.values() if hold.pk and not hold.units]):
        rows.filter(pk__in=some).delete()
    kept = [[n, *(getattr(hold, c) for c in _COLUMNS)] for n, hold in holds.items() if hold.units]
    upsert(using, Hold, kept, unique=["digest"], replace=_COLUMNS)
    return ends


def note_placed(holds: Iterable[Hold], redis_time: int = 0) -> int:
    """Returns how many. Redis's clock may be ahead."""
    ids, now = [hold.pk for hold in holds], max(int(clock.now() * 1000), redis_time)
    return sum(Hold.objects.filter(pk__in=some).update(placed=now) for some in chunks(ids))


def by_family(holds: Iterable[Hold]) -> dict[Family, int]:
    """The units. An estimate counts once, though each quota of its family has a Hold."""
    estimates = {(family_of((quota_of(h), h.subject)), h.at): h.units for h in holds}
    totals: dict[Family, int] = defaultdict(int)
    for (family, _), units in estimates.items():
        totals[family] += units
    return totals


def quota_of(hold: Hold) -> Counter:
    return counter_of(json.loads(hold.quota)[0])


def place_of(hold: Hold) -> int:
    return place(quota_of(hold), hold.subject)


def digest_of(counter: str, subject: str, at: int) -> int:
    """Hold.digest."""
    return digest(place(counter_of(counter), subject), at)


def _digest(change: Spent) -> int:
    return digest_of(change.counter, change.subjects[0], change.first)
