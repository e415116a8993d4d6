"""Adding a run's totals to a history table, in every span, with a cap on addresses."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from operator import add
from typing import Any

from django.db import connections

from ratelimits.models.history import Span, digest, moment
from ratelimits.reporting.usage.sums import crowded_out
from ratelimits.reporting.usage.upserts import MAX_INCREASE, chunks, upsert
from ratelimits.subjects import OTHERS, Kind

MAX_ADDRESSES = {Span.MINUTE: 200, Span.HOUR: 1000, Span.DAY: 1000}  # in one slice


Rows = dict[tuple[Any, ...], list[Any]]  # identity -> totals


class Table:
    """An identity starts with the subject, if it has one. Addresses rank by the first totals."""

    def __init__(self, model: type[Any], identity: Sequence[str], totals: Sequence[str]) -> None:
        self._model, self._identity, self._totals = model, identity, totals
        self._minutes: dict[int, Rows] = defaultdict(lambda: defaultdict(lambda: [0] * len(totals)))

    def __len__(self) -> int:
        return sum(map(len, self._minutes.values()))

    def minute(self, start: int) -> Rows:
        """The rows to add to. One that is missing appears, with totals of 0."""
        return self._minutes[start]

    def write(self, using: str, names: Mapping[str, str]) -> None:
        slices: dict[tuple[Span, int], Rows] = defaultdict(dict)
        for minute, rows in self._minutes.items():
            for span in Span:
                _merge(slices[span, minute // span * span], rows.items())
        digests: dict[tuple[Any, ...], int] = {}
        values = []
        for (span, start), rows in slices.items():
            if self._identity and any(Kind.ADDRESS.holds(who[0]) for who in rows):
                self._make_room(using, span, start, rows)
            digests |= {who: digest(*who) for who in rows.keys() - digests.keys()}
            when = (span.value, connections[using].ops.adapt_datetimefield_value(moment(start)))
            for who, totals in rows.items():
                name = (names.get(who[0], ""),) if who else ()
                if max(totals) > MAX_INCREASE:
                    totals = [min(total, MAX_INCREASE) for total in totals]
                values.append((*when, digests[who], *who, *name, *totals))
        upsert(
            using,
            self._model,
            values,
            unique=("span", "start", "digest"),
            keep=self._identity,
            replace=("name",) if self._identity else (),
            add=self._totals,
        )

    def _make_room(self, using: str, span: Span, start: int, rows: Rows) -> None:
        """Fold the least refused addresses, stored or new, into OTHERS."""
        table, width = self._model._default_manager.using(using), len(self._identity)
        addresses = table.filter(
            span=span, start=moment(start), subject__startswith=Kind.ADDRESS.value
        )
        stored = {
            row[0]: (row[1 : width + 1], row[width + 1 :])
            for row in addresses.values_list("pk", *self._identity, *self._totals)
        }
        scores: dict[str, tuple[int, int]] = {}
        for (subject, *_), totals in (*stored.values(), *rows.items()):
            if Kind.ADDRESS.holds(subject):
                refused, allowed = scores.get(subject, (0, 0))
                scores[subject] = (refused + totals[0], allowed + sum(totals[1:2]))
        out = crowded_out(scores, MAX_ADDRESSES[span])
        evicted = [pk for pk, (who, _) in stored.items() if who[0] in out]
        for some in chunks(evicted):
            table.filter(pk__in=some).delete()
        folded = [(who, rows.pop(who)) for who in list(rows) if who[0] in out]
        folded += [stored[pk] for pk in evicted]
        _merge(rows, (((OTHERS, *who[1:]), totals) for who, totals in folded))


def _merge(into: Rows, rows: Iterable[tuple[tuple[Any, ...], Sequence[Any]]]) -> None:
    for who, totals in rows:
        into[who] = list(map(add, into[who], totals) if who in into else totals)
