"""Billing a call that was under way when its quota's terms changed, as if it had ended at once.

It pays for what did not fit on its own terms. The rest takes room from the later calls, and so it
pays for those that then no longer fit.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from ratelimits.reporting.usage.ledger.rows import MAX_USED

KEPT = 8  # of one ledger


class Paid(NamedTuple):
    """What one charge took beside its quota, and how that stood afterwards."""

    from_credits: int = 0
    overage: int = 0
    spare: int = MAX_USED  # units that it would still not bill
    begins: int = 0  # as in Ledger


@dataclass
class Edit:
    """How a quota stood when it happened, and what has been charged since."""

    at: int  # the Unix millisecond of the first charge on other terms
    amount: int  # until then
    left: int  # of that; negative once it was past it
    overage: int  # as in Ledger
    replaced: bool  # by another limit, and not just given another amount
    later: int = 0  # the units since, that a quota paid for
    spare: int = 0  # the least that they left, as in Paid
    begins: int = 0  # of the latest window that they were in

    def displaced(self, at: int, units: int) -> int:
        """The later units that do not fit beside so many from this time."""
        return min(self.later, beyond(units, self.spare)) if at >= self.begins else 0


def beyond(units: int, room: int) -> int:
    return max(units - max(room, 0), 0)


def count(edits: Sequence[Edit], own: Edit | None, units: int, paid: Paid, is_fixed: bool) -> None:
    """Note a charge from before the edit that is its `own`, or else from after all of them."""
    place = edits.index(own) if own else len(edits)
    in_quota = units - paid.from_credits - paid.overage
    for edit in edits[:place] if in_quota > 0 else ():
        edit.spare = min(edit.spare, paid.spare) if edit.later else paid.spare
        edit.later, edit.begins = edit.later + in_quota, max(edit.begins, paid.begins)
    past = beyond(units, own.left) if own else 0
    drawn = min(paid.from_credits, past)
    overage = min(paid.overage, past - drawn)
    for edit in edits[place:]:
        edit.left -= units - drawn
        edit.overage += overage if is_fixed else 0
        edit.later = max(edit.later - (units - in_quota - drawn - overage), 0)
        edit.spare -= in_quota
