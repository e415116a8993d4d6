"""The tags and filters that any of our pages may use."""

import math
from collections.abc import Mapping
from datetime import UTC, datetime, timedelta
from typing import Any

from django import template
from django.utils.html import format_html
from django.utils.timesince import timeuntil
from django.utils.translation import ngettext

from ratelimits.engine.rates import DAY, HOUR, MINUTE

register = template.Library()
_START = datetime(2001, 1, 1, tzinfo=UTC)  # any will do


@register.simple_tag(takes_context=True)
def nonce(context: template.Context) -> str:
    """The attribute that lets a script or a style through a Content Security Policy, where the
    site has a `csp_nonce`. Django's is falsy until it is read."""
    value = context.get("csp_nonce")
    return "" if value is None else format_html('nonce="{}"', value)


@register.filter
def pairs(mapping: Mapping[str, Any]) -> list[tuple[str, Any]]:
    """Its items, by key. In a template, `.items` would find a meter or a label called "items"."""
    return [(key, mapping[key]) for key in sorted(mapping)]


@register.filter
def wait_in_words(seconds: float) -> str:
    """Such as "40 seconds" or "3 hours, 5 minutes". Rounded up, so that it is long enough."""
    if (whole := math.ceil(seconds)) < MINUTE:
        return ngettext("%d second", "%d seconds", whole) % whole
    if whole > 7 * DAY:
        days = math.ceil(whole / DAY)
        return ngettext("%d day", "%d days", days) % days
    step = HOUR if whole > DAY else MINUTE
    return timeuntil(_START + timedelta(seconds=math.ceil(whole / step) * step), _START)
