"""Which of a charge's units are past its quota.

A call that outlasts an edit is billed as if it had ended at once. It pays for what did not fit on
its own terms. The rest takes room from the later calls, so it pays for those that then do not fit.

Earlier overage uses up nothing of a raised amount, so no unit is paid for twice.
"""

from dataclasses import replace
from typing import NamedTuple

from ratelimits.engine.counters import Counter
from ratelimits.reporting.usage.batches import Spent
from ratelimits.reporting.usage.ledger import Ledger
from ratelimits.reporting.usage.ledger.edits import Edit
from ratelimits.reporting.usage.ledger.rows import MAX_USED, counter_of

_EDITS_KEPT = 8  # of one ledger


class Terms(NamedTuple):
    counter: Counter  # the limit to post a charge under
    outlasted: Edit | None
    are_latest: bool


class Paid(NamedTuple):
    """What one charge took beside its quota, and how that stood afterwards."""

    from_credits: int = 0
    overage: int = 0
    spare: int = MAX_USED  # as in Edit
    begins: int = 0


def terms_of(ledger: Ledger, spent: Spent, units: int) -> Terms:
    """If the charge is the latest, the ledger notes it, and any edit that it shows."""
    counter, at = counter_of(spent.counter), spent.first
    begun, edit = at, None
    if at < ledger.ends:
        begun = max(spent.reserved_at, ledger.begins) if spent.reserved_at else at
        edit = _edit_after(ledger, begun, counter.rate.capacity)
    if not edit and begun >= ledger.latest:
        begun = at
        if counter.rate.capacity != ledger.counter.rate.capacity:
            _note_edit(ledger, at, replaced=False)
    # An estimate's own terms were posted when it was made, and perhaps others at that instant.
    counter = _with_later_terms(ledger, counter, at - 1 if spent.held and units else begun)
    counter = replace(counter, rate=ledger.counter.rate) if edit else counter
    return Terms(counter, edit, begun == ledger.latest)


def _with_later_terms(ledger: Ledger, counter: Counter, at: int) -> Counter:
    """A charge that later ones have overtaken gets any larger amount and credits that they had.

    They took its place in the quota, so on its own terms it would be billed as overage.
    It never takes the ledger back to an earlier algorithm, or a bucket to an earlier rate.
    """
    later, overtaken = ledger.counter, ledger.begins <= at < ledger.latest
    ledger.latest = max(ledger.latest, at)
    if not overtaken:
        return counter
    credits = {credit.id: credit for credit in (*counter.credits, *later.credits)}
    if ledger.is_bucket or later.rate.algorithm is not counter.rate.algorithm:
        rate = later.rate
    elif ledger.is_fixed:
        rate = max(counter.rate, later.rate, key=lambda rate: rate.amount)
    else:
        rate = counter.rate
    return replace(counter, rate=rate, credits=tuple(credits.values()))


def past_amount(ledger: Ledger, at: int, units: int, edit: Edit | None) -> tuple[int, int]:
    """How many of a new charge's units credits may pay for, and how many somebody must."""
    left, billed = (edit.left, edit.overage) if edit else (ledger.left(at), _billed(ledger, at))
    past, unpaid = _beyond(units, left), _beyond(units, left + billed)
    if edit and at >= edit.begins:
        unpaid += min(edit.later, _beyond(units - unpaid, edit.spare))
    return max(past, unpaid), unpaid


def bill(ledger: Ledger, at: int, units: int, edit: Edit | None, paid: Paid) -> Paid:
    """Note how the charge that was just added is paid for. Returns that, filled in."""
    ledger.overage += paid.overage
    if not ledger.is_fixed:
        ledger.overage = min(ledger.overage, max(-ledger.left(at), 0))
    paid = paid._replace(spare=ledger.left(at) + _billed(ledger, at), begins=ledger.begins)
    _count(ledger.edits, edit, units, paid)
    return paid


def follow(ledger: Ledger, at: int, units: int, paid: Paid) -> None:
    """Add a charge that another quota of its family took, as it was paid for there."""
    last = ledger.edits[-1] if ledger.edits else None
    if not (last and last.replaced and last.at >= ledger.latest):
        _note_edit(ledger, at, replaced=True)
    ledger.add(ledger.counter, at, units - paid.from_credits if ledger.counter.billed else units)
    if at >= ledger.begins:
        ledger.overage += paid.overage if ledger.is_fixed else 0
        _count(ledger.edits, _edit_after(ledger, at), units, paid)


def take_overage(heir: Ledger, source: Ledger, at: int) -> None:
    """After the heir has taken over the source's use."""
    billed = min(_all_billed(source, at), heir.used(at))
    if source.is_fixed and source.begins < heir.begins:  # only the newest units are sure to be it
        billed = min(billed, max(-source.left(at), 0))
    heir.overage = billed if heir.is_fixed else 0
    if not heir.is_fixed and source.counter.billed:
        heir.edits = [Edit(at, source.counter.rate.capacity, source.left(at), billed)]


def _beyond(units: int, room: int) -> int:
    return max(units - max(room, 0), 0)


def _billed(ledger: Ledger, now: int) -> int:
    """The overage among its units that leaves room for others."""
    if ledger.is_fixed:
        return ledger.overage
    # It was the newest of the units at an edit, and so is the last of those to be freed.
    return max([0, *(min(edit.overage, ledger.used(now) - edit.later) for edit in ledger.edits)])


def _all_billed(ledger: Ledger, now: int) -> int:
    since_edit = 0 if ledger.is_fixed else min(ledger.overage, max(-ledger.left(now), 0))
    return _billed(ledger, now) + since_edit


def _note_edit(ledger: Ledger, at: int, replaced: bool) -> None:
    is_running = at < ledger.ends or ledger.is_bucket  # which may have only holds
    if ledger.counter.billed and is_running and 0 < ledger.latest <= at:
        amount = ledger.counter.rate.capacity
        edit = Edit(at, amount, ledger.left(at), _all_billed(ledger, at), replaced)
        ledger.edits = [*ledger.edits, edit][-_EDITS_KEPT:]
        ledger.overage = ledger.overage if ledger.is_fixed else 0


def _edit_after(ledger: Ledger, at: int, amount: int | None = None) -> Edit | None:
    """The first, of those that ended the `amount` if one is given."""
    return next((e for e in ledger.edits if at < e.at and amount in (None, e.amount)), None)


def _count(edits: list[Edit], outlasted: Edit | None, units: int, paid: Paid) -> None:
    """Tell the edits before a charge of a later one, and those after it of an earlier one."""
    place = edits.index(outlasted) if outlasted else len(edits)
    in_quota = units - paid.from_credits - paid.overage
    for edit in edits[:place] if in_quota > 0 else ():
        edit.spare = min(edit.spare, paid.spare) if edit.later else paid.spare
        edit.later, edit.begins = edit.later + in_quota, max(edit.begins, paid.begins)
    own_past = _beyond(units, outlasted.left) if outlasted else 0  # it paid the rest for later ones
    own_credits = min(paid.from_credits, own_past)
    own_overage = min(paid.overage, own_past - own_credits)
    for edit in edits[place:]:
        edit.left, edit.overage = edit.left - units + own_credits, edit.overage + own_overage
        edit.later = max(edit.later - (units - in_quota - own_credits - own_overage), 0)
        edit.spare -= in_quota
