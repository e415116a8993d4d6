"""Totals and rankings of history, each in one query."""

from collections import defaultdict
from collections.abc import Iterable
from typing import Any

from django.db.models import Count, F, Max, QuerySet, Sum

from ratelimits.engine import clock
from ratelimits.models import Quota, Refusal, Traffic, Usage
from ratelimits.models.history import moment
from ratelimits.reporting.usage.batches import OVERLOADED, SHADOW
from ratelimits.reporting.usage.quotas import filling, in_force
from ratelimits.reporting.usage.reports.windows import Window

TOP = 10
NEAR = 0.8  # of a quota

Series = dict[str, list[float]]  # for each total, its value in every slice of a window
Row = dict[str, Any]


def traffic(window: Window) -> Series:
    totals = ("allowed", "refused", "shed", "errors", "seconds")
    return _series(window, window.rows(Traffic), {name: name for name in totals})


def usage(window: Window, subject: str) -> Series:
    used, shed = window.rows(Usage, subject=subject), window.rows(Refusal, subject=subject)
    return {
        **_series(window, used, {"allowed": "allowed", "refused": "refused"}),
        **_series(window, shed.filter(code=OVERLOADED), {"shed": "count"}),
    }


def _series(window: Window, rows: QuerySet[Any], columns: dict[str, str]) -> Series:
    sums = rows.values_list("start").annotate(*(Sum(name) for name in columns.values()))
    found = {int(start.timestamp()): totals for start, *totals in sums}
    return {
        name: [found[start][place] if start in found else 0 for start in window.starts]
        for place, name in enumerate(columns)
    }


def usage_by(window: Window, subject: str, field: str, most: int) -> list[Row]:
    """The busiest values of "endpoint" or "key_id"."""
    rows = window.rows(Usage, subject=subject).values(field)
    totals = rows.annotate(served=Sum("allowed"), spent=Sum("units"), denied=Sum("refused"))
    return _top(totals.order_by(-(F("served") + F("denied")), field), most)


def most_refused(window: Window, field: str) -> list[Row]:
    """The values of "subject" or "endpoint". Like Traffic, it leaves out what was shed."""
    rows = window.rows(Refusal).exclude(code__in=(SHADOW, OVERLOADED)).values(field)
    return _top(rows.annotate(total=Sum("count"), on=Max("plan")).order_by("-total", field))


def shadowed(window: Window) -> list[Row]:
    rows = window.rows(Refusal, code=SHADOW).values("plan", "limit")
    totals = rows.annotate(total=Sum("count"), clients=Count("subject", distinct=True))
    return _top(totals.order_by("-total", "limit"))


def shadowed_clients(window: Window, plan: str, limit: str, most: int) -> list[Row]:
    """Whom one shadow limit would have refused most."""
    rows = window.rows(Refusal, code=SHADOW, plan=plan, limit=limit).values("subject")
    return _top(rows.annotate(total=Sum("count")).order_by("-total", "subject"), most)


def by_meter(window: Window, subject: str | None = None) -> list[Row]:
    """Every meter's units, with its `labels`: the busiest, and then the rest as the label None."""
    rows = window.meter_rows()
    rows = rows if subject is None else rows.filter(subject=subject)
    sums = rows.values_list("meter", "label").annotate(total=Sum("units"))
    meters: dict[str, list[tuple[str | None, int]]] = defaultdict(list)
    for meter, label, total in sums.order_by("meter", "-total", "label"):
        meters[meter].append((label, total))
    found = []
    for meter, labels in meters.items():
        total, rest = (sum(units for _, units in some) for some in (labels, labels[TOP:]))
        shown = labels[:TOP] + ([(None, rest)] if rest else [])
        found.append(
            {"meter": meter, "total": total, "labels": [] if shown == [("", total)] else shown}
        )
    return found


def by_label(window: Window, subject: str, meter: str, most: int) -> dict[str | None, list[float]]:
    """One meter's units in every slice: of the busiest labels, and then of the rest as None."""
    rows = window.meter_rows().filter(subject=subject, meter=meter)
    sums = rows.values_list("label").annotate(total=Sum("units")).order_by("-total", "label")
    found: dict[str | None, list[float]] = defaultdict(lambda: [0] * len(window.starts))
    for label in [label for label, _total in sums[:most]] or [""]:
        found[label] = [0] * len(window.starts)
    for start, label, units in rows.values_list("start", "label").annotate(Sum("units")):
        place = (int(start.timestamp()) - window.start) // window.span
        found[label if label in found else None][place] += int(units)
    return dict(found)


def near_quota() -> list[Row]:
    stored = Quota.objects.filter(amount__gt=0, limit_id__gt=0)
    near = filling(stored, NEAR * 100, moment(clock.now()))
    near.sort(key=lambda quota: (-quota.used / quota.amount, quota.subject))
    rows = [vars(q) | {"share": q.used / q.amount} for q in in_force(near[: 10 * TOP]) if q.amount]
    return sorted((row for row in rows if row["share"] >= NEAR), key=lambda r: -r["share"])[:TOP]


def _top(rows: Any, most: int = TOP) -> list[Row]:
    found: Iterable[Row] = rows[:most]
    return list(found)
