"""The Quota rows that hold ledgers: finding, reading and writing them."""

import functools
import json
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

from django.db import connections

from ratelimits.engine.counters import Counter
from ratelimits.engine.rates import DAY
from ratelimits.models import Quota
from ratelimits.models.history import digest, moment
from ratelimits.reporting.usage.upserts import chunks, upsert

MAX_USED = 2**62
_COLUMNS = (
    *("subject", "name", "plan", "limit", "limit_id", "amount", "counter"),
    *("used", "spent", "owed", "repair", "reset_token", "surplus", "surplus_at"),
)

BySubject = Mapping[str, list[Quota]]


def place(counter: Counter, subject: str) -> int:
    """Quota.digest. Like the counter in Redis, it outlasts a change of amount or of plan."""
    return digest(subject, counter.group, counter.id)


def credit_places(row: Quota) -> list[int]:
    """The digests of the credits that pay once this quota is spent."""
    return [place(credit, row.subject) for credit in counter_of(row.counter).credit_counters]


@functools.lru_cache(maxsize=4096)
def counter_of(dumped: str) -> Counter:
    return Counter.load(json.loads(dumped))


def rows_of(using: str, subjects: Collection[str]) -> dict[str, list[Quota]]:
    found: dict[str, list[Quota]] = {subject: [] for subject in subjects}
    for some in chunks(list(found)):
        for row in Quota.objects.using(using).filter(subject__in=some).exclude(digest=None):
            found[row.subject].append(row)
    return found


def new_row(counter: str, subject: str) -> Quota:
    where = place(counter_of(counter), subject)
    return Quota(
        digest=where,
        subject=subject,
        counter=counter,
        ends_at=moment(DAY),
        spent="",
        owed=0,
        repair=0,
        surplus=0,
        surplus_at=0,
    )


def write(using: str, rows: Iterable[Quota]) -> None:
    adapt, values = connections[using].ops.adapt_datetimefield_value, list[Sequence[Any]]()
    for row in rows:
        counter = counter_of(row.counter)
        row.limit_id, row.amount = counter.limit_id or 0, counter.rate.capacity
        row.used, row.owed = min(row.used, MAX_USED), min(row.owed, MAX_USED)
        row.repair = int(row.repair)
        values.append((row.digest, adapt(row.ends_at), *(getattr(row, name) for name in _COLUMNS)))
    upsert(using, Quota, values, unique=["digest"], replace=("ends_at", *_COLUMNS))
