"""Telling which stored limit each one in a file is an edit of, since a file has no ids."""

from collections.abc import Callable, Sequence
from math import log1p

from django.utils import timezone

from ratelimits.engine.rates import InvalidRate
from ratelimits.models import Limit


def pair(wanted: Sequence[Limit], stored: Sequence[Limit], is_whole: bool) -> list[Limit | None]:
    """For each wanted limit, the stored one that it replaces. The closest pairs are made first.

    `is_whole` means that the stored limits left over will be deleted. Only then is a limit that
    counts something else taken for an edit, which saves its overrides.
    """
    paired: list[Limit | None] = [None] * len(wanted)
    readable = [limit for limit in stored if _is_readable(limit)]
    pairs = [(n, new, old) for n, new in enumerate(wanted) for old in readable if _alike(old, new)]
    pairs.sort(key=lambda each: abs(log1p(each[1].parsed.period) - log1p(each[2].parsed.period)))
    for is_edit in _SAME_LIMIT + _NEAREST_LIMIT if is_whole else _SAME_LIMIT:
        for place, new, old in pairs:
            if paired[place] is None and old not in paired and is_edit(old, new):
                paired[place] = old
    return paired


def _is_readable(limit: Limit) -> bool:
    try:
        return bool(limit.parsed)
    except InvalidRate:
        return False


def _alike(old: Limit, new: Limit) -> bool:
    """On the same traffic. An override could not stay on a limit that has come to be shared."""
    same = (old.endpoint_id, old.meter, old.label) == (new.endpoint_id, new.meter, new.label)
    return same and (old.per == new.per or new.per not in Limit.SHARED)


def _same_window(old: Limit, new: Limit) -> bool:
    return old.parsed.window == new.parsed.window


def _new_period(old: Limit, new: Limit) -> bool:
    """Not where it would turn an override of 1,000 an hour into one of 1,000 a month."""
    amounts = old.overrides.lasting_past(timezone.now()).exclude(amount=None)
    alike = (old.per, old.shadow) == (new.per, new.shadow)
    return alike and bool(old.parsed.period and new.parsed.period) and not amounts.exists()


# Each goes from the closest likeness to the loosest.
_SAME_LIMIT: tuple[Callable[[Limit, Limit], bool], ...] = (
    lambda old, new: old.identity == new.identity,
    lambda old, new: _same_window(old, new) and (old.per, old.shadow) == (new.per, new.shadow),
)
_NEAREST_LIMIT: tuple[Callable[[Limit, Limit], bool], ...] = (
    lambda old, new: _same_window(old, new) and old.per == new.per,
    _same_window,
    _new_period,
)
