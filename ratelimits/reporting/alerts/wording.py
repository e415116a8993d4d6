"""How messages write names and times, and in which language."""

import re
from datetime import datetime

from django.conf import settings
from django.utils import timezone, translation

_NOT_TEXT = re.compile(r"[\s\x00-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]+")


def line(text: object, most: int = 120) -> str:
    """A name, whatever is in it, as one line of plain text."""
    plain = _NOT_TEXT.sub(" ", str(text)).strip()
    return plain if len(plain) <= most else f"{plain[: most - 1]}…"


def when(at: datetime) -> str:
    """In the site's time zone, which is named, since the reader may be anywhere."""
    return f"{at.astimezone(timezone.get_default_timezone()):%Y-%m-%d %H:%M %Z}"


def site_language() -> translation.override:
    return translation.override(settings.LANGUAGE_CODE)
