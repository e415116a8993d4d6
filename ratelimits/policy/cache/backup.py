"""A copy of the site-wide tables in Redis, for a process that starts while SQL is down."""

import json
import zlib
from collections.abc import Iterable

from ratelimits.engine.store import Store
from ratelimits.policy.cache.tables import EMPTY, Table, Tables

_LIFETIME_MS = 7 * 86_400_000


class Backup:
    """Each method raises Unavailable while Redis is down."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._saved: dict[str, Table] = {}
        self._as_of = 0.0  # the copy's date when this process last saved

    def _key(self, kind: str) -> str:
        return self._store.key(f"policy:{kind}")

    def save(self, tables: Tables, as_of: float) -> None:
        """Write the tables that have changed, or that Redis has lost or rolled back.

        They have every edit up to the Unix time `as_of`.
        """
        if (dated := self._date()) < self._as_of:
            self._saved = {}
        for kind, table in tables.items():
            key = self._key(kind)
            if self._saved.get(kind) is table and self._store.command("PEXPIRE", key, _LIFETIME_MS):
                continue
            self._write(kind, table)
            self._saved[kind] = table
        self._set_date(max(dated, as_of))

    def replace_older(self, tables: Tables, as_of: float) -> None:
        """For while SQL is down. A missing table stays so: a later edit may have discarded it."""
        if self._date() < as_of:
            for kind, table in tables.items():
                self._write(kind, table, "XX")
            self._set_date(as_of)

    def _write(self, kind: str, table: Table, *flags: str) -> None:
        text = json.dumps([list(table.fields), list(table.values.values())], default=str)
        packed = zlib.compress(text.encode(), 1)
        self._store.command("SET", self._key(kind), packed, "PX", _LIFETIME_MS, *flags)

    def _date(self) -> float:
        return float(self._store.command("GET", self._key("as_of")) or 0)

    def _set_date(self, as_of: float) -> None:
        self._store.command("SET", self._key("as_of"), repr(as_of), "PX", _LIFETIME_MS)
        self._as_of = as_of

    def discard(self, kinds: Iterable[str]) -> None:
        """For an edit: no copy is safer than one that lacks a new block or scope."""
        for kind in kinds:
            self._store.command("DEL", self._key(kind))

    def read(self) -> Tables | None:
        """None unless all are there, with the columns that this version has."""
        tables = {}
        for kind, table in EMPTY.items():
            packed = self._store.command("GET", self._key(kind))
            names, rows = json.loads(zlib.decompress(packed)) if packed else (None, ())
            if names != list(table.fields):
                return None
            readers = [field.to_python for field in table.fields.values()]
            typed = (tuple(read(v) for read, v in zip(readers, row, strict=True)) for row in rows)
            tables[kind] = table.holding({row[0]: row for row in typed})
        return tables
