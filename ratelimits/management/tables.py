"""Rows as aligned text for a terminal."""

from collections.abc import Iterable, Mapping, Sequence
from datetime import datetime


def table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    lines = [list(header), *([cell(value) for value in row] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    return "\n".join("  ".join(map(str.ljust, line, widths)).rstrip() for line in lines)


def cell(value: object) -> str:
    if isinstance(value, datetime):
        return f"{value:%Y-%m-%d %H:%M %Z}".strip()
    return printable(str(value or "-"))


def printable(text: str) -> str:
    """Line breaks and terminal escapes in users' text are spelled out."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def titled(sections: Mapping[str, Sequence[str]]) -> list[str]:
    """The lines of each section that has any, under its title and above an empty line."""
    filled = ([title, *lines, ""] for title, lines in sections.items() if lines)
    return [printable(line) for lines in filled for line in lines]
