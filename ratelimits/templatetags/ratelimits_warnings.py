"""What staff should know before they read or edit anything: what is failing or switched on."""

from typing import Any

from django import template

from ratelimits.models import Controls
from ratelimits.reporting import health

register = template.Library()


@register.inclusion_tag("admin/ratelimits/warnings.html", takes_context=True)
def ratelimits_warnings(context: template.Context) -> dict[str, Any]:
    return {
        "failing": [finding for finding in health.report() if not finding.ok],
        "controls": Controls.load(),
        "perms": context.get("perms"),
    }
