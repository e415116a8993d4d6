"""The units that an account was served past its quotas: from credits, or as overage."""

from collections import defaultdict

from django.db import connections

from ratelimits.engine.counters import Counter
from ratelimits.models import Excess
from ratelimits.models.history import moment
from ratelimits.reporting.usage import meters
from ratelimits.reporting.usage.upserts import MAX_INCREASE, upsert
from ratelimits.subjects import Kind


class Excesses:
    """What one transaction adds."""

    def __init__(self) -> None:
        self._charges: list[tuple[str, str, int, int, int]] = []

    def add(self, subject: str, quota: Counter, at: int, from_credits: int, overage: int) -> None:
        """Of a charge at this Unix millisecond."""
        if (from_credits or overage) and Kind.ACCOUNT.holds(subject):
            self._charges.append((subject, quota.meter, at, from_credits, overage))

    def write(self, using: str) -> None:
        if not self._charges:
            return
        open_from = int(meters.complete_until().timestamp())
        totals: dict[tuple[str, int, str], list[int]] = defaultdict(lambda: [0, 0])
        for subject, meter, at, from_credits, overage in self._charges:
            quarter = at // 1000 // meters.QUARTER_HOUR * meters.QUARTER_HOUR
            total = totals[subject, max(quarter, open_from), meter]
            total[0] += from_credits
            total[1] += overage
        adapt = connections[using].ops.adapt_datetimefield_value
        rows = [
            (subject, adapt(moment(start)), meter, *(min(n, MAX_INCREASE) for n in total))
            for (subject, start, meter), total in totals.items()
        ]
        unique = ("subject", "start", "meter")
        upsert(using, Excess, rows, unique=unique, add=["from_credits", "overage"])
