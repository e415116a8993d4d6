"""Keeping each process's policy current.

An edit writes a Change row and, on commit, puts a new policy version in Redis. Each process watches
that and then reads the recent Change rows; with no Redis, it reads them every second. A version
can be lost, to a failover or a flush, so a process in use also reads them every few seconds.
Whatever bypassed signals is caught when the snapshot and the callers are read again anyway.
"""

import contextlib
import secrets
import time
import weakref
from collections.abc import Iterable
from datetime import timedelta
from typing import Any

from django.core.exceptions import SynchronousOnlyOperation
from django.db import connections, transaction
from django.utils import timezone

from ratelimits import runtime, schemas
from ratelimits.conf import conf
from ratelimits.engine import io
from ratelimits.engine.backends.server import Unavailable
from ratelimits.engine.store import store
from ratelimits.models import Change
from ratelimits.policy.cache import Edit, Policy, SQLUnavailable, database
from ratelimits.policy.cache.backup import Backup
from ratelimits.policy.cache.directory import FRESH_FOR, REFRESH_AHEAD
from ratelimits.policy.cache.tableless import SwitchedOff, Tableless
from ratelimits.policy.snapshot import Snapshot

_LISTEN_EVERY = 0.5
_POLL_EVERY = 0.9
_CHECK_EVERY = 8.0
_SLACK = timedelta(seconds=30)  # for clock skew, and transactions that commit out of order
_VERSION_LIFETIME_MS = 86_400_000


class Draft:
    """Edits that one transaction has not committed. Only that transaction sees them.

    Django's list of commit hooks holds the one strong reference, so a rollback ends it.
    """

    def __init__(self, connection: Any) -> None:
        self.connection, self.savepoints = connection, list(connection.savepoint_ids)
        self.schema = schemas.home()
        self.changes: list[Change] = []
        self.policy: Policy | None = None

    def __call__(self) -> None:
        _discard(weakref.ref(self))
        with schemas.inside(self.schema):  # the transaction may have moved on to another
            if self.changes[0].at < timezone.now() - _SLACK / 3:  # or others would overlook them
                ids = [change.pk for change in self.changes]
                for start in range(0, len(ids), 500):
                    Change.objects.filter(pk__in=ids[start : start + 500]).update(at=timezone.now())
            listener().announce(self.changes)


# Not a part of the runtime, since an open transaction outlasts a change of settings.
drafts: list[weakref.ref[Draft]] = []


def _own_drafts() -> list[Draft]:
    """This transaction's, one for each savepoint, the latest last."""
    here = connections[database()], schemas.home()
    return [d for ref in drafts[:] if (d := ref()) and (d.connection, d.schema) == here]


def _edits(changes: Iterable[Change]) -> list[Edit]:
    return [Edit(change.kind, change.object_id, change.account_id) for change in changes]


def _discard(ref: weakref.ref[Draft]) -> None:
    with contextlib.suppress(ValueError):
        drafts.remove(ref)


def publish(change: Change) -> None:
    """Tell every process of a saved change, once it is committed."""
    connection = connections[database()]
    if not connection.in_atomic_block:
        listener().announce([change])
        return
    draft = next(reversed(_own_drafts()), None)
    if draft is None or draft.savepoints != connection.savepoint_ids:
        draft = Draft(connection)
        drafts.append(weakref.ref(draft, _discard))
        transaction.on_commit(draft, database())
    draft.changes.append(change)
    draft.policy = None


def policy() -> Policy:
    """The process's policy or, inside a transaction that has edited it, that transaction's."""
    if not (drafts and (own := _own_drafts())):
        return listener().policy
    edits = (edit for draft in own for edit in _edits(draft.changes))
    own[-1].policy = known = own[-1].policy or listener().policy.with_edits(edits)
    return known


async def current(aio: bool) -> tuple[Policy, Snapshot]:
    """With no SQL and no thread hop, when warm."""
    known = await io.blocking(aio, policy) if drafts else listener().policy
    return known, known.ready() or await io.blocking(aio, known.reload)


