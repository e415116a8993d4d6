"""A log's lines, and the request that each stands for."""

import contextlib
import functools
import gzip
import io
import re
import zlib
from collections.abc import Iterator
from datetime import UTC, datetime, timedelta
from typing import BinaryIO, NamedTuple

from django.utils.timezone import get_default_timezone

MAX_LINE = 65_536
_MONTHS = ("jan", "feb", "mar", "apr", "may", "jun", "jul", "aug", "sep", "oct", "nov", "dec")
_COMMON_TIME = re.compile(
    r"(\d\d?)/(\w{3})/(\d{4}):(\d\d:\d\d):([0-5]\d|60)(?:\.\d+)? ([+-].{4,5})"
)
_REQUEST = re.compile(r"([A-Z-]{3,20}) (?:https?://[^/\s]+)?(/[^\s?#]*+|\*)\S*+(?: HTTP/[\d.]+)?")


class Unreadable(ValueError):
    """A line, or the rest of a file, that cannot be read. The message gives the cause."""


class Entry(NamedTuple):
    at: int  # Unix seconds
    client: str
    method: str
    path: str  # as it was sent, less the query
    status: int


def lines(stream: BinaryIO) -> Iterator[str]:
    """Each line of a plain or gzip log, cut to MAX_LINE characters."""
    buffered = io.BufferedReader(stream)  # type: ignore[type-var]
    packed = buffered.peek(1).startswith(b"\x1f")
    source = gzip.GzipFile(fileobj=buffered) if packed else buffered
    text = io.TextIOWrapper(source, "utf-8-sig", "replace")
    try:
        while line := text.readline(MAX_LINE):
            yield line
            while len(line) == MAX_LINE and not line.endswith("\n"):
                line = text.readline(MAX_LINE)
    except (EOFError, zlib.error, gzip.BadGzipFile):
        raise Unreadable("the gzip data is damaged or cut short") from None


def entry(time: str, client: str, request: str, status: str) -> Entry:
    """`request` is a request line, such as "GET /a?b=c HTTP/1.1"."""
    target = _REQUEST.fullmatch(request)
    if not target:
        raise Unreadable("no HTTP request, so it never reached the site")
    return Entry(_unix(time), client, target[1], target[2], int(status))


def last_forwarded(header: str, peer: str) -> str:
    return peer if header in ("-", "") else header.rpartition(",")[2]


@functools.lru_cache(maxsize=4096)
def _unix(time: str) -> int:
    with contextlib.suppress(ValueError, OverflowError, OSError):
        if 1970 < (moment := _moment(time)).year < 2200:
            return int(moment.timestamp())
    raise Unreadable("not a real date and time")


def _moment(time: str) -> datetime:
    if common := _COMMON_TIME.fullmatch(time):  # not strptime, whose months follow the locale
        day, month, year, minute, second, zone = common.groups()
        date = f"{year}-{_MONTHS.index(month.lower()) + 1:02}-{day:0>2}"
        return datetime.fromisoformat(f"{date}T{minute}{zone}") + timedelta(seconds=int(second))
    if re.fullmatch(r"\d{9,}(\.\d+)?", time):  # seconds, or a finer unit after the same ten digits
        return datetime.fromtimestamp(int(time.partition(".")[0][:10]), UTC)
    moment = datetime.fromisoformat(time.replace("/", "-"))
    return moment if moment.tzinfo else moment.replace(tzinfo=get_default_timezone())
