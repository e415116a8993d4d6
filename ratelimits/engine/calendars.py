"""Where days, weeks and months begin for an account."""

from calendar import monthrange
from datetime import date, datetime, time
from typing import NamedTuple
from zoneinfo import ZoneInfo

from ratelimits.engine.rates import DAY, Rate


class Calendar(NamedTuple):
    time_zone: str = "UTC"
    billing_day: int = 1  # in a shorter month, its last day

    def edges(self, rate: Rate, now: float) -> tuple[int, int, int] | None:
        """The Unix times at which this window starts, ends, and the next one ends.

        None where windows are plain multiples of the period, which the script works out itself.
        """
        if rate.period % DAY or (rate.period == DAY and self.time_zone == "UTC"):
            return None
        zone = ZoneInfo(self.time_zone)
        today = datetime.fromtimestamp(now, zone).date()

        def start(window: int) -> int:
            return int(datetime.combine(self._first_day(rate, window), time(), zone).timestamp())

        if rate.months:
            window = (today.year * 12 + today.month - 1) // rate.months
        else:
            window = (today.toordinal() - 1) // (rate.period // DAY)  # weeks start on Monday
        if start(window) > now:
            window -= 1
        return start(window), start(window + 1), start(window + 2)

    def _first_day(self, rate: Rate, window: int) -> date:
        if not rate.months:
            return date.fromordinal(window * (rate.period // DAY) + 1)
        year, month = divmod(window * rate.months, 12)
        return date(year, month + 1, min(self.billing_day, monthrange(year, month + 1)[1]))
