"""Storing the batches that wait in SQL and in Redis, and then repairing quotas.

The periodic run does it. So does any process, when that run does not come or Redis is in trouble.
"""

import contextlib
import logging
import time
from collections.abc import Iterable, Iterator
from itertools import islice

from django.db import router, transaction

from ratelimits import schemas
from ratelimits.engine import clock
from ratelimits.engine.backends.server import Unavailable
from ratelimits.engine.store import store
from ratelimits.models import Run, SavedBatch
from ratelimits.reporting.notices import notices
from ratelimits.reporting.usage import meters, rollup
from ratelimits.reporting.usage.inbox import PAGE, Batch, Inbox
from ratelimits.reporting.usage.recovery import marks, owed, restore
from ratelimits.reporting.usage.upserts import chunks

_MAX_ROUNDS = 10  # of rollup.MAX_ROWS; then alerts get their turn
_MAX_SAVED = 20_000  # batches in one round


def save(batches: Iterable[Batch]) -> None:
    """Make batches safe in SQL, without Run.lock. Saving one twice does no harm."""
    if rows := [SavedBatch(**batch._asdict()) for batch in batches]:
        with transaction.atomic(router.db_for_write(SavedBatch)):  # see `giving_way`
            SavedBatch.objects.bulk_create(rows, batch_size=200)


def save_inbox_if_due(seconds: float) -> None:
    """Unless some process has begun to in the last `seconds`."""
    with contextlib.suppress(Unavailable):
        if Inbox(store()).claim(seconds) and not schemas.was_dropped():
            _save_inbox()


def _save_inbox() -> bool:
    """Move every process's batches from Redis to SQL. False if some are left."""
    inbox = Inbox(store())
    with contextlib.suppress(Unavailable):  # their senders save them instead
        for _ in range(_MAX_SAVED // PAGE):
            save(batches := list(islice(inbox.read(), PAGE)))
            inbox.remove([batch.id for batch in batches])
            if len(batches) < PAGE:
                return True
        return False
    return True


def collect_if_due(seconds: float) -> bool:
    """Unless some process has begun to in the last `seconds`. Returns whether it did."""
    now = time.time()
    due = Run.objects.exclude(collected_at__range=(now - seconds, now + seconds))
    if is_due := bool(due.update(collected_at=now)) or not Run.objects.exists():
        collect()
    return is_due


def collect() -> bool:
    """Returns whether it stored every batch that was waiting."""
    began, server = clock.now(), store().server
    with Run.lock():
        Run.objects.update(collected_at=time.time())
    if is_complete := all([_save_inbox(), store_saved()]):
        meters.close(began)
    with _unless_redis_fails():
        try:
            marks.check_for_loss()
            owed.charge()
        except Unavailable:
            if server and server.sharded:  # its other nodes may be well
                restore.repair()
            raise
        if restore.repair(began if is_complete else 0):
            marks.check_for_loss()  # so that a rollback to before the repairs shows as one
    return is_complete


def store_waiting() -> None:
    """For a caller who needs fresh sums. Redis keeps its batches, in case that rolls back."""
    with _unless_redis_fails():
        rollup.store_batches(Inbox(store()).read())
    store_saved()


def store_saved() -> bool:
    """It needs no Redis. False if some batches are left for the next time."""
    for _ in range(_MAX_ROUNDS):
        taken: list[int] = []
        with Run.lock() as using:
            finished = rollup.store_batches(_saved(using, taken))
            for some in chunks(taken):
                SavedBatch.objects.filter(pk__in=some).delete()
        if finished and len(taken) < _MAX_SAVED:
            return True
    return False


def newest_saved(using: str, most: int) -> list[Batch]:
    rows = SavedBatch.objects.using(using).order_by("-pk").values_list(*Batch._fields)
    return [Batch(sender, number, bytes(body)) for sender, number, body in rows[:most]]


def _saved(using: str, taken: list[int]) -> Iterator[Batch]:
    rows = SavedBatch.objects.using(using).order_by("pk")
    for some in chunks(list(rows.values_list("pk", flat=True)[:_MAX_SAVED])):
        for pk, sender, number, body in rows.filter(pk__in=some).values_list("pk", *Batch._fields):
            taken.append(pk)
            yield Batch(sender, number, bytes(body))


@contextlib.contextmanager
def _unless_redis_fails() -> Iterator[None]:
    try:
        yield
    except Unavailable as failure:
        notices().log(logging.WARNING, "Redis failed, so quotas wait for it. %s", str(failure))
