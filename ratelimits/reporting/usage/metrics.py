"""Metrics: totals that every process adds to in Redis, so that any of them can serve all."""

import contextlib
import functools
import json
from bisect import bisect_right
from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import accumulate
from typing import Any

from django.db import Error

from ratelimits.engine.backends.server import Unavailable
from ratelimits.engine.store import store
from ratelimits.models import MeterTotal, Run
from ratelimits.reporting.usage.batches import Tally
from ratelimits.reporting.usage.inbox import Inbox

BOUNDS = (0.0001, 0.00025, 0.0005, 0.001, 0.0025, 0.005, 0.01, 0.05, 0.25, 1.0, float("inf"))
_MICROSECONDS, _DEGRADED = "microseconds", "degraded"


@functools.lru_cache(maxsize=8192)
def _series(plan: str, endpoint: str, outcome: str) -> str:
    return json.dumps([plan, endpoint, outcome or "allowed"])


def increases(tallies: Iterable[Tally], times: list[float], degraded: int) -> dict[str, int]:
    """What one batch adds to the totals. `times` are the seconds that its decisions took."""
    totals = Counter({_MICROSECONDS: round(sum(times) * 1e6), _DEGRADED: degraded})
    for tally in tallies:
        name = _series(tally.plan, tally.endpoint, tally.outcome)
        totals[name] = totals.get(name, 0) + sum(tally.counts)
    times.sort()
    below = 0
    for bound in BOUNDS:
        within = bisect_right(times, bound)
        totals[f"le{bound}"], below = within - below, within
    return +totals


class Collector:
    """For prometheus_client, which is imported only when this is used."""

    def collect(self) -> Iterator[Any]:
        from prometheus_client.core import GaugeMetricFamily as Gauge

        inbox = Inbox(store())
        try:
            totals, waiting = inbox.metrics(), inbox.waiting()
        except Unavailable:  # no totals at all, since zeros would read as a reset
            degraded = True
        else:
            degraded = store().is_down
            yield from _families(totals)
            yield Gauge("ratelimits_tallies_waiting_bytes", "Tallies waiting in Redis.", waiting)
        yield Gauge("ratelimits_degraded", "1 while Redis is failing.", degraded)
        with contextlib.suppress(Error):
            finished = Run.last_finished()
            yield Gauge(
                "ratelimits_last_run_timestamp_seconds",
                "When the periodic run last finished; 0 for never.",
                finished.timestamp() if finished else 0,
            )
            yield _units()


def _units() -> Any:
    """From SQL, which alone knows whether a charge is a repeat and whether its label has room."""
    from prometheus_client.core import CounterMetricFamily

    units = CounterMetricFamily("ratelimits_units", "Units charged.", labels=["meter", "label"])
    for total in MeterTotal.objects.order_by("meter", "label"):
        units.add_metric([total.meter, total.label], total.units)
    return units


def _families(totals: dict[str, int]) -> Iterator[Any]:
    from prometheus_client.core import CounterMetricFamily, HistogramMetricFamily
    from prometheus_client.utils import floatToGoString

    decisions = CounterMetricFamily(
        "ratelimits_decisions", "Requests decided.", labels=["plan", "endpoint", "outcome"]
    )
    for name in sorted(totals):
        if name.startswith("["):
            decisions.add_metric(json.loads(name), totals[name])
    yield decisions
    counts = accumulate(totals.get(f"le{bound}", 0) for bound in BOUNDS)
    yield HistogramMetricFamily(
        "ratelimits_decision_seconds",
        "Time taken to decide a request, with any time that it was held.",
        buckets=list(zip(map(floatToGoString, BOUNDS), counts, strict=True)),
        sum_value=totals.get(_MICROSECONDS, 0) / 1e6,
    )
    yield CounterMetricFamily(
        "ratelimits_degraded_decisions",
        "Requests decided by a process whose Redis was failing.",
        totals.get(_DEGRADED, 0),
    )
