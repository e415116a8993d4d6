"""Joining charges into a ledger's entries, so that it stays small.

An entry is when its first unit was spent, and its units. Midnight always ends one, for a daily
quota to take over.
"""

from collections.abc import Sequence
from datetime import date, datetime
from zoneinfo import ZoneInfo

from ratelimits.engine.calendars import Calendar

IN_A_PERIOD = 60
_DATED_EARLY = 60_000  # milliseconds: a batch gives a minute's charges the time of their first


def with_charge(
    entries: Sequence[list[int]], at: int, units: int, width: int, calendar: Calendar
) -> list[list[int]]:
    """A slice is `width` milliseconds."""
    if not (places := _in_slice(entries, at, width, calendar)):
        return sorted([*entries, [at, max(units, 0)]])
    place = max((place for place in places if entries[place][0] <= at), default=places[0])
    first, had = entries[place]
    joined = [min(first, at) if had else at, max(had + units, 0)]
    return [*entries[:place], joined, *entries[place + 1 :]]


def with_refund(entries: Sequence[list[int]], at: int, units: int) -> list[list[int]]:
    """It comes off the newest entry that is as old as this time, and then off the others."""
    left = [list(entry) for entry in entries]
    for entry in sorted(left, key=lambda entry: (entry[0] > at, -entry[0])):
        part = min(entry[1], units)
        entry[1], units = entry[1] - part, units - part
    return left


def split_at(
    entries: Sequence[list[int]], at: int, width: int, calendar: Calendar
) -> list[list[int]]:
    """With an entry that begins at this time, and just one before it in its slice."""
    places = [place for place in _in_slice(entries, at, width, calendar) if entries[place][0] < at]
    if not (units := sum(entries[place][1] for place in places)):
        return list(entries)
    split = [[entries[places[0]][0], units], [at, 0]]
    return [*entries[: places[0]], *split, *entries[places[-1] + 1 :]]


def _in_slice(entries: Sequence[list[int]], at: int, width: int, calendar: Calendar) -> list[int]:
    """The places of those in the slice of this time."""
    return [
        place
        for place, (first, _) in enumerate(entries)
        if first // width == at // width and _day(first, calendar) == _day(at, calendar)
    ]


def fullest_window(entries: Sequence[list[int]], at: int, period: int) -> int:
    """The most units in any sliding window that holds this time."""
    ends = [at, *(first for first, _ in entries if at < first < at + period)]
    return max(
        sum(units for first, units in entries if end + _DATED_EARLY - period < first <= end)
        for end in ends
    )


def _day(at: int, calendar: Calendar) -> date:
    return datetime.fromtimestamp(at // 1000, ZoneInfo(calendar.time_zone)).date()
