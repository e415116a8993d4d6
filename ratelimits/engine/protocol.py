"""What Python and the script say to each other, and what the script stores.

Times are whole milliseconds. Every number and layout in IN_LUA has the same name in the Lua files.
"""

import struct
from collections.abc import Sequence
from enum import IntEnum
from itertools import starmap
from typing import NamedTuple

from ratelimits.engine.rates import DAY, MINUTE

HIT = 1  # charge if everything fits
HOLD = 2  # the same, but a bucket may book a turn up to its max_delay ahead
LEASE = 3  # HIT up to `times` times over, taking at most 1/`token` of what is left
PEEK = 4  # charge nothing, and read every counter
CHARGE = 5  # charge `times` times whether it fits or not; below zero, give back
RENEW = 6  # extend the slot `token`
RESTORE = 7  # see Restore
RESET = 8  # forget these counters


class Call(NamedTuple):
    """What the script is asked to do with a budget.

    For CHARGE, `since` is when the units were spent, or 0 for now. If they were paid to
    `quotas_only`, a limit of under a day gives back just what it took over from a quota.
    """

    mode: int
    cost: int
    times: int = 1
    since: float = 0
    token: int = 0
    quotas_only: bool = False

    def pack(self, at: float | None = None) -> bytes:
        """At the Unix time `at`, or else on the host's own clock."""
        mode, cost, times, since, token, quotas_only = self
        now = round(at * 1000) if at else 0
        return CALL.pack(mode, now, cost, times, int(since), token, quotas_only)

    def unleased(self) -> "Call":
        """A lease needs all of its counters in one place that every process shares."""
        return Call(HIT, self.cost) if self.mode == LEASE else self


class Restore(NamedTuple):
    """Raise one counter until it holds these charges, and read it. A repeat changes nothing."""

    # When and how many units, oldest first. For a bucket, one more follows: its level at the last.
    charges: Sequence[Sequence[float]] = ()
    ends: int = 0  # of a fixed window; 0 for the one that it is in
    share: float = 0  # of the amount, that a fixed window withholds because it is short
    afresh: bool = False  # forget what it holds first
    reserved: int = 0  # of a credit's units, those that a refund may still give back
    emptied: int = 0  # when a bucket was last empty
    # If set, a window or a log gains at most this many units, at the times where it lacks them.
    # Later units then hide no gap, and so a repeat is not harmless.
    owed: int = 0

    def pack(self, at: float | None = None) -> bytes:
        head = Call(RESTORE, 0).pack(at) + RESTORING.pack(*self[1:])
        return head + b"".join(starmap(SPENT.pack, self.charges))


class Kind(IntEnum):
    """Each is a file in scripts/algorithms/. The numbers are stored, and must be under MOVES."""

    TOKEN_BUCKET = 1
    FIXED_WINDOW = 2
    SLIDING_WINDOW = 3
    SLIDING_LOG = 4
    LEAKY_BUCKET = 5
    CONCURRENCY = 6
    CREDIT = 7


KINDS = 16  # a record's name is its counter's id * KINDS + its kind
MOVES = 8  # added to that, it names the record's moves (scripts/parts/moves.lua)

# A counter's role. One that BOOKS is a bucket, which can give a held call its turn.
LIVE, BOOKS, SHADOW = range(3)
# Its weight: it is charged the cost, or one, or nothing though some must be left, or nothing.
BY_COST, BY_CALL, GATE, IDLE = range(4)

CALL = struct.Struct("<BdddddB")  # mode, the time or 0, cost, times, since, token, quotas_only
RESTORING = struct.Struct("<ddBddd")  # after the CALL of a Restore: its fields, from `ends` on
SPENT = struct.Struct("<dd")  # and then, for each charge: its time and its units

# A budget is, for each key of records: KEY, a ROW and DETAILS for each counter, and then an ENTRY
# for each. Slots have no records, and come under the key 0. Positions count from 1.
KEY = struct.Struct("<HIII")  # which of KEYS, its shape, the last row, the next KEY
# number, kind, role, weight, extras, amount, capacity, period, max_delay. For a counter with
# overage or credits, `extras` counts its row and those of its credits, which follow it.
ROW = struct.Struct("<HBBBHdddI")
# Its sorted set in KEYS, whether the budget has its whole family, overage, how long a fixed window
# is remembered after its end, and the calendar's edges or zeros: start, end, next end.
DETAILS = struct.Struct("<HBddddd")
# Stored: a record's name, its family, its period in seconds, and the second until which it is
# retired or 0. Seven bytes hold the name.
ENTRY = struct.Struct("<7sIII")

# verdict, counter, remaining, reset, wait, now, extra, horizon.
# Allowed: `counter` is the closest to running out (0 if none), `wait` is how long to hold the
# request, `extra` how many times it was charged, and `horizon` the time left in the first fixed
# window to end. Refused: `counter` has the longest `wait`, and `extra` is the max_delay within
# which every refusing counter would have room, or 0.
REPLY = struct.Struct("<BHdddddd")
ALLOWED, REFUSED, NEVER_FITS = range(3)

NOTE = struct.Struct("<BHdddd")  # what it is, its counter, and up to four values:
READING = 0  # used, reset, units withheld from a short window, units that a restore added
SHADOWED = 1  # none: this shadow counter would have refused
SPLIT = 2  # a quota's use before this call and after it, its capacity, the units from credits
CREDIT_READING = 3  # spent before this call, time left, this call's units
FREES = 4  # of a sliding counter that is spent or refuses: the time until its oldest units free
KEPT = 5  # the units of a refund that the counter could not give back
WITHHELD = 6  # the units of its amount that a short window does not have

_BLANK_SIZE = 58  # enough for any algorithm to read
_NUMBERS = {
    **{name: value for name, value in globals().items() if name.isupper() and type(value) is int},
    **{kind.name: kind.value for kind in Kind},
    "MINUTE": MINUTE * 1000,
    "DAY": DAY * 1000,
    "GRACE": 600_000,  # added to expiries under a supplied clock, which may stand still
    "ROW_SIZE": ROW.size + DETAILS.size,
    "DETAILS_OFFSET": ROW.size,
    "CALL_SIZE": CALL.size,
    "RESTORING_SIZE": RESTORING.size,
    "SPENT_SIZE": SPENT.size,
    "ENTRY_SIZE": ENTRY.size,
    "HEADER_SIZE": 10,
    "DATE_SIZE": 12,
    "DATE_STEP": 9,  # milliseconds, so that a second's last step is its last millisecond
    "DATE_STEPS": 112,  # in a second
}
_TEXTS = {
    **{name: value.format for name, value in globals().items() if type(value) is struct.Struct},
    "ENTRY": "<I7III",
    "HEADER": ">I6I",  # a key's expiry and shape; no MessagePack map starts with its first byte
    "HEADER_END": "10",  # as text, which Redis need not format on each call
    "RECORD_HEAD": "<HI6",  # size, expiry
    "DATE": "<I4I3I5",  # see scripts/parts/dates.lua
    "BLANK": rf"\{_BLANK_SIZE}" + r"\0" * (_BLANK_SIZE - 1),
}
IN_LUA = {
    **{name: str(number) for name, number in _NUMBERS.items()},
    **{name: f"'{text}'" for name, text in _TEXTS.items()},
    "FOREVER": "1e999",
}
