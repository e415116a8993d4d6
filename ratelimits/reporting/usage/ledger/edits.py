"""How a quota stood when its terms changed, for billing the calls that were then under way."""

from dataclasses import dataclass
from typing import NamedTuple

from ratelimits.reporting.usage.ledger.rows import MAX_USED


class Paid(NamedTuple):
    """What one charge took beside its quota."""

    from_credits: int = 0
    overage: int = 0


class Room(NamedTuple):
    """What a quota would still not bill after a charge, in the window that began then."""

    spare: int = MAX_USED
    begins: int = 0


@dataclass
class Edit:
    """A ledger stores its fields in this order."""

    at: int  # the Unix millisecond of the first charge on other terms
    amount: int  # until then
    left: int  # of that; negative once it was past it
    overage: int  # as in Ledger
    replaced: bool  # by another limit, and not just given another amount
    later: int = 0  # the units since, that a quota paid for
    spare: int = MAX_USED  # the least Room that those left
    begins: int = 0

    def note_later(self, units: int, paid: Paid, room: Room) -> None:
        if (in_quota := units - sum(paid)) > 0:
            self.later += in_quota
            self.spare, self.begins = min(self.spare, room.spare), max(self.begins, room.begins)

    def note_earlier(self, units: int, paid: Paid, own: Paid) -> None:
        """It paid `own` on its own terms, and the rest for later units."""
        self.left -= units - own.from_credits
        self.overage += own.overage
        self.later = max(self.later - (sum(paid) - sum(own)), 0)
        self.spare -= units - sum(paid)
