"""SQLite fails a transaction that has read and then writes, if another is writing just then."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

from django.db import OperationalError, connections, router, transaction

from ratelimits.models.changes import Change


@contextmanager
def writing(using: str) -> Iterator[None]:
    """Such a transaction of ours. It starts with a write of no row, and so waits its turn."""
    must_lock = connections[using].vendor == "sqlite" and not connections[using].in_atomic_block
    with transaction.atomic(using):
        if must_lock:
            Change.objects.using(using).filter(pk=0).update(author="")
        yield


@contextmanager
def giving_way() -> Iterator[None]:
    """For background work, which must fail no such transaction of the site's."""
    connection = connections[router.db_for_write(Change)]
    mode = connection.settings_dict["OPTIONS"].get("transaction_mode")  # with one, the site's wait
    at_risk = connection.vendor == "sqlite" and not mode
    with connection.execute_wrapper(_when_free) if at_risk else nullcontext():
        yield


def _when_free(execute: Callable[..., Any], sql: str, *rest: Any) -> Any:
    """Take the whole database once nobody is in it, and hold no lock while waiting for that."""
    connection = rest[-1]["connection"]
    sqlite = connection.connection
    if sqlite.in_transaction:
        return execute(sql, *rest)
    # A lone write would hold a lock until its commit failed. One that returns rows cannot be
    # committed before they are read, so its caller must begin a transaction.
    if sql.startswith(("INSERT", "UPDATE", "DELETE")) and " RETURNING " not in sql:
        with transaction.atomic(connection.alias):
            return execute(sql, *rest)
    (timeout_ms,) = sqlite.execute("PRAGMA busy_timeout").fetchone()
    deadline, pause = time.monotonic() + timeout_ms / 1000, 0.02
    sqlite.execute("PRAGMA busy_timeout = 0")
    try:
        while True:
            try:
                return execute("BEGIN EXCLUSIVE" if sql == "BEGIN" else sql, *rest)
            except OperationalError as error:
                if str(error) != "database is locked" or time.monotonic() > deadline:
                    raise
            time.sleep(pause)
            pause = min(2 * pause, 0.16)  # each try holds a lock for an instant, so they thin out
    finally:
        sqlite.execute(f"PRAGMA busy_timeout = {timeout_ms}")
