"""Giving back what a killed process held.

A process claims the holds that it alone can end: its slow calls, and its reservations that have no
ticket. While it has any, it keeps sending batches.
"""

from collections.abc import Mapping
from datetime import timedelta

from ratelimits.engine import clock
from ratelimits.engine.rates import HOUR
from ratelimits.models import Claim, Hold, Run, Sender
from ratelimits.reporting.usage.ledger import holds
from ratelimits.reporting.usage.recovery import marks
from ratelimits.reporting.usage.upserts import chunks, upsert

RENEW_EVERY = 5.0  # seconds
_SILENCE = 25.0  # so that one periodic run can act on what the last one found
_SILENCE_WITH_NO_THREAD = 6 * HOUR  # such a process sends nothing until its next request


def longest_silence(using: str) -> float:
    """The seconds within which each living process has reported its calls, even those under way."""
    stalled_at = Run.objects.using(using).get().stalled_at
    has_stalls = clock.now() - stalled_at < _SILENCE_WITH_NO_THREAD
    return _SILENCE_WITH_NO_THREAD if has_stalls else _SILENCE


def post(using: str, changes: Mapping[tuple[str, int], int]) -> None:
    """Add units, by sender and Hold.digest. Call it under Run.lock."""
    if rows := [(*which, units) for which, units in changes.items() if units]:
        upsert(using, Claim, rows, unique=["sender", "hold"], add=["units"])
        Claim.objects.filter(units=0).delete()


def end_abandoned() -> bool:
    """Call it once all waiting batches are stored. Returns whether any quota is to be repaired.

    The last run must have found the silence too, or an outage of SQL could pass for one.
    """
    if not (Claim.objects.exists() and (last_run := Run.last_finished())):
        return False
    with Run.lock() as using:
        since = last_run - timedelta(seconds=longest_silence(using))
        living = Sender.objects.filter(seen_at__gte=since).values("name")
        abandoned, ends = Claim.objects.using(using).exclude(sender__in=living), []
        for some in chunks(list(abandoned.filter(units__gt=0))):
            held = Hold.objects.using(using).in_bulk([c.hold for c in some], field_name="digest")
            ends += [holds.end_of(held[c.hold], c.units) for c in some if c.hold in held]
        abandoned.delete()
        holds.post(using, ends)
        marks.doubt(using, ends)
        marks.note_lowered(using, ends)
    return bool(ends)
