"""YAML, as text, lists and mappings that know their lines.

YAML's own types are never used, so `no` and `1:30` stay text until a field says what they are.
"""

import json
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from difflib import get_close_matches
from typing import Any, BinaryIO

import yaml

MAX_BYTES = 10_000_000
MAX_VALUES = 250_000
MAX_DEPTH = 12
_LEAD = re.compile(r"^[ \xa0-]*(\w+:[ \xa0]*)?")
_NULLS = ("", "~", "null", "Null", "NULL")
_EXAMPLE = (
    'Indent with spaces, not tabs, and quote text with : or * in it, as in name: "A: B". '
    'A limit that has fields starts like "- rate: 200/minute".'
)


class Mistake(Exception):
    """Why a file cannot be applied."""

    def __init__(self, message: str, line: int | None = None) -> None:
        super().__init__(f"Line {line}: {message}" if line else message)


@dataclass(slots=True)
class Node:
    line: int
    value: "str | list[Node] | dict[str, Node] | None"
    key_lines: dict[str, int] = field(default_factory=dict)
    is_plain: bool = False  # text with no quotes
    is_folded: bool = False  # text whose lines YAML has joined into one


def load(stream: BinaryIO) -> Node:
    data = stream.read(MAX_BYTES + 1)
    if len(data) > MAX_BYTES:
        raise Mistake(f"A policy file can have at most {MAX_BYTES // 10**6} MB.")
    try:
        text = data.decode(json.detect_encoding(data))  # PowerShell's > writes UTF-16
        data = "\n".join(map(_tidy, text.split("\n"))).encode()
        tree = _Tree(yaml.parse(data, yaml.CBaseLoader))
        documents = [node for node in tree.documents() if node.value is not None]
    except (UnicodeDecodeError, yaml.reader.ReaderError) as error:
        at = error.start if isinstance(error, UnicodeDecodeError) else error.position
        line = data.count(b"\n", 0, at) + 1
        raise Mistake("This is not plain text. Save the file as UTF-8.", line) from None
    except yaml.MarkedYAMLError as error:
        raise _not_yaml(error) from None
    if len(documents) > 1:
        raise Mistake("A file holds one policy. Remove the --- above this.", documents[1].line)
    if not documents:
        raise Mistake('The file is empty. Start from "ratelimits_policy export".')
    return documents[0]


def _tidy(line: str) -> str:
    """YAML takes neither a tab on an empty line nor a pasted no-break space for a space."""
    if "\xa0" in line:
        line = _LEAD.sub(lambda lead: lead[0].replace("\xa0", " "), line)
    return line.rstrip(" \t\r")


def _not_yaml(error: yaml.MarkedYAMLError) -> Mistake:
    assert error.problem_mark
    line, began = error.problem_mark.line + 1, (error.context_mark or error.problem_mark).line + 1
    context = f", {error.context} on line {began}" if began != line else ""
    return Mistake(f"This is not YAML ({error.problem}{context}). {_EXAMPLE}", line)


class _Tree:
    """Built from the parser's events, so that it can stop as soon as it is too large or deep."""

    def __init__(self, events: Iterator[Any]) -> None:
        self._events = events
        self._values = self._characters = 0  # with every alias written out
        self._anchors: dict[str, tuple[Node, int, int]] = {}

    def documents(self) -> Iterator[Node]:
        for event in self._events:
            if isinstance(event, yaml.NodeEvent):
                yield self._node(event, 0)

    def _node(self, event: Any, depth: int) -> Node:
        line, last_line = event.start_mark.line + 1, event.end_mark.line + 1
        values, characters = self._values, self._characters
        if isinstance(event, yaml.AliasEvent):
            return self._alias(str(event.anchor), line)
        if event.tag:
            raise Mistake('Put text that starts with ! in quotes, such as "!urgent".', line)
        if depth > MAX_DEPTH:
            raise Mistake(f"Values can be nested at most {MAX_DEPTH} deep.", line)
        self._grow(1, len(getattr(event, "value", "")), line)
        if isinstance(event, yaml.ScalarEvent):
            is_null = not event.style and event.value in _NULLS
            node = Node(line + (event.style in ("|", ">")), None if is_null else event.value)
            node.is_plain = not event.style
            node.is_folded = event.style != "|" and last_line > line
        elif isinstance(event, yaml.SequenceStartEvent):
            node = Node(line, list(self._children(depth)))
        else:
            node = _mapping(line, self._children(depth))
        if event.anchor:
            self._anchors[event.anchor] = node, self._values - values, self._characters - characters
        return node

    def _children(self, depth: int) -> Iterator[Node]:
        while not isinstance(event := next(self._events), yaml.CollectionEndEvent):
            yield self._node(event, depth + 1)

    def _alias(self, name: str, line: int) -> Node:
        if name not in self._anchors:
            message = f'No anchor &{name} ends before this. For a wildcard, use quotes: "*{name}".'
            raise Mistake(message, line)
        node, values, characters = self._anchors[name]
        self._grow(values, characters, line)
        return node

    def _grow(self, values: int, characters: int, line: int) -> None:
        self._values += values
        self._characters += characters
        if self._values > MAX_VALUES or self._characters > MAX_BYTES:
            raise Mistake(
                f"A file can hold at most {MAX_VALUES:,} values and {MAX_BYTES // 10**6} MB, "
                "with its aliases written out.",
                line,
            )


def _mapping(line: int, children: Iterator[Node]) -> Node:
    items: dict[str, Node] = {}
    lines: dict[str, int] = {}
    merged: list[Node] = []
    for key, value in zip(children, children, strict=True):
        if not isinstance(key.value, str):
            raise Mistake('A name is missing before the colon, as in "name: Pro".', key.line)
        if key.value == "<<" and key.is_plain:
            merged += value.value if isinstance(value.value, list) else [value]
        elif (name := key.value.strip()) in items:
            raise repeated(name, lines[name], key.line)
        else:
            items[name], lines[name] = value, key.line
    for other in merged:
        if not isinstance(other.value, dict):
            raise Mistake('Only fields can be merged, as in "<<: *pro".', line)
        for name in other.value:
            items.setdefault(name, other.value[name])
            lines.setdefault(name, other.key_lines[name])
    return Node(line, items, lines)


def did_you_mean(typed: str, names: Iterable[str]) -> str:
    """A question with a space after it, or nothing if no name is close."""
    by_lower = {name.lower(): name for name in names}
    close = get_close_matches(typed[:80].lower(), by_lower, 1)
    return f'Did you mean "{by_lower[close[0]]}"? ' if close else ""


def repeated(name: str, first: int, line: int) -> Mistake:
    message = f'"{name}" is already on line {first}. Join the two, or rename one, as in "{name}-2".'
    return Mistake(message, line)


class _Dumper(yaml.SafeDumper):
    def increase_indent(self, flow: bool = False, indentless: bool = False) -> None:
        super().increase_indent(flow, indentless=False)

    def represent_text(self, text: str) -> yaml.ScalarNode:
        return self.represent_scalar("tag:yaml.org,2002:str", text, "|" if "\n" in text else None)


_Dumper.add_representer(str, _Dumper.represent_text)


def dump(sections: dict[str, Any]) -> str:
    return "\n".join(
        yaml.dump({name: body}, None, _Dumper, sort_keys=False, allow_unicode=True, width=MAX_BYTES)
        for name, body in sections.items()
    )