class Listener:
    def __init__(self) -> None:
        usual = Policy if conf().ENABLED else SwitchedOff
        self.policy = usual() if schemas.has_tables() else Tableless()
        self._store = store() if conf().ENABLED and conf().CACHE else None
        self._policy_version: object = None
        self._backup = self._store and Backup(self._store)
        self._unpublished: set[str] = set()  # the kinds of edit that Redis has yet to hear of
        self._backed_up: object = None
        self._seen: set[int] = set()
        self._read_at = timezone.now()
        self._polled = self._last_used = self._unheard = float("-inf")
        runtime.every(_LISTEN_EVERY, self._in_background, may_block=True)

    def announce(self, changes: list[Change]) -> None:
        """This process has committed these. It sees them at once, and tells the others."""
        policy = self.policy
        policy.apply(_edits(changes))
        self._seen.update(change.pk for change in changes)
        self._unpublished |= {change.kind for change in changes}
        self._publish_version()
        if policy.edited and (policy.used or time.monotonic() - self._last_used < _CHECK_EVERY):
            policy.reload()  # so that no request has to
        if policy.edited:
            policy.fresh_until = 0

    def _publish_version(self) -> None:
        if self._store and self._backup and self._unpublished:
            kinds, self._unpublished = self._unpublished, set()
            try:
                self._backup.discard(kinds.intersection(self.policy.tables))
                version = self._store.key("policy")
                self._store.command(
                    "SET", version, secrets.token_hex(8), "PX", _VERSION_LIFETIME_MS
                )
            except Unavailable:
                self._unpublished |= kinds

    def _in_background(self) -> None:
        connection = connections[database()]
        self.policy.listening_since = time.monotonic()
        try:
            # No other process can edit an in-memory database, and a second reader would lock it.
            if not getattr(connection, "is_in_memory_db", bool)():
                self.listen()
        except SynchronousOnlyOperation:
            pass  # gunicorn's master under gevent: its event loop shares this thread
        finally:
            self.policy.listening_since = float("inf")

    def listen(self) -> None:
        policy, now = self.policy, time.monotonic()
        self._publish_version()
        if policy.used:
            policy.used, self._last_used = False, now
        if self._last_used == float("-inf"):  # it holds nothing yet
            self._seen, self._read_at = set(), timezone.now()
            return
        # An idle process listens too: what it holds is stale, but serves if SQL then fails.
        # What it read as it fell idle stays fresh for as long again.
        idle = now - self._last_used
        in_use, is_fresh = idle <= FRESH_FOR, idle <= 2 * FRESH_FOR
        try:
            version = self._read_version()
            if version is Unavailable:
                self._unheard = now
            # Just after an outage, the process that edits may not have found Redis again.
            deaf = now - self._unheard < _CHECK_EVERY
            every = _POLL_EVERY if deaf and is_fresh else _CHECK_EVERY
            due = now - self._polled > every and (deaf or is_fresh)
            if due or version != self._policy_version:
                policy.sql.query(self._catch_up)
                self._policy_version, self._polled = version, now
            if policy.edited or (in_use and policy.read_until - now < REFRESH_AHEAD):
                policy.reload(ahead=REFRESH_AHEAD)  # while requests go on with what there is
            self._back_up()
            if not in_use:
                return
            for directory in policy.directories:
                for batch in directory.due():
                    policy.sql.query(directory.load, batch)
        except SQLUnavailable:
            self._back_up(sql_failed=True)

    def _back_up(self, sql_failed: bool = False) -> None:
        """After each look at the changes, which is also when a copy may have been discarded."""
        policy, state = self.policy, (self._polled, self.policy.tables)
        current = policy.read_until and not policy.edited  # and read from SQL, not from the copy
        if not (self._backup and current):
            return
        with contextlib.suppress(Unavailable):
            if sql_failed:
                self._backup.replace_older(policy.tables, self._read_at.timestamp())
            elif state != self._backed_up:
                self._backup.save(policy.tables, self._read_at.timestamp())
                self._backed_up = state

    def _read_version(self) -> object:
        server = self._store and self._store.server
        if not (self._store and server) or server.down_since:
            return Unavailable
        try:
            return self._store.command("GET", self._store.key("policy"))
        except Unavailable:
            return Unavailable

    def _catch_up(self, using: str) -> None:
        started = timezone.now()
        recent = Change.objects.using(using).filter(at__gte=self._read_at - _SLACK).order_by()
        recent = recent.exclude(kind="account", action="moved")  # in bulk, under one "accounts" row
        rows = {
            row[0]: row[1:] for row in recent.values_list("pk", "kind", "object_id", "account_id")
        }
        self.policy.apply(Edit(*row) for pk, row in rows.items() if pk not in self._seen)
        self._seen, self._read_at = set(rows), started

    def close(self) -> None:
        self._publish_version()


listener = runtime.part(Listener)
