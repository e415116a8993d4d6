"""Helpers for a site's own tests. The pytest fixtures are in `ratelimits.testing.fixtures`."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import datetime

from ratelimits.engine import clock
from ratelimits.testing.customers import Customer, exhaust, make_customer
from ratelimits.testing.isolation import FreshLimitsMixin, fresh_limits, reload_policy

__all__ = [
    "Clock",
    "Customer",
    "FreshLimitsMixin",
    "exhaust",
    "fresh_limits",
    "make_customer",
    "manual_clock",
    "reload_policy",
]


class Clock:
    """Stands still until it is advanced. Waits and delays advance it instead of sleeping."""

    @property
    def now(self) -> float:
        return clock.now()

    def advance(self, seconds: float) -> None:
        self.set(clock.now() + seconds)

    def set(self, moment: float | datetime) -> None:
        clock.supplied = moment.timestamp() if isinstance(moment, datetime) else moment


@contextmanager
def manual_clock(start: float | datetime | None = None) -> Iterator[Clock]:
    """Run limits, overrides and key expiry on a clock that the test moves, on Redis too."""
    before, manual = clock.supplied, Clock()
    manual.set(math.ceil(clock.now() * 1000) / 1000 if start is None else start)
    try:
        yield manual
    finally:
        clock.supplied = before
