"""What the engine may ask of SQL while Redis is down, or has lost data."""

import copy
from collections import defaultdict
from collections.abc import Sequence
from time import monotonic

from django.db import Error, router

from ratelimits import runtime
from ratelimits.engine import clock
from ratelimits.engine.backends.server import Unavailable
from ratelimits.engine.counters import Counter
from ratelimits.engine.outage import Counted, Record, Recorded
from ratelimits.models import Quota, Run
from ratelimits.reporting.usage.batches import Charge, is_recorded
from ratelimits.reporting.usage.ledger import Ledger
from ratelimits.reporting.usage.recovery import restore
from ratelimits.reporting.usage.tallies import tallies
from ratelimits.reporting.usage.upserts import chunks
from ratelimits.scheduler import Scheduler

_RETRY_AFTER = 2.0


class SQLRecord(Record):
    def holds(self, subject: str) -> bool:
        return is_recorded(subject)

    def read(self, quotas: Sequence[Counted]) -> list[Recorded]:
        ledgers: dict[str, list[Ledger]] = defaultdict(list)
        subjects = list({subject for _, subject in quotas if self.holds(subject)})
        rows = Quota.objects.using(router.db_for_write(Quota)).exclude(digest=None)
        try:
            for some in chunks(subjects) if _sql().worth_trying else ():
                for row in rows.filter(subject__in=some):
                    ledgers[row.subject].append(Ledger.of(row))
        except Error:
            _sql().failed_at = monotonic()
        return [_recorded(counter, ledgers[subject]) for counter, subject in quotas]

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
            if lost := restore.has_unnoticed_loss():
                restore.raise_quotas(subjects)
        except (Error, Unavailable):  # the watch makes up for it when they are back
            return False
        return lost

    def lowered(self, counter: Counter, subject: str) -> None:
        tallies().charges.append(Charge([(counter, subject)], [(clock.now() * 1000, 0)]))


def _recorded(counter: Counter, ledgers: Sequence[Ledger]) -> Recorded:
    """As if a call had just been posted, which applies any edit since the last one."""
    now, kin = int(clock.now() * 1000), [x for x in ledgers if x.counter.group == counter.group]
    own = copy.deepcopy(next((x for x in kin if x.counter.id == counter.id), Ledger(counter)))
    is_new, begins = now >= own.ends, own.begins
    own.add(counter, now, 0)
    if is_new and counter.carries:
        others = (x for x in kin if x.counter.id != counter.id)
        own.take_over((x for x in others if x.counter.family == counter.family), now)
    return Recorded(own.used(now) + round(counter.rate.amount * own.withheld), begins)


class _SQL:
    failed_at = float("-inf")

    @property
    def worth_trying(self) -> bool:
        return monotonic() - self.failed_at > _RETRY_AFTER


_sql = runtime.part(_SQL)
