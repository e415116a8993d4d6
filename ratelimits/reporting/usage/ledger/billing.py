"""Which of a charge's units are past its quota.

A call that outlasts an edit is billed as if it had ended at once. It pays for what did not fit on
its own terms. The rest takes room from the later calls, so it pays for those that then do not fit.
"""

from dataclasses import replace
from itertools import dropwhile
from typing import NamedTuple

from ratelimits.engine.counters import Counter
from ratelimits.reporting.usage.batches import Spent
from ratelimits.reporting.usage.ledger import Ledger
from ratelimits.reporting.usage.ledger.edits import Bill, Edit, beyond, note_earlier
from ratelimits.reporting.usage.ledger.rows import counter_of

_EDITS_KEPT = 8  # of one ledger


class Terms(NamedTuple):
    counter: Counter  # the limit to post a charge under
    amount: int  # that it was made under
    outlasted: list[Edit]
    are_latest: bool


class Due(NamedTuple):
    """Of one charge's units."""

    past: int  # those beyond what the quota includes. Credits pay for them first.
    for_later: int  # as in Bill


def note_terms(ledger: Ledger, spent: Spent, units: int) -> Terms:
    """Of a new charge. If it is the latest, the ledger notes that, and any edit that it shows."""
    counter, at = counter_of(spent.counter), spent.first
    amount, (begun, outlasted) = counter.rate.capacity, _begun(ledger, spent)
    if not outlasted and begun >= ledger.latest:
        begun, was_replaced = at, ledger.edits and ledger.edits[-1].heir is not None
        if was_replaced or amount != ledger.counter.rate.capacity:
            _note_edit(ledger, at)
    # An estimate's own terms were posted when it was made, and perhaps others at that instant.
    if spent.held and units:
        begun = at = at - 1
    elif spent.was_held and ledger.is_bucket:
        begun = min(begun, at - 1)
    counter = _with_later_terms(ledger, counter, max(begun, min(spent.first, ledger.begins)))
    counter = replace(counter, rate=ledger.counter.rate) if outlasted else counter
    are_latest, ledger.latest = begun >= ledger.latest, max(ledger.latest, at)
    return Terms(counter, amount, outlasted, are_latest)


def _begun(ledger: Ledger, spent: Spent) -> tuple[int, list[Edit]]:
    """When its call began in this window, and the edits since its terms."""
    if spent.first >= ledger.ends and not ledger.is_bucket:
        return spent.first, []
    begun = max(spent.reserved_at, ledger.begins) if spent.reserved_at else spent.first
    return begun, _edits_after(ledger, begun, counter_of(spent.counter).rate.capacity)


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


def due_of(ledger: Ledger, at: int, units: int, outlasted: list[Edit]) -> Due:
    """Of a new charge, before it is added."""
    spare = ledger.spare(at)
    if outlasted:
        edit, later = outlasted[0], sum(each.later for each in outlasted)
        on_its_terms = spare + edit.amount - ledger.counter.rate.capacity + later
        may_have_freed = at > edit.at and not ledger.is_fixed
        spare = max(edit.spare, on_its_terms) if may_have_freed else edit.spare
    own = past = beyond(units, spare)
    for edit in outlasted:
        past += edit.pushed_out(at, units - past)
    return Due(past, past - own)


def charge(ledger: Ledger, terms: Terms, at: int, units: int, due: Due, drawn: int) -> Bill:
    """Add a new charge to a billed quota. Credits have paid for `drawn` of its units."""
    refills = terms.amount and not ledger.is_fixed
    is_debt = refills and terms.counter.overage == 0  # which time pays off
    overage = 0 if is_debt else due.past - drawn
    overage -= _waive(ledger, terms.counter.overage, at, units - drawn, overage)
    ledger.add(terms.counter, at, units - drawn)
    ledger.exclude(at, overage)
    payer = f"{terms.counter.id}:{terms.amount}"
    for_later = min(due.for_later, drawn + overage)
    bill = Bill(drawn, overage, for_later, payer, ledger.spare(at), ledger.begins)
    _note_bill(ledger, terms.outlasted, at, units, bill)
    return bill


def _waive(ledger: Ledger, cap: int | None, at: int, units: int, overage: int) -> int:
    """How much of a charge's overage Redis would have refused, had it known of the unseen units."""
    unseen, repaired_at = ledger.unseen or (0, 0)
    if not unseen or cap is None or 0 < repaired_at < at:
        ledger.unseen = None
        return 0
    waived = min(beyond(units, ledger.left(at) + cap), overage, unseen)
    ledger.unseen = unseen - waived, repaired_at
    return waived


def follow(ledger: Ledger, at: int, units: int, bill: Bill, room: int) -> None:
    """Add what it has `room` for of another quota's charge, as that was paid for there."""
    last = ledger.edits[-1] if ledger.edits else None
    if not last or (at >= last.at and last.heir != bill.payer):
        _note_edit(ledger, at, bill.payer)
    if units:
        prepaid = bill.from_credits if ledger.counter.billed else 0
        ledger.add(ledger.counter, at, taken := min(units - prepaid, room))
        ledger.exclude(at, min(bill.units - prepaid, taken))
        if at >= ledger.begins:
            _note_bill(ledger, _edits_after(ledger, at), at, units, bill)


def _note_edit(ledger: Ledger, at: int, heir: str | None = None) -> None:
    is_running = at < ledger.ends or ledger.is_bucket  # which may have only holds
    if ledger.counter.billed and is_running and 0 < ledger.latest <= at:
        edit = Edit(at, ledger.counter.rate.capacity, ledger.spare(at), heir)
        ledger.edits = [*ledger.edits, edit][-_EDITS_KEPT:]


def _edits_after(ledger: Ledger, at: int, amount: int | None = None) -> list[Edit]:
    """From the first that ended the `amount`, if one is given."""
    return list(dropwhile(lambda e: at >= e.at or amount not in (None, e.amount), ledger.edits))


def _note_bill(ledger: Ledger, outlasted: list[Edit], at: int, units: int, bill: Bill) -> None:
    if earlier := [edit for edit in ledger.edits if edit not in outlasted]:
        earlier[-1].note_later(units, bill)
    note_earlier(outlasted, at, units, bill)
