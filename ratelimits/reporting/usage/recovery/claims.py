"""Giving back what a killed process held.

A process claims the holds that it alone can end: its slow calls, and its reservations that have no
ticket. While it has any, it keeps sending batches. If it falls silent they are ended, and if it
then sends another batch they are held again.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence

from django.db import router
from django.db.models import Q, QuerySet

from ratelimits.engine import clock
from ratelimits.engine.rates import HOUR
from ratelimits.models import Claim, Hold, Run, Sender
from ratelimits.models.history import moment
from ratelimits.reporting.usage.batches import Claimed, Contents, Spent
from ratelimits.reporting.usage.ledger import holds
from ratelimits.reporting.usage.recovery import marks
from ratelimits.reporting.usage.upserts import chunks, upsert

RENEW_EVERY = 5.0  # seconds
_SILENCE = 45.0
_SILENCE_WITH_NO_THREAD = 6 * HOUR  # such a process sends nothing until its next request


def longest_silence() -> float:
    """The seconds within which each living process has reported its calls, even those under way."""
    return _SILENCE_WITH_NO_THREAD if _living().filter(stalls=True).exists() else _SILENCE


def _living() -> QuerySet[Sender]:
    lately = Q(seen_at__gte=moment(clock.now() - _SILENCE))
    stalled = Q(seen_at__gte=moment(clock.now() - _SILENCE_WITH_NO_THREAD), stalls=True)
    return Sender.objects.using(router.db_for_write(Sender)).filter(lately | stalled)


def post(using: str, changes: Mapping[tuple[str, int], int]) -> None:
    """Add units, by sender and Hold.digest. Call it under Run.lock."""
    if rows := [(*which, units) for which, units in changes.items() if units]:
        upsert(using, Claim, rows, unique=["sender", "hold"], add=["units"])
        Claim.objects.filter(units=0).delete()


def end_abandoned() -> bool:
    """Call it once all waiting batches are stored. Returns whether any quota is to be repaired."""
    if not Claim.objects.exists():
        return False
    with Run.lock() as using:
        abandoned = Claim.objects.using(using).exclude(sender__in=_living().values("name"))
        by_sender = _holds_of(using, list(abandoned.filter(units__gt=0)))
        abandoned.delete()
        for sender, held in by_sender.items():
            again = [Claimed(h.counter, h.subjects[0], h.first, h.units[0]) for h in held]
            doubts = [each._replace(units=[0]) for each in held]  # it may have refunded meanwhile
            comeback = Contents((), [*held, *doubts], {}, claims=again).pack()
            Sender.objects.filter(name=sender).update(comeback=comeback)
        ends = [_unused(each) for held in by_sender.values() for each in held]
        holds.post(using, ends)
        marks.doubt(using, ends)
        marks.note_lowered(using, ends)
    return bool(ends)


def _holds_of(using: str, claims: Sequence[Claim]) -> dict[str, list[Spent]]:
    """What each sender has claimed, as estimates that Redis has yet to be given."""
    found = defaultdict(list)
    for some in chunks(claims):
        stored = Hold.objects.using(using).filter(units__gt=0)
        held = stored.in_bulk([claim.hold for claim in some], field_name="digest")
        for claim in (claim for claim in some if claim.hold in held):
            (whole,) = holds.as_charges([held[claim.hold]])
            found[claim.sender].append(whole._replace(units=[min(claim.units, whole.units[0])]))
    return found


def _unused(held: Spent) -> Spent:
    """Its end."""
    return held._replace(units=[-held.units[0]], unused=held.units[0], told=int(clock.now() * 1000))
