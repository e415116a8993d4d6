"""How a quota stood when its terms changed, for billing the calls that were then under way."""

from dataclasses import dataclass

KEPT = 8  # of one ledger


@dataclass
class Edit:
    at: int  # the Unix millisecond of the first charge on other terms
    amount: int  # until then
    left: int  # of that; negative once it was past it
    overage: int  # as in Ledger
    replaced: bool  # by another limit, and not just given another amount
