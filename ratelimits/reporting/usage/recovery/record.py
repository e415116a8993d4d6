"""What the engine may ask of SQL while Redis is down, or has lost data."""

from collections.abc import Collection, Sequence
from time import monotonic

from django.db import Error, router

from ratelimits import runtime
from ratelimits.engine import clock
from ratelimits.engine.backends.server import Unavailable
from ratelimits.engine.counters import Counter
from ratelimits.engine.outage.record import Counted, Record, Recorded
from ratelimits.models import Quota, Run
from ratelimits.reporting.usage import collection, rollup
from ratelimits.reporting.usage.batches import Charge, Contents, Estimate, is_recorded, spent_of
from ratelimits.reporting.usage.ledger import holds, posting
from ratelimits.reporting.usage.ledger.rows import rows_of
from ratelimits.reporting.usage.recovery import marks, restore
from ratelimits.reporting.usage.tallies import tallies
from ratelimits.reporting.usage.upserts import chunks
from ratelimits.scheduler import Scheduler

_RETRY_AFTER = 2.0
_MOST_WAITING = 200  # batches that a request reads; any more are stored within seconds


class SQLRecord(Record):
    def holds(self, subject: str) -> bool:
        return is_recorded(subject)

    def read(self, quotas: Sequence[Counted]) -> list[Recorded]:
        now, books = int(clock.now() * 1000), dict[str, posting.Books]()
        subjects = list({subject for _, subject in quotas if self.holds(subject)})
        try:
            for some in chunks(subjects) if _sql().worth_trying else ():
                books |= _up_to_date(some)
        except Error:
            _sql().failed_at = monotonic()
        return [_recorded(books[who], c, now) if who in books else Recorded() for c, who in quotas]

    def processes(self) -> int:
        runs = Run.objects.using(router.db_for_write(Run)).values_list("processes", flat=True)
        try:
            return runs.first() or 1
        except Exception:  # any call in an outage may ask, even where SQL is forbidden
            _sql().failed_at = monotonic()
            return 1

    def catch_up(self, subjects: Sequence[str]) -> bool:
        if Scheduler.paused:
            return False
        tallies()  # which starts the watch, and with it the restoring of everyone else
        try:
            if lost := marks.has_unrepaired_loss():
                restore.raise_quotas(subjects)
        except (Error, Unavailable):  # the watch makes up for it when they are back
            return False
        return lost

    def lowered(self, counter: Counter, subject: str, at: int) -> None:
        tallies().charges.append(Charge([(counter, subject)], [(at, 0)]))

    def doubt(self, counted: Sequence[Counted]) -> None:
        tallies().charges.append(Charge([], [], estimate=Estimate(counted, clock.now() * 1000, 0)))


def _up_to_date(subjects: Collection[str]) -> dict[str, posting.Books]:
    """With the holds, and with the batches that history has yet to take. It takes no lock.

    Those that are stored meanwhile are left out, and so never count twice.
    """
    using = router.db_for_write(Quota)
    tallies().flush()
    batches = [*collection.newest_saved(using, _MOST_WAITING), *tallies().keeper.unsaved.batches()]
    stored, held = (
        rows_of(using, subjects),
        {h.digest: h for h in holds.of(using, subjects)},
    )
    senders, known = rollup.Senders(using), _sql().unpacked
    waiting = {b.id: known.get(b.id) or rollup.unpack(b) for b in batches if senders.take(b)}
    _sql().unpacked = waiting
    once, _ = rollup.first_of_each_key(using, [x for each in waiting.values() for x in each.once])
    spent = [x for each in waiting.values() for x in each.spent]
    spent += [x for each in once for x in each.spent]
    holds.apply(held, (x for x in spent if x.held and x.subjects[0] in stored))
    estimates = holds.as_charges(hold for hold in held.values() if hold.units > 0)
    return posting.preview(using, stored, [*(x for x in spent if not x.held), *estimates])


def _recorded(books: posting.Books, counter: Counter, now: int) -> Recorded:
    """As if a call had just been posted, which applies any edit since the last one."""
    begins = books.ledger(counter).begins
    books.post(spent_of(counter, ())._replace(first=now), 0)
    own = books.ledger(counter).with_undated()
    window = (own.ends, own.share) if own.is_fixed else ()
    return Recorded(own.counting(now), begins, *window)._replace(known=True)


class _SQL:
    def __init__(self) -> None:
        self.failed_at = float("-inf")
        self.unpacked: dict[bytes, Contents] = {}  # the batches that waited at the last read

    @property
    def worth_trying(self) -> bool:
        return monotonic() - self.failed_at > _RETRY_AFTER


_sql = runtime.part(_SQL)
