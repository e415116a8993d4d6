"""Noting how far a restored quota is ahead of its ledger.

The ledger lags, so a quota that is raised to it still lacks the calls that were on their way. A
checkpoint holds Redis's lead over the ledger at one instant, and `late.py` works out from it which
of those calls Redis lacks.
"""

from collections.abc import Collection, Iterable
from typing import NamedTuple

from django.db import router
from django.db.models import QuerySet

from ratelimits.engine import clock
from ratelimits.engine.budget import Budget
from ratelimits.engine.protocol import PEEK
from ratelimits.engine.store import store
from ratelimits.models import Checkpoint, Quota
from ratelimits.reporting.usage.ledger import Ledger
from ratelimits.reporting.usage.ledger.rows import counter_of, credit_places, place
from ratelimits.reporting.usage.meters import CLOSES_AFTER
from ratelimits.reporting.usage.upserts import chunks, upsert

LASTS = CLOSES_AFTER * 1000  # milliseconds: as long as a call may take to be tallied
ARRIVE_WITHIN = 2000  # all but slow calls
_HURRIED = 20_000  # after a restore; later, the periodic run finishes it
_COLUMNS = (
    "counter",
    "begun_at",
    "restored_at",
    "matched_ledger",
    "read_at",
    "lead",
    "in_doubt",
    "covered_at",
)


class Repaired(NamedTuple):
    """What a repair did to one quota or credit."""

    row: Quota
    at: int  # by Redis's clock
    used: int  # in Redis, afterwards
    was_restored: bool  # it was raised or rebuilt
    was_owed: bool
    matched_ledger: bool  # as in Checkpoint
    inherited: int  # of `used`: what it was given of the holds on other limits of its family


def current(using: str) -> QuerySet[Checkpoint]:
    return Checkpoint.objects.using(using).filter(restored_at__gt=clock.now() * 1000 - LASTS)


def of(using: str, places: Iterable[int | None]) -> dict[int | None, Checkpoint]:
    """The current ones of these quotas, by digest."""
    found: dict[int | None, Checkpoint] = {}
    for some in chunks(list(set(places))):
        found |= current(using).in_bulk(some, field_name="digest")
    return found


def are_settling() -> bool:
    """Whether late units are still due for a recent restore."""
    now, points = clock.now() * 1000, current(router.db_for_write(Checkpoint))
    recent = points.filter(restored_at__gt=now - _HURRIED)
    return recent.filter(read_at__gt=settled_by()).exists()


def settled_by() -> float:
    """A lead that was read before this has had all its late units, but for slow calls."""
    return clock.now() * 1000 - 1.5 * ARRIVE_WITHIN


def prune() -> None:
    Checkpoint.objects.filter(restored_at__lte=clock.now() * 1000 - LASTS).delete()


def take(using: str, repairs: Collection[Repaired], lost_at: float) -> None:
    """Of the quotas that need one. Call it under the repair's own Run.lock. Raises Unavailable."""
    by_place = {each.row.digest: each for each in repairs}
    known, points = of(using, by_place), []
    for quota in (each for each in repairs if not counter_of(each.row.counter).credit):
        credits = [by_place[digest] for digest in credit_places(quota.row) if digest in by_place]
        if point := _due(quota, credits, known.get(quota.row.digest), lost_at):
            point.counter, point.in_doubt = quota.row.counter, False
            point.read_at, point.lead = _read_lead(quota, [each.row for each in credits])
            points.append(point)
    write(using, points)


def _due(
    quota: Repaired, credits: Collection[Repaired], last: Checkpoint | None, lost_at: float
) -> Checkpoint | None:
    """A new one after a restore, or the last one if its lead is to be read again."""
    row, parts = quota.row, (quota, *credits)
    is_first = not last or last.restored_at < lost_at
    is_restored = any(part.was_restored for part in parts)
    if is_restored or (is_first and (quota.was_owed or _may_hide_loss(row, lost_at, quota.at))):
        return Checkpoint(
            digest=place(counter_of(row.counter), row.subject),
            begun_at=quota.at,
            restored_at=max(part.at for part in parts),
            matched_ledger=is_restored and all(part.matched_ledger for part in parts),
            covered_at=last.covered_at if last else 0,
        )
    is_stale = last and last.in_doubt and quota.at - last.read_at >= ARRIVE_WITHIN
    return last if quota.was_owed or is_stale else None


def _may_hide_loss(row: Quota, lost_at: float, now: int) -> bool:
    """Calls on their way can make up for what Redis lost, so that the repair adds nothing."""
    return now - lost_at < LASTS and Ledger.of(row).latest > lost_at - 60_000


def _read_lead(repaired: Repaired, credits: Iterable[Quota]) -> tuple[int, int]:
    """Redis's time, and how many more units it then has than the quota's and credits' ledgers.

    Another limit's holds are left out, since their ends never come off this lead.
    """
    row, at, used, *_ = repaired
    ledgers = [Ledger.of(each) for each in (row, *credits)]
    if ledgers[0].counter.credits:  # all at one instant, since either may pay for a call
        seen = store().amend(Budget.apart(ledgers[0].in_redis), row.subject, PEEK)
        at, used = int(seen.at), sum(each.used for each in (seen.readings[0], *seen.credits))
    return at, max(used - repaired.inherited - sum(ledger.used(at) for ledger in ledgers), 0)


def write(using: str, points: Iterable[Checkpoint]) -> None:
    rows = [[point.digest, *(getattr(point, name) for name in _COLUMNS)] for point in points]
    upsert(using, Checkpoint, rows, unique=["digest"], replace=_COLUMNS)
