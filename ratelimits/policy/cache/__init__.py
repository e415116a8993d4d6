"""One process's view of the policy: the snapshot, the rules and the callers that it has seen."""

import contextlib
import copy
import logging
import threading
import time
from collections.abc import Iterable
from functools import partial
from typing import Any, NamedTuple

from django.views.decorators.debug import sensitive_variables

from ratelimits.engine.backends.server import Unavailable
from ratelimits.engine.store import store
from ratelimits.models import tokens
from ratelimits.policy import callers
from ratelimits.policy.cache.backup import Backup
from ratelimits.policy.cache.directory import FRESH_FOR, Directory
from ratelimits.policy.cache.guesses import Guesses
from ratelimits.policy.cache.sql import RETRY_AFTER, SQL, SQLUnavailable, database
from ratelimits.policy.cache.tables import EMPTY, Tables, read_all, read_edited
from ratelimits.policy.cache.unmigrated import Unmigrated, read_unmigrated
from ratelimits.policy.callers import Caller
from ratelimits.policy.snapshot import Rows, Snapshot
from ratelimits.subjects import Kind

__all__ = ["Edit", "Policy", "SQLUnavailable", "database"]

logger = logging.getLogger("ratelimits")

_WAIT_FOR_RELOAD = 1.0
_QUICK = 0.05
# Seconds for which the background read may hang and be taken to mean that SQL does. Past them it
# may be just that one connection, and keys must not go unchecked for ever.
_HUNG = (1.0, 300.0)


class Edit(NamedTuple):
    """What a Change row says was edited. A membership's `object_id` is its user's."""

    kind: str
    object_id: str
    account_id: int | None


