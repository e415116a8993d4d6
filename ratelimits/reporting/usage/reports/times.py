"""The periods that a page offers, and how it writes times."""

from datetime import UTC, datetime, tzinfo

from django.utils import dateformat, timezone
from django.utils.http import urlencode
from django.utils.translation import gettext as _
from django.utils.translation import gettext_lazy

from ratelimits.engine import clock
from ratelimits.engine.rates import DAY, HOUR, MINUTE
from ratelimits.models import Span
from ratelimits.reporting.usage.reports.windows import Window

PERIODS = {
    "hour": (Span.MINUTE, gettext_lazy("Last hour")),
    "day": (Span.HOUR, gettext_lazy("Last 24 hours")),
    "month": (Span.DAY, gettext_lazy("Last 30 days")),
}


def period_of(name: str | None) -> tuple[str, Window]:
    name = name if name and name in PERIODS else "day"
    return name, Window.latest(PERIODS[name][0])


class Times:
    """Writes Unix times in one zone. A day's slice is UTC's, so its date is too."""

    def __init__(self, zone: tzinfo | None = None) -> None:
        self.zone = zone or timezone.get_current_timezone()

    def _write(self, at: float, layout: str, zone: tzinfo | None = None) -> str:
        return dateformat.format(datetime.fromtimestamp(at, zone or self.zone), layout)

    def full(self, at: float) -> str:
        return self._write(at, _("M j, H:i"))

    def resets(self, seconds: float) -> str:
        if seconds < 2 * MINUTE:
            return _("resets in %d s") % max(round(seconds), 1)
        if seconds <= HOUR:
            return _("resets in %d min") % round(seconds / MINUTE)
        layout = _("M j, Y") if seconds > 180 * DAY else _("M j, H:i")
        return _("resets on %s") % self._write(round(clock.now() + seconds), layout)

    def typed(self, at: float) -> str:
        """As the admin reads it. An offset is given only where the clocks repeat an hour."""
        when = datetime.fromtimestamp(at, self.zone)
        if when.replace(fold=0).utcoffset() != when.replace(fold=1).utcoffset():
            return f"{when:%Y-%m-%d %H:%M %z}"
        own = self.zone == timezone.get_current_timezone()
        return f"{when:%Y-%m-%d %H:%M}" + ("" if own else f" {self.zone}")

    def query(self, at: float, span: Span) -> str:
        """As the support page reads it."""
        whole = {} if span == Span.MINUTE else {"whole": span.name.lower()}
        return urlencode({"at": self.typed(at), **whole})

    def tick(self, at: float, span: Span) -> str:
        return self._write(at, _("M j"), UTC) if span == Span.DAY else self._write(at, "H:i")

    def stretch(self, start: int, end: int, span: Span) -> str:
        """From its first minute or day to its last."""
        if span == Span.DAY:
            days = (self.tick(start, span), self.tick(end - span, span))
        else:
            same_day = self._write(start, "z") == self._write(end - 60, "z")
            last = self.tick(end - 60, span) if same_day else self.full(end - 60)
            days = (self.full(start), last if end - start > 60 else self.full(start))
        return " \u2013 ".join(dict.fromkeys(days))

    def metered(self, window: Window) -> str:
        """The stretch that meters are summed over, where that is not the window itself."""
        wider = window.in_quarters()
        return "" if wider == window else self.stretch(wider.start, wider.end, wider.span)
