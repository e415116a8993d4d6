"""A row's values in words, and how two versions of a row differ."""

from collections.abc import Iterable
from datetime import datetime
from typing import Any

from django.core.exceptions import ObjectDoesNotExist
from django.db.models import DateTimeField, Model
from django.utils import timezone
from django.utils.translation import gettext as _

from ratelimits.models.changes import Edit

HIDDEN = "••••••"
MAX_LENGTH = 100_000  # of one recorded value
_WHOLE_UP_TO = 10  # lines; of a longer list, only those that differ are recorded


def edits(before: Model | None, after: Model | None) -> list[Edit]:
    """Give None for a row that did not exist yet, or no longer does."""
    row: Any = after or before
    found = []
    for field in row._meta.concrete_fields:
        secret = field.name in getattr(row, "secret_fields", ())
        # The other fields that staff cannot edit are internals, such as a key's digest.
        if field.primary_key or not (field.editable or secret or isinstance(field, DateTimeField)):
            continue
        if before and after and _value(field, before) == _value(field, after):
            continue
        old, new = (text_of(version, field.name) if version else "" for version in (before, after))
        if secret:
            old, new = old and HIDDEN, new and HIDDEN
        if old or new:
            found.append(Edit(str(field.verbose_name), *differing(old, new)))
    return found


def differing(old: str, new: str) -> tuple[str, str]:
    """Both texts or, of long lists, the lines that only one of them has."""
    was, now = old.splitlines(), new.splitlines()
    if max(len(was), len(now)) > _WHOLE_UP_TO:
        shared = set(was) & set(now)
        old, new = ("\n".join(x for x in lines if x not in shared) for lines in (was, now))
        if shared:
            kept = _("(and %s lines that are in both)") % f"{len(shared):,}"
            old, new = f"{old}\n{kept}".strip(), f"{new}\n{kept}".strip()
    return shortened(old, MAX_LENGTH), shortened(new, MAX_LENGTH)


def text_of(row: Model, name: str | None = None) -> str:
    """The row itself, or one of its attributes."""
    try:
        value = getattr(row, name) if name else row
        if value not in (None, "") and (label := getattr(row, f"get_{name}_display", None)):
            value = label()
        return in_words(value)
    except ObjectDoesNotExist:  # in the middle of loaddata
        return "?"


def in_words(value: object) -> str:
    if isinstance(value, bool):
        return _("yes") if value else _("no")
    if isinstance(value, datetime):
        local = timezone.localtime(value) if timezone.is_aware(value) else value
        return f"{local:%Y-%m-%d %H:%M:%S %Z}".strip()
    if isinstance(value, list):
        return " ".join(map(str, value))
    return "" if value is None else str(value)


def summarized(found: Iterable[Edit]) -> str:
    return "; ".join(f"{edit.field}: {brief(edit.old)} → {brief(edit.new)}" for edit in found)


def brief(text: str) -> str:
    return shortened(", ".join(text[:200].splitlines())) or "—"


def shortened(text: str, length: int = 120) -> str:
    return text if len(text) <= length else f"{text[:length]}…"


def _value(field: Any, row: Model) -> object:
    """A form drops a time's microseconds, which is no edit."""
    value = field.value_from_object(row)
    return value.replace(microsecond=0) if isinstance(value, datetime) else value
