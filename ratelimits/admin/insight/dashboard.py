"""What the dashboard shows."""

from typing import Any

from django.http import HttpRequest
from django.utils.translation import gettext as _

from ratelimits.admin.editing.pages import may, may_view
from ratelimits.admin.insight.access import client_url
from ratelimits.models import Alert, Controls
from ratelimits.reporting import health
from ratelimits.reporting.usage.reports import charts, series
from ratelimits.reporting.usage.reports.names import names
from ratelimits.reporting.usage.reports.times import Times, period_of
from ratelimits.reporting.usage.reports.windows import Window

SHADOWED = 5  # clients named for each shadow limit


def context(request: HttpRequest) -> dict[str, Any]:
    (period, window), times = period_of(request.GET.get("period")), Times()
    traffic = series.traffic(window)

    def per_request(kind: str, label: str) -> charts.Line:
        pairs = zip(traffic[kind], traffic["allowed"], strict=True)
        return charts.Line(kind, label, [total / n if n else None for total, n in pairs])

    errors = per_request("errors", _("5xx share"))
    seconds = per_request("seconds", _("Mean response time"))
    found = {
        "period": period,
        "zone": times.zone,
        "tiles": _tiles({kind: sum(values) for kind, values in traffic.items()}),
        "requests": charts.requests(window, traffic, times, 240),
        "errors": charts.curve(window, errors, times, 76, charts.percent),
        "seconds": charts.curve(window, seconds, times, 76, charts.duration),
        "endpoints": _ranked(series.most_refused(window, "endpoint")),
        "shadowed": (shadowed := series.shadowed(window)),
        "by_meter": series.by_meter(window),
        "metered": times.metered(window),
        "health": (findings := health.report()),
        "failing": [finding for finding in findings if not finding.ok],
        "controls": Controls.load(),
    }
    if may(request, "view_usage"):
        found |= _clients(request, window, times, shadowed)
    if may_view(request, "alert"):
        unresolved = Alert.objects.unresolved()
        found |= {"alerts": unresolved[: series.TOP], "alert_count": unresolved.count()}
    return found


def _tiles(totals: dict[str, float]) -> list[tuple[str, str, str, str]]:
    """The CSS class, label, figure and note of each."""
    allowed, whole = totals["allowed"], totals["allowed"] + totals["refused"] + totals["shed"]
    tiles = []
    for kind, label in charts.outcomes().items():
        note = _("%s of requests") % charts.percent(totals[kind] / whole) if whole else ""
        tiles.append((kind, label, charts.count(totals[kind]), note))
    share = charts.percent(totals["errors"] / allowed) if allowed else "—"
    mean = charts.duration(totals["seconds"] / allowed) if allowed else "—"
    return [
        *tiles,
        (
            "errors",
            _("5xx share"),
            share,
            _("%s responses") % charts.count(totals["errors"]),
        ),
        ("seconds", _("Response time"), mean, _("mean, if allowed")),
    ]


def _ranked(rows: list[series.Row]) -> list[series.Row]:
    for row in rows:
        row["gauge"] = charts.gauge(row["total"], rows[0]["total"]) | {"kind": "refused"}
    return rows


def _clients(
    request: HttpRequest, window: Window, times: Times, shadowed: list[series.Row]
) -> dict[str, Any]:
    refused, near = _ranked(series.most_refused(window, "subject")), series.near_quota()
    listed = [*refused, *near]
    for row in shadowed:
        row["whom"] = series.shadowed_clients(window, row["plan"], row["limit"], SHADOWED)
        row["more"] = row["clients"] - len(row["whom"])
        listed += row["whom"]
    named = names(row["subject"] for row in listed)
    for row in listed:
        row |= {"name": named[row["subject"]], "url": client_url(request, row["subject"])}
    for row in near:
        row["gauge"] = charts.gauge(row["used"], row["amount"])
        row["ends"] = times.full(row["ends_at"].timestamp())
    return {"clients": refused, "near": near}
