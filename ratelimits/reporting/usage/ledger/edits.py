"""How a quota stood when its terms changed, for billing the calls that were then under way."""

from dataclasses import dataclass


@dataclass
class Edit:
    """A ledger stores its fields in this order."""

    at: int  # the Unix millisecond of the first charge on other terms
    amount: int  # until then
    left: int  # of that; negative once it was past it
    overage: int  # of its units, those billed as that
    replaced: bool = False  # by another limit, and not just given another amount
    later: int = 0  # the units since, that a quota paid for
    spare: int = 0  # the least that those left unbilled in their quota
    begins: int = 0  # of the latest window that they were in
