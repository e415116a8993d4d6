"""Keeping a process's batches until SQL has them, and hurrying them on when Redis is in trouble."""

import logging
import threading
from collections import deque
from time import monotonic

from django.conf import settings
from django.db import Error

from ratelimits import runtime, schemas
from ratelimits.engine.backends.server import Unavailable
from ratelimits.engine.store import Store
from ratelimits.models import Run
from ratelimits.models.writing import giving_way
from ratelimits.reporting.notices import notices
from ratelimits.reporting.usage import carrying, collection
from ratelimits.reporting.usage.inbox import Batch
from ratelimits.reporting.usage.recovery import checkpoints, leftovers, marks
from ratelimits.reporting.usage.recovery.watch import Watch
from ratelimits.scheduler import Scheduler, in_test_run

logger = logging.getLogger("ratelimits")

MAX_BYTES = 16 * 2**20
SAVE_EVERY = 10.0
COLLECT_AFTER = 120.0  # without a periodic run
_TICK = 0.4
_HURRY_FOR = 3.0  # long enough for every process to notice, and for one to collect after the last
_OVERHEAD = 200  # bytes of memory for a batch


class Backlog:
    """Batches, oldest first. Past MAX_BYTES the oldest are dropped."""

    def __init__(self) -> None:
        self._batches: deque[Batch] = deque()
        self._bytes = 0
        self._lock = threading.Lock()

    def add(self, batch: Batch) -> bool:
        """False if that dropped any."""
        with self._lock:
            self._batches.append(batch)
            self._bytes += len(batch.body) + _OVERHEAD
            fits = self._bytes <= MAX_BYTES
            while self._bytes > MAX_BYTES and len(self._batches) > 1:
                self._drop_oldest()
        return fits

    @property
    def is_filling(self) -> bool:
        return self._bytes > MAX_BYTES / 16

    def batches(self) -> list[Batch]:
        with self._lock:
            return list(self._batches)

    def forget(self, up_to: int) -> None:
        with self._lock:
            while self._batches and self._batches[0].number <= up_to:
                self._drop_oldest()

    def _drop_oldest(self) -> None:
        self._bytes -= len(self._batches.popleft().body) + _OVERHEAD


class Keeper:
    def __init__(self, store: Store) -> None:
        self.unsaved = Backlog()
        self.saved_up_to = 0  # the number of a batch
        self.redis_failed = False  # set by whoever could not send a batch
        self._store, self._watch, self._was_down = store, Watch(store), False
        self._lost = False  # Redis's data, so lately that it may not be restored yet
        self._failures = 0  # of Redis, at the last look
        self._processes: int | None = None  # as last saved
        self._databases = _databases()
        self._uses_disk = not in_test_run()  # a later test's database has the same name
        self._saved_at = monotonic()
        self._save_at_once_until = self._collect_until = 0.0
        self._unchecked = True  # Redis may have lost data while no process was watching
        runtime.every(_TICK, self.tick, may_block=True)

    def keep(self, batch: Batch) -> None:
        if not self.unsaved.add(batch):
            message = "SQL has failed for so long that only Redis has the oldest tallies."
            notices().log(logging.ERROR, message)

    @giving_way()
    def tick(self) -> None:
        if _databases() != self._databases:
            return
        self._look()
        now = monotonic()
        hurried = self._unchecked or now < self._save_at_once_until
        if self._unchecked:
            self._unchecked, self._collect_until = False, max(self._collect_until, now + 2 * _TICK)
        try:
            collection.save_inbox_if_due(_TICK * 0.75)  # lapses before this one's next tick
            saved = (hurried or now - self._saved_at >= SAVE_EVERY) and self.save()
            if self.save_leftovers() or (saved and hurried):
                self._collect_until = max(self._collect_until, now + _HURRY_FOR)
            if now < self._collect_until and not schemas.was_dropped():
                if collection.collect_if_due(_TICK) and not self._was_down:
                    carrying.carry_across_plans()  # Redis missed any change made in an outage
                    carrying.carry_restored()
                self.follow_restores()
            elif saved and collection.collect_if_due(COLLECT_AFTER):
                self.follow_restores()
            self._lost = self._lost and now < self._collect_until
            self._store.refusals.all_stand = False
        except Error as error:
            self._unchecked = now < self._collect_until  # that is still owed
            self._store.refusals.all_stand = self._lost
            notices().log(logging.WARNING, "SQL failed, so history waits. %s", type(error).__name__)

    def follow_restores(self) -> None:
        """Go on collecting while a restored quota waits for late units. Raises what SQL does."""
        if checkpoints.are_settling():
            self._collect_until = max(self._collect_until, monotonic() + _HURRY_FOR)

    def _look(self) -> None:
        failures = self._store.server.failures if self._store.server else 0
        down = self.redis_failed or failures > self._failures  # however briefly
        self.redis_failed, self._failures = False, failures
        try:
            lost, evicted = self._watch.look()
        except Unavailable:
            lost, evicted, down = False, False, True
        self._lost |= lost
        turned, self._was_down = down != self._was_down, down
        until = monotonic() + _HURRY_FOR + (marks.AFTER_EVICTION_EVERY if evicted else 0)
        if lost or evicted or turned:  # an outage's shares come from what SQL has stored
            self._collect_until = max(self._collect_until, until)
        if lost or evicted or turned or down:
            self._save_at_once_until = max(self._save_at_once_until, until)

    def save(self) -> bool:
        """Whether there was anything to save. Raises what SQL does."""
        self._saved_at = monotonic()
        if (batches := self.unsaved.batches()) and schemas.was_dropped():
            self.unsaved.forget(batches[-1].number)
            return False
        if batches:
            collection.save(batches)
            self.saved_up_to = batches[-1].number
            self.unsaved.forget(self.saved_up_to)
            self._save_processes()
        return bool(batches)

    def save_leftovers(self) -> bool:
        """Whether a stopped process had left any on disk. Raises what SQL does."""
        return self._uses_disk and leftovers.save_all()

    def _save_processes(self) -> None:
        """For the shares of a process that starts during an outage."""
        count = self._store.server and self._store.server.processes
        if count and count != self._processes and Run.objects.update(processes=count):
            self._processes = count

    def close(self) -> None:
        """Also stores the batches, for a successor that has to read quotas from SQL."""
        if Scheduler.paused or _databases() != self._databases:
            return
        left = leftovers.gather(self.unsaved.batches(), self._store)
        # With no copy in Redis the disk is first, as SQL may hang until the process is killed.
        disk_first = self._uses_disk and self._store.is_down
        on_disk = disk_first and leftovers.leave(left)
        try:
            if self.save():
                collection.store_saved()
            leftovers.save_refunds(left)
        except Exception as error:  # whatever is wrong, the process goes on stopping
            logger.warning("SQL did not take this process's last tallies. %r", error)
            if self._uses_disk and not disk_first:
                leftovers.leave(left)
        else:
            if on_disk:
                leftovers.withdraw(left)


def _databases() -> list[object]:
    """A test run swaps these, and its tallies must never reach the real ones."""
    return [database.get("NAME") for database in settings.DATABASES.values()]