class Policy:
    def __init__(self) -> None:
        self.snapshot = Snapshot(Rows(), missing=True)
        self.keys = Directory(callers.read_keys)
        self.users = Directory(callers.read_users)
        self.accounts = Directory(callers.read_accounts)
        self.applications = Directory(callers.read_applications)
        self.directories = (self.keys, self.users, self.accounts, self.applications)
        self.sql = SQL()
        self.tables = EMPTY  # what the snapshot and the rules were made from
        self.edited: list[tuple[str, int]] = []  # rows of those tables that are out of date
        self.read_until = 0.0  # when the tables are due to be read whole, for edits with no signal
        self.fresh_until = 0.0  # until when a request may use them with no query
        self.used = False
        self.listening_since = float("inf")  # while the background job is at work
        self._reloading = threading.Lock()
        self._reload_began = float("-inf")
        self.guesses = Guesses(self.sql)
        self._unmigrated: Unmigrated | None = None  # until `migrate` has run

    def with_edits(self, edits: Iterable[Edit]) -> "Policy":
        """A copy for a transaction that has not committed these, sharing all that they spare."""
        own = Policy()
        own.edited, own.read_until = self.edited[:], self.read_until
        own.tables, own.snapshot = self.tables, copy.copy(self.snapshot)
        own.apply(edits)
        return own

    def broken_rows(self) -> list[str]:
        """A sentence for each row that was written past `save()`, and cannot be enforced."""
        rows = self.current().rows
        rules = [rule.row for rule in self.snapshot.rules.compiled if rule.broken]
        suspects = (*rows.limits, *rows.endpoints, *rows.controls, *rules)
        return [problem for row in suspects if (problem := copy.copy(row).problem())]

    def ready(self) -> Snapshot | None:
        """The snapshot, unless it is due to be read again."""
        self.used = True
        return self.snapshot if time.monotonic() < self.fresh_until else None

    def current(self) -> Snapshot:
        return self.ready() or self.reload()

    def reload(self, ahead: float = 0) -> Snapshot:
        """Read the edited rows or, if that is due within `ahead` seconds, all of them.

        One thread reads. The others wait a moment for it, then go on with what they have.
        """
        max_wait = self._reload_began + _WAIT_FOR_RELOAD - time.monotonic()
        if not self._reloading.acquire(timeout=-1 if self.snapshot.missing else max(max_wait, 0)):
            return self.snapshot
        try:
            edited, self._reload_began = self.edited[:], time.monotonic()
            if self._reload_began + ahead >= self.read_until:
                self._adopt(self.sql.query(read_all, self.tables))
                self.read_until = self._reload_began + FRESH_FOR
                self._unmigrated = None
            elif edited:
                self._adopt(self.sql.query(read_edited, self.tables, edited))
            del self.edited[: len(edited)]
            self.fresh_until = 0 if self.edited else self.read_until
        except SQLUnavailable:
            if self.snapshot.missing:
                with contextlib.suppress(Unavailable):
                    if tables := Backup(store()).read():
                        self._adopt(tables)
            if self.snapshot.missing or self._unmigrated:
                self._read_unmigrated()
            if self.snapshot.missing and time.monotonic() - self._reload_began < _QUICK:
                self.sql.retry_at = time.monotonic()  # so the 503s end as soon as SQL is back
            self.fresh_until = self.sql.retry_at
        finally:
            self._reloading.release()
        return self.snapshot

    def _read_unmigrated(self) -> None:
        if found := read_unmigrated(self.tables):
            if not self._unmigrated:
                logger.error("The ratelimits tables are not up to date. Run 'manage.py migrate'.")
            self._unmigrated = found
            self._adopt(found.tables)

    def _adopt(self, tables: Tables) -> None:
        """Rebuild only what is made from a table that has changed."""
        changed = {kind for kind in tables if tables[kind] is not self.tables[kind]}
        snapshot, rules = self.snapshot, self.snapshot.rules
        if "rule" in changed:
            rules = rules.with_rules(tables["rule"].rows)
        if "ban" in changed:
            rules = rules.with_bans(tables["ban"].rows)
        if changed - {"rule", "ban"} or snapshot.missing:
            rows = Rows(*(tables[kind].rows for kind in ("plan", "limit", "endpoint", "controls")))
            snapshot = Snapshot(rows, snapshot)
            if not rows.plans:
                logger.warning(
                    "There are no plans, so none applies to anyone. Add some in the admin, or run "
                    "'manage.py loaddata ratelimits_starter'."
                )
        snapshot.rules, snapshot.has_rules = rules, bool(rules)
        self.snapshot, self.tables = snapshot, tables

    def apply(self, edits: Iterable[Edit]) -> None:
        """Forget the callers that these edits touch, and note the rows for the next `reload`."""
        for kind, object_id, account_id in edits:
            if kind in self.tables and object_id.isdecimal():
                self.edited.append((kind, int(object_id)))
            if kind == "apikey":
                self.keys.drop(Kind.KEY.of(object_id))
                self.guesses.edited(int(object_id))
            elif kind == "oauthapplication":
                self.applications.drop(None)
            elif kind in ("membership", "user"):
                self._drop(Kind.USER.of(object_id))
            elif account_id and kind != "rule":  # the account, an override, or a cap on a key
                self._drop(Kind.ACCOUNT.of(account_id))
            elif kind == "accounts":  # many at once
                self._drop(None)

    def _drop(self, subject: str | None) -> None:
        for directory in self.directories:
            directory.drop(subject)

    def find(self, directory: Directory, name: Any) -> Caller | None:
        """Read a caller from SQL, or else remember it. Raises SQLUnavailable if neither works."""
        hung = _HUNG[0] < time.monotonic() - self.listening_since < _HUNG[1]
        if hung and (known := directory.last_known(name, RETRY_AFTER)):
            return known
        try:
            return self.sql.query(directory.load, [name]).get(name)
        except SQLUnavailable:
            if known := directory.last_known(name, RETRY_AFTER):
                return known
            if self._unmigrated and not self._unmigrated.has_accounts:
                return None
            raise

    @sensitive_variables()
    def find_key(self, secret: str, address: str) -> Caller | None:
        """Raises SQLUnavailable."""
        if (digest := tokens.digest(secret)) in self.keys:
            return self.find(self.keys, digest)
        return self.guesses.look_up(secret, address, partial(self.find, self.keys))
