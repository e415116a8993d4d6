"""The windows of accounts' quotas that are over. Late usage is paid for as it would have been."""

from collections import defaultdict
from datetime import datetime, timedelta

from django.db.models import F, QuerySet

from ratelimits.engine.counters import Counter
from ratelimits.models import PastTerms, PastWindow
from ratelimits.reporting.usage.ledger import Ledger, Window, window_at
from ratelimits.reporting.usage.ledger.rows import place
from ratelimits.reporting.usage.upserts import upsert
from ratelimits.subjects import Kind


def left_calendars(now: datetime) -> QuerySet[PastTerms]:
    """Of accounts whose window may be a short one, after a new billing day or time zone."""
    return PastTerms.objects.filter(until__gt=now - timedelta(days=62)).exclude(
        billing_day=F("account__billing_day"), time_zone=F("account__time_zone")
    )


class PastWindows:
    """What one transaction reads and adds."""

    def __init__(self, using: str) -> None:
        self._using = using
        self._changed: dict[int, list[Window]] = defaultdict(list)  # by Quota.digest

    def keep(self, subject: str, ledger: Ledger) -> None:
        """Take the windows that a ledger has left behind."""
        if ledger.ended and Kind.ACCOUNT.holds(subject):
            self._changed[place(ledger.counter, subject)] += ledger.ended
        ledger.ended = []

    def add(self, subject: str, ledger: Ledger, counter: Counter, at: int, units: int) -> int:
        """For use from before the ledger begins. Returns how many of the units did not fit then."""
        self.keep(subject, ledger)
        digest = place(counter, subject)
        changed = self._changed[digest]
        window = next((w for w in changed if w.starts <= at < w.ends), None)
        if window is None:
            window = self._stored(digest, at) or self._unused(digest, counter, at, ledger.begins)
            changed.append(window)
        left = max(max(window.amount, counter.rate.capacity) - window.taken, 0)
        window.taken += min(units, left)
        return max(units - left, 0)

    def _stored(self, digest: int, at: int) -> Window | None:
        rows = PastWindow.objects.using(self._using).filter(
            digest=digest, starts__lte=at, ends__gt=at
        )
        row = rows.values_list("starts", "ends", "amount", "taken").first()
        return Window(*row) if row else None

    def _unused(self, digest: int, counter: Counter, at: int, ends_by: int) -> Window:
        """One that had no other use. It starts after any reset that came before."""
        starts, ends = window_at(counter, at)
        stored = PastWindow.objects.using(self._using).filter(digest=digest, ends__gt=starts)
        others = [*stored.values_list("ends", flat=True), *(w.ends for w in self._changed[digest])]
        starts = max([starts, *(end for end in others if end <= at)])
        return Window(starts, min(ends, ends_by), counter.rate.capacity, 0)

    def write(self) -> None:
        rows = {
            (digest, w.starts): (digest, w.starts, w.ends, w.amount, w.taken)
            for digest, windows in self._changed.items()
            for w in windows
        }
        columns = {"unique": ["digest", "starts"], "replace": ["ends", "amount", "taken"]}
        upsert(self._using, PastWindow, list(rows.values()), **columns)
