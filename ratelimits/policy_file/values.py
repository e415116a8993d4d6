"""A field's value as a file has it, in both directions."""

import contextlib
import re
from datetime import UTC, datetime
from typing import Any

from django.conf import settings
from django.db import models
from django.utils import timezone

from ratelimits.engine.rates import InvalidRate, Rate
from ratelimits.models import Priority
from ratelimits.models.base import ScopesField, validate_paced_rate
from ratelimits.policy_file.layout import name_of
from ratelimits.policy_file.syntax import Mistake, Node

UNLIMITED = "unlimited"  # None, for a number that has another default
_YES = dict.fromkeys(("true", "yes", "on"), True) | dict.fromkeys(("false", "no", "off"), False)
_WHOLE = re.compile(r"-?(\d{1,18}|\d{1,3}([,_' \u00a0\u202f]\d{3}){1,5})")
_EXAMPLES = {
    "rate": "200/minute",
    "name": "Pro",
    "meter": "tokens",
    "meters": "tokens",
    "label": "large",
    "overage": UNLIMITED,
    "name_field": "email",
    "endpoint": "POST /reports/",
    "scopes": "[reports:read]",
    "networks": "203.0.113.0/24",
    "user_agents": "BadBot",
    "emails": "ops@example.com",
    "plans": "[free, pro]",
    "channels": "[On call]",
    "ban_after": "100/minute",
    "expires_at": "2030-01-31T12:00:00Z",
}


def written(field: Any, row: models.Model) -> Any:
    """Two rows that are written alike need no edit."""
    value = getattr(row, field.name)
    if field.many_to_many:
        return sorted(map(name_of, value.all()))
    if field.is_relation:
        return value and name_of(value)
    return _plain(field, value)


def written_default(field: Any) -> Any:
    return [] if field.many_to_many else _plain(field, field.get_default())


def _plain(field: Any, value: Any) -> Any:
    if value is None:
        return UNLIMITED if field.has_default() and field.default is not None else None
    if field.choices:
        return next((word for word, each in _words(field).items() if each == value), value or None)
    if field.name == "rate" or validate_paced_rate in field.validators:
        with contextlib.suppress(InvalidRate):  # empty, or written past save()
            return str(Rate.parse(value))
    if isinstance(value, str):
        return _tidy(value)
    if isinstance(value, datetime):
        return value.astimezone(UTC).replace(microsecond=0)
    return int(value) if isinstance(value, float) and value.is_integer() else value


def _tidy(text: str) -> str:
    return "\n".join(line.rstrip() for line in text.strip().splitlines())


def _words(field: Any) -> dict[str, Any]:
    if field.choices == Priority.choices:
        return {priority.name.lower(): priority.value for priority in Priority}
    return {str(value): value for value, _label in field.choices}


def example(field: Any) -> str:
    if field.choices:
        words = list(_words(field))
        return f'Write it like "{field.name}: {words[0]}". The choices are {", ".join(words)}.'
    if isinstance(field, models.BooleanField):
        return f'Write "{field.name}: true" or "{field.name}: false".'
    usual = field.get_default() or ("text" if field.empty_strings_allowed else 10)
    return f'Write it like "{field.name}: {_EXAMPLES.get(field.name, usual)}".'


def lines_of(field: Any, node: Node) -> list[tuple[int, str]]:
    """Each item of a list, or line of a text, with its line in the file."""
    items = node.value if isinstance(node.value, list) else [node]
    if not all(isinstance(item.value, str | None) for item in items):
        raise Mistake(f"{field.name} takes text. {example(field)}", node.line)
    texts = ((item.line, str(item.value or "")) for item in items)
    return [each for line, text in texts for each in enumerate(text.splitlines(), line)]


def read(field: Any, node: Node) -> Any:
    """The value for the model to check. That of a relation is the name of each row."""
    if node.is_folded and field.name in ("networks", "user_agents"):
        raise Mistake(f'YAML would join these lines. Put "{field.name}: |" above them.', node.line)
    text = _tidy("\n".join(text for _line, text in lines_of(field, node)))
    if field.many_to_many:
        return text.splitlines()
    is_list = isinstance(field, models.TextField | ScopesField) or field.name == "meters"
    if not is_list and (isinstance(node.value, list) or "\n" in text):
        raise Mistake(f"{field.name} takes one value. {example(field)}", node.line)
    try:
        return _typed(field, text)
    except (KeyError, ValueError, OverflowError):
        message = f'"{text[:80]}" is not a value for {field.name}. {example(field)}'
        raise Mistake(message, node.line) from None


def _typed(field: Any, text: str) -> Any:
    if "\0" in text:
        raise ValueError(text)
    if field.null and text.lower() == (_plain(field, None) or ""):
        return None
    if field.choices and text:
        return _words(field)[re.sub("[ -]", "_", text.lower())]
    if field.is_relation or isinstance(field, models.CharField | models.TextField | ScopesField):
        return text
    if isinstance(field, models.BooleanField):
        return _YES[text.lower()]
    if isinstance(field, models.IntegerField):
        return int(re.sub(r"[^\d-]", "", text) if _WHOLE.fullmatch(text) else "")
    if isinstance(field, models.FloatField):
        return float(text)
    if isinstance(field, models.DateTimeField):
        at, zone = datetime.fromisoformat(text), timezone.get_default_timezone()
        at = (at if at.tzinfo else at.replace(tzinfo=zone)).astimezone(UTC)
        return at if settings.USE_TZ else timezone.make_naive(at, zone)
    raise NotImplementedError(f"A policy file cannot hold a {type(field).__name__} yet.")
