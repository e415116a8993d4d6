"""Which of a charge's units are past its quota.

A call that outlasts an edit is billed as if it had ended at once. It pays for what did not fit on
its own terms. The rest takes room from the later calls, so it pays for those that then do not fit.
"""

from dataclasses import replace
from typing import NamedTuple

from ratelimits.engine.counters import Counter
from ratelimits.reporting.usage.batches import Spent
from ratelimits.reporting.usage.ledger import Ledger
from ratelimits.reporting.usage.ledger.edits import Edit, Paid, Room
from ratelimits.reporting.usage.ledger.rows import counter_of

_EDITS_KEPT = 8  # of one ledger


class Terms(NamedTuple):
    counter: Counter  # the limit to post a charge under
    outlasted: Edit | None
    are_latest: bool


def note_terms(ledger: Ledger, spent: Spent, units: int) -> Terms:
    """Of a new charge. If it is the latest, the ledger notes that, and any edit that it shows."""
    counter, at = counter_of(spent.counter), spent.first
    begun, edit = _begun(ledger, spent)
    if not edit and begun >= ledger.latest:
        begun = at
        if counter.rate.capacity != ledger.counter.rate.capacity:
            _note_edit(ledger, at, replaced=False)
    # An estimate's own terms were posted when it was made, and perhaps others at that instant.
    if spent.held and units:
        begun = at = at - 1
    counter = _with_later_terms(ledger, counter, begun)
    counter = replace(counter, rate=ledger.counter.rate) if edit else counter
    are_latest, ledger.latest = begun >= ledger.latest, max(ledger.latest, at)
    return Terms(counter, edit, are_latest)


def _begun(ledger: Ledger, spent: Spent) -> tuple[int, Edit | None]:
    """When its call began in this window, and any edit that has ended its terms since."""
    if spent.first >= ledger.ends:
        return spent.first, None
    begun = max(spent.reserved_at, ledger.begins) if spent.reserved_at else spent.first
    return begun, _edit_after(ledger, begun, counter_of(spent.counter).rate.capacity)


def _with_later_terms(ledger: Ledger, counter: Counter, at: int) -> Counter:
    """A charge that later ones have overtaken gets any larger amount and credits that they had.

    They took its place in the quota, so on its own terms it would be billed as overage.
    It never takes the ledger back to an earlier algorithm, or a bucket to an earlier rate.
    """
    if not ledger.begins <= at < ledger.latest:
        return counter
    later = ledger.counter
    credits = {credit.id: credit for credit in (*counter.credits, *later.credits)}
    if ledger.is_bucket or later.rate.algorithm is not counter.rate.algorithm:
        rate = later.rate
    elif ledger.is_fixed:
        rate = max(counter.rate, later.rate, key=lambda rate: rate.amount)
    else:
        rate = counter.rate
    return replace(counter, rate=rate, credits=tuple(credits.values()))


def past_amount(ledger: Ledger, at: int, units: int, edit: Edit | None) -> tuple[int, int]:
    """How many of a new charge's units credits may pay for, and how many somebody must.

    A fixed window's earlier overage uses up nothing of a raised amount, so none is paid for twice.
    """
    left, overage = (edit.left, edit.overage) if edit else (ledger.left(at), ledger.overage)
    if edit and at > edit.at and not ledger.is_fixed:  # some may have been freed since
        left = max(left, edit.amount - (ledger.used(at) - edit.later))
    past, unpaid = _beyond(units, left), _beyond(units, left + overage * ledger.is_fixed)
    if edit and at >= edit.begins:
        unpaid += min(edit.later, _beyond(units - unpaid, edit.spare))
    return max(past, unpaid), unpaid


def bill(ledger: Ledger, at: int, units: int, edit: Edit | None, paid: Paid) -> Room:
    """Note how the charge that was just added is paid for."""
    spare = ledger.left(at) + (ledger.overage + paid.overage) * ledger.is_fixed
    _note_paid(ledger, edit, units, paid, room := Room(spare, ledger.begins))
    return room


def follow(ledger: Ledger, at: int, units: int, paid: Paid, room: Room) -> None:
    """Add a charge that another quota of its family took, as it was paid for there."""
    last = ledger.edits[-1] if ledger.edits else None
    if not (last and last.replaced and last.at >= ledger.latest):
        _note_edit(ledger, at, replaced=True)
    ledger.add(ledger.counter, at, units - paid.from_credits if ledger.counter.billed else units)
    if at >= ledger.begins:
        _note_paid(ledger, _edit_after(ledger, at), units, paid, room)


def _beyond(units: int, room: int) -> int:
    return max(units - max(room, 0), 0)


def _note_edit(ledger: Ledger, at: int, replaced: bool) -> None:
    is_running = at < ledger.ends or ledger.is_bucket  # which may have only holds
    if ledger.counter.billed and is_running and 0 < ledger.latest <= at:
        edit = Edit(at, ledger.counter.rate.capacity, ledger.left(at), ledger.overage, replaced)
        ledger.edits = [*ledger.edits, edit][-_EDITS_KEPT:]


def _edit_after(ledger: Ledger, at: int, amount: int | None = None) -> Edit | None:
    """The first, of those that ended the `amount` if one is given."""
    return next((e for e in ledger.edits if at < e.at and amount in (None, e.amount)), None)


def _note_paid(ledger: Ledger, outlasted: Edit | None, units: int, paid: Paid, room: Room) -> None:
    if ledger.is_fixed:
        ledger.overage += paid.overage
    place = ledger.edits.index(outlasted) if outlasted else len(ledger.edits)
    for edit in ledger.edits[:place]:
        edit.note_later(units, paid, room)
    if outlasted:
        past = _beyond(units, outlasted.left)
        from_credits = min(paid.from_credits, past)
        own = Paid(from_credits, min(paid.overage, past - from_credits))
        for edit in ledger.edits[place:]:
            edit.note_earlier(units, paid, own)
