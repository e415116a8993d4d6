"""What a new quota takes over from those that it replaces, as in carry.lua."""

from collections.abc import Iterable
from dataclasses import replace

from ratelimits.engine.counters import Counter
from ratelimits.engine.rates import BUCKETS
from ratelimits.reporting.usage.batches import Spent
from ratelimits.reporting.usage.ledger import Ledger
from ratelimits.reporting.usage.ledger.rows import MAX_USED, counter_of
from ratelimits.reporting.usage.ledger.slices import IN_A_PERIOD


def take_over(heir: Ledger, replaced: Iterable[Ledger], at: int) -> None:
    """Add what the fullest of them counted in the heir's window."""
    since = heir.begins if heir.is_fixed else max(at - heir.period, heir.begins)

    def weight(old: Ledger) -> list[int]:
        return [sum(n for t, n in old.charges if t >= edge) for edge in (since, heir.begins)]

    replaced = (old if old.period > heir.period else old.with_undated() for old in replaced)
    replaced = (_with_set_aside(old, at) for old in replaced)
    source = max(replaced, key=weight, default=Ledger(heir.counter))
    filled = _filled_from(source, heir, at)
    heir.debtless_at = at if _takes_no_debt(heir, source.counter) else 0
    if filled.used(at) >= heir.used(at):  # its last algorithm may have left it the same use
        heir.included = _filled_from(source.included, heir, at) if source.included else None
        heir.entries, heir.dated, heir.ends = filled.entries, filled.dated, filled.ends
        if heir.counter.billed and filled.used(at) and not source.follows(heir.counter, at):
            heir.unseen = filled.used(at), 0
    heir.unfilled = max(heir.left(at), 0) if heir.debtless_at else 0


def _with_set_aside(old: Ledger, at: int) -> Ledger:
    """Redis keeps the record of its earlier algorithm for a period, and an heir takes from that."""
    earlier = [entry for entry in old.set_aside if entry[0] + old.period > at]
    included = old.included and _with_set_aside(old.included, at)
    return replace(old, entries=[*earlier, *old.entries], included=included)


def has_grown(heir: Ledger, terms: Counter) -> bool:
    """Whether it is a bucket that took only what it held, and has more room on these terms."""
    rate = terms.rate
    has_room = rate.algorithm not in BUCKETS or rate.capacity > heir.counter.rate.capacity
    return bool(heir.debtless_at and heir.is_bucket and has_room)


def take_room(heir: Ledger, spent: Spent, units: int) -> int:
    """How many units it takes of another quota's charge, which may be from before its takeover."""
    is_earlier = spent.first <= heir.debtless_at and not spent.reserved_at
    if is_earlier and _takes_no_debt(heir, counter_of(spent.counter)):
        units = min(units, max(heir.spare(spent.first), heir.unfilled))
        heir.unfilled = max(heir.unfilled - units, 0)
    return units


def _takes_no_debt(heir: Ledger, source: Counter) -> bool:
    """Whether it takes only as many of the newest units as fit: see `shortened` in carry.lua."""
    return heir.is_bucket and source.rate.period > heir.counter.rate.period


def _filled_from(source: Ledger, heir: Ledger, at: int) -> Ledger:
    filled = replace(heir, entries=[[at, 0]], dated=[], included=None, edits=[], ended=[])
    taken, dated = [entry for entry in source.charges if entry[0] >= heir.begins], []
    if taken and source.is_bucket and heir.drains > source.drains:
        first, units = taken[-1]
        last = max(source.latest, first)
        if heir.period < source.period:
            taken[-1] = [min(last, first + source.period // IN_A_PERIOD), units]
        else:  # it drained at its own rate until then
            left = source.bucket.level((e for e in source.entries if e[0] >= heir.begins), last)
            taken, dated = heir.bucket.at_level(left, last), taken
    room = heir.counter.rate.capacity if _takes_no_debt(heir, source.counter) else MAX_USED
    excess = sum(units for _, units in taken) - room
    for first, units in taken:
        filled.add(heir.counter, first, max(units - max(excess, 0), 0))
        excess -= units
    return replace(filled, dated=dated)
