"""Clients' peak use in words, for a plan's page."""

from django.utils.translation import gettext as _
from django.utils.translation import ngettext

from ratelimits.engine.rates import DAY, HOUR, MONTH, YEAR, Algorithm, Rate
from ratelimits.models import Plan
from ratelimits.reporting.usage.reports.peaks import Peaks, of_plan


def peaks(plan: Plan) -> dict[int, str]:
    """p50, p95 and p99 for each limit's id, where history has something to say."""
    return {pk: _in_words(found) for pk, found in of_plan(plan).items()}


def _in_words(found: Peaks) -> str:
    months = 12 if found.period == YEAR else 0 if found.period % MONTH else found.period // MONTH
    top = Rate(found.p99, found.period, Algorithm.FIXED_WINDOW, None, months).in_words()
    clients = ngettext("%s client", "%s clients", found.clients) % f"{found.clients:,}"
    if found.sampled:
        clients = _("a sample of %s") % clients
    if not found.over:
        when = _("so far this period")
    elif found.over > 2 * DAY:
        when = _("last %d days") % round(found.over / DAY)
    else:
        when = _("last %d hours") % round(found.over / HOUR)
    return f"p50 {found.p50:,} · p95 {found.p95:,} · p99 {top} ({clients}, {when})"
