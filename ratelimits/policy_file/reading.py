"""A file as unsaved rows, each checked as far as it can be with no database."""

import sys
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from django.core.exceptions import NON_FIELD_ERRORS, ValidationError

from ratelimits.models import Controls, Limit
from ratelimits.models.base import NetworksField, read_networks
from ratelimits.policy_file import syntax, values
from ratelimits.policy_file.layout import (
    ENDPOINTS,
    INCIDENT_SWITCHES,
    PLANS,
    SECTIONS,
    Section,
    fields_of,
    name_of,
    named,
)
from ratelimits.policy_file.syntax import Mistake, Node, did_you_mean

MAX_ROWS = 20_000
_LIMIT = "{rate: 200/minute, burst: 50}"


@dataclass(eq=False)
class Entry:
    row: Any
    line: int
    example: str
    nodes: dict[str, Node]  # of the fields that the file gives
    related: dict[str, Any] = field(default_factory=dict)  # by field, the names of other rows
    limits: list["Entry"] = field(default_factory=list)

    @contextmanager
    def blamed(self) -> Iterator[None]:
        """What a model refuses inside the block is a mistake on this entry's lines."""
        try:
            yield
        except ValidationError as error:
            errors = getattr(error, "message_dict", {NON_FIELD_ERRORS: error.messages})
            name, (message, *_others) = next(iter(errors.items()))
            if column := fields_of(self.row._meta.model).get(name):
                message, example = f"{name}: {message}", values.example(column)
            else:
                example = f'Write it like "{self.example}".'
            line = self.nodes[name].line if name in self.nodes else self.line
            has_example = "Write it like" in message
            raise Mistake(message if has_example else f"{message} {example}", line) from None


@dataclass
class PolicyFile:
    entries: dict[Section, dict[str, Entry]]  # by name
    limits: list[Entry]  # for every plan and endpoint
    controls: Entry | None


def read(path: str) -> PolicyFile:
    """`-` is standard input. Raises Mistake."""
    try:
        with sys.stdin.buffer if path == "-" else open(path, "rb") as stream:
            top = syntax.load(stream)
    except OSError as error:
        raise Mistake(f"Cannot read {path}: {error.strerror}.") from None
    titles = [*(section.title for section in SECTIONS), "limits", "controls"]
    given = _known(top, titles, f"plans: {{{PLANS.example}}}")
    _check_size(given)
    node = given.get("controls")
    controls = _entry(Controls(pk=1), node, node.line, "ban_minutes: 15") if node else None
    return PolicyFile(
        {section: _section(section, given.get(section.title)) for section in SECTIONS},
        _limits(given.get("limits"), on_a_plan=False),
        controls,
    )


def _check_size(sections: dict[str, Node]) -> None:
    rows = [row for section in sections.values() for row in _children(section)]
    lists = (row.value.get("limits") for row in rows if isinstance(row.value, dict))
    if len(rows) + sum(len(_children(limits)) for limits in lists) > MAX_ROWS:
        raise Mistake(f"A file can hold at most {MAX_ROWS:,} plans, limits, endpoints and rules.")


def _children(node: Node | None) -> Collection[Node]:
    value = node.value if node else None
    return value.values() if isinstance(value, dict) else value if isinstance(value, list) else ()


def _mapping(node: Node, example: str) -> dict[str, Node]:
    if isinstance(node.value, dict):
        return node.value
    if node.value:
        raise Mistake(f'Names with colons belong here. Write it like "{example}".', node.line)
    return {}


def _known(node: Node, names: Collection[str], example: str) -> dict[str, Node]:
    """The mapping's items, under the spellings in `names`."""
    found: dict[str, Node] = {}
    for typed, value in _mapping(node, example).items():
        name, line = typed.lower().replace(" ", "_").replace("-", "_"), node.key_lines[typed]
        if name in INCIDENT_SWITCHES:
            message = f"{name} is an incident switch. Remove it here, and set it in the admin."
            raise Mistake(message, line)
        if name not in names:
            guess = did_you_mean(name, names)
            raise Mistake(
                f'"{typed[:80]}" is not a field here. {guess}The fields are {", ".join(names)}. '
                f'Write it like "{example}".',
                line,
            )
        if name in found:
            raise syntax.repeated(name, found[name].line, line)
        found[name] = value
    return found


def _section(section: Section, node: Node | None) -> dict[str, Entry]:
    entries: dict[str, Entry] = {}
    lines: dict[str, int] = {}
    for typed, body in _mapping(node, section.example).items() if node else ():
        assert node
        row, line = named(section.model, typed), node.key_lines[typed]
        more = ["limits"] if section in (PLANS, ENDPOINTS) else []
        entry = _entry(row, body, line, section.example, more)
        entry.limits = _limits(entry.nodes.get("limits"), on_a_plan=section is PLANS)
        if (name := name_of(row)) in entries:
            raise syntax.repeated(name, lines[name], line)
        entries[name], lines[name] = entry, line
    return entries


def _limits(node: Node | None, on_a_plan: bool) -> list[Entry]:
    if not (node and node.value):
        return []
    entries = []
    for item in node.value if isinstance(node.value, list) else [node]:
        body = item if isinstance(item.value, dict) else Node(0, {"rate": item}, {"rate": 0})
        entry = _entry(Limit(), body, item.line, _LIMIT)
        if entry.related.get("endpoint") and not on_a_plan:
            message = (
                "A limit for every plan goes under its endpoint. "
                'Write it like "endpoints: {POST /reports/: {limits: [5/minute]}}".'
            )
            raise Mistake(message, entry.nodes["endpoint"].line)
        entries.append(entry)
    return entries


def _entry(row: Any, node: Node, line: int, example: str, more: Collection[str] = ()) -> Entry:
    fields = fields_of(row._meta.model)
    entry = Entry(row, line, example, _known(node, [*fields, *more], example))
    for name, given in entry.nodes.items():
        if column := fields.get(name):
            value = values.read(column, given)
            if column.is_relation:
                entry.related[name] = value
            else:
                setattr(row, name, value)
    try:
        with entry.blamed():
            row.check_alone()
    except Mistake:
        _find_bad_network(entry)
        raise
    return entry


def _find_bad_network(entry: Entry) -> None:
    """The model counts lines from the top of the list, so this sets the list at its own line."""
    for name, column in fields_of(entry.row._meta.model).items():
        if isinstance(column, NetworksField) and name in entry.nodes:
            lines = dict[int, str]()
            for line, text in values.lines_of(column, entry.nodes[name]):
                lines[line] = f"{lines.get(line, '')} {text}"
            try:
                read_networks(lines.get(n, "") for n in range(1, max(lines, default=0) + 1))
            except ValidationError as error:
                raise Mistake(error.messages[0]) from None
