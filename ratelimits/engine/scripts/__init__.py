"""Joins the Lua files into the one script that decides. Start reading at main.lua.

Redis runs a script from its top on every call, and each function or table that it makes costs about
as much as the counting. So a file runs only when it is asked for: one in parts/ by `use('name')`,
and one in algorithms/ by `algorithm(kind)`, or `algorithm(kind, true)` for just its `count`.
Constants are written in as values: those of protocol.py, and each file's `local NAME = value`.

Every file in algorithms/ has the same operations, on records that are strings. A record starts with
its size and its expiry, and BLANK is an empty one of any kind. None depends on the limit's amount.

count(stored, at, now, units, room, max_wait, amount, period, row, in_place)
    Reads the record at position `at`. The call fits when at most `room` units are in use, and is
    charged if that is so within `max_wait`. Returns the units in use before the charge, the wait,
    the time until the limit is whole, the new record, its expiry, how many stored bytes that
    replaces, and perhaps a table for report.lua. It writes nothing. With `in_place`, it may leave
    off an end of the record that has not changed.
amend(record, counter, now, units, when)
    The record with units added, or taken back, at an earlier time; 0 is now.
history(record, period)
    Its charges as {time, units}, oldest first, and the time until which it counts any. `time` is
    the latest that a charge can have been made, and `from` is the earliest. A third result may say
    when the first can have been made. A bucket's have more fields, which carry.lua explains.
"""

import re
from importlib.resources import files

from ratelimits.engine import protocol

_FOLDER = files(__package__)
_PARTS = sorted(
    file.name.removesuffix(".lua")
    for file in (_FOLDER / "parts").iterdir()
    if file.name.endswith(".lua")
)
_CONSTANT = re.compile(r"^local ([A-Z_]+) = (.+)$", re.MULTILINE)
_NAME = re.compile(r"(?<!')\b[A-Z_]{3,}\b(?!')")
_JOINED = """
local use, algorithm
function algorithm(kind, only_count) {algorithms} end
function use(name) {parts} end
{count_key}
{main}
"""


def _read(name: str) -> str:
    source = re.sub(r"--.*", "", _FOLDER.joinpath(f"{name}.lua").read_text())
    constants = protocol.IN_LUA | dict(_CONSTANT.findall(source))
    return _NAME.sub(lambda found: constants.get(found[0], found[0]), _CONSTANT.sub("", source))


SCRIPT = _JOINED.format(
    algorithms="".join(
        f"if kind == {kind} then {_read(f'algorithms/{kind.name.lower()}')} end\n"
        for kind in protocol.Kind
    ),
    parts="".join(f"if name == '{name}' then {_read(f'parts/{name}')} end\n" for name in _PARTS),
    count_key=_read("count_key"),
    main=_read("main"),
)
