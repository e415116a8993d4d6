"""How a quota stood when its terms changed, for billing the calls that were then under way."""

from dataclasses import dataclass
from typing import NamedTuple

from ratelimits.reporting.usage.ledger.rows import MAX_USED


class Bill(NamedTuple):
    """How one charge was paid for, beside its quota."""

    from_credits: int = 0
    overage: int = 0
    for_later: int = 0  # of both, the units for later calls whose room it took
    # The quota that it was charged to: "id:amount", its room afterwards, and its window's start.
    payer: str = ""
    spare: int = MAX_USED
    begins: int = 0

    @property
    def units(self) -> int:
        return self.from_credits + self.overage


@dataclass(eq=False)
class Edit:
    """A ledger stores its fields in this order."""

    at: int  # the Unix millisecond of the first charge on other terms
    # As the ledger had them until then.
    amount: int
    spare: int
    # From then until the next edit.
    heir: str | None  # the Bill.payer, if that was not this quota
    later: int = 0  # the units that a quota paid for
    least_spare: int = MAX_USED  # after any of those
    begins: int = 0  # of the window that they were in

    def pushed_out(self, at: int, units: int) -> int:
        """How many of the later units no longer fit, once these have gone before them."""
        return min(self.later, beyond(units, self.least_spare)) if at >= self.begins else 0

    def note_later(self, units: int, bill: Bill) -> None:
        if units > bill.units:
            self.later += units - bill.units
            self.least_spare = min(self.least_spare, bill.spare)
            self.begins = max(self.begins, bill.begins)


def note_earlier(outlasted: list[Edit], at: int, units: int, bill: Bill) -> None:
    """Of a charge whose call began before these edits."""
    billed = bill.units - bill.for_later
    for edit in outlasted:
        edit.spare -= units - billed
        pushed_out = min(edit.pushed_out(at, units - billed), bill.units - billed)
        edit.later, billed = edit.later - pushed_out, billed + pushed_out
        edit.least_spare -= units - billed


def beyond(units: int, room: int) -> int:
    return max(units - max(room, 0), 0)
