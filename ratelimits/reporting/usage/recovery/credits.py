"""Keeping the credits in Redis in step with statements.

Redis draws on them for estimates, and a ledger for final figures, so the two can split the same
use differently between a quota and its credits. The statement goes by the ledger.

Units that one count lacks and another has too many of are moved at once, which changes no total.
Any further surplus of a credit may belong to calls that SQL has yet to hear of. It is given back
once every process has had time to report those.
"""

import contextlib
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, replace

from django.db.models import Q

from ratelimits.engine import clock
from ratelimits.engine.backends.server import Unavailable
from ratelimits.engine.budget import Budget
from ratelimits.engine.counters import COST
from ratelimits.engine.decision import Reading
from ratelimits.engine.protocol import CHARGE, PEEK
from ratelimits.engine.rates import HOUR
from ratelimits.engine.store import store
from ratelimits.models import Hold, Quota, Run
from ratelimits.reporting.usage.batches import Spent
from ratelimits.reporting.usage.ledger import Ledger, holds
from ratelimits.reporting.usage.ledger.posting import Books
from ratelimits.reporting.usage.ledger.rows import BySubject, counter_of, write
from ratelimits.reporting.usage.recovery import claims, owed

_COMPARED_EVERY = HOUR  # while their account is idle
_DATED = 1  # any time will do: a charge with none would count as a draw for the present call


@dataclass
class _Count:
    """One quota or credit."""

    row: Quota
    ledger: Ledger  # with the holds
    in_redis: Reading
    lead: int  # how many more units Redis has
    held: int  # of the ledger's. They stay where Redis has them, for their refunds to find.

    @property
    def lead_within_amount(self) -> int:
        used, amount = self.in_redis.used, self.in_redis.counter.rate.capacity
        return min(used, amount) - min(used - self.lead, amount)

    def add(self, units: int) -> None:
        """Add them in Redis, or take the newest off if they are negative."""
        alone, subject = replace(self.ledger.in_redis, credits=()).apart(), self.row.subject
        if alone.credit or units < 0:
            since = _DATED if alone.credit else 0
            store().amend(Budget.alone(alone), subject, CHARGE, units, 1, since)
        else:
            owed.charge_newest(replace(self.ledger, counter=alone), subject, units)
        self.in_redis = self.in_redis._replace(used=self.in_redis.used + units)
        self.lead += units


def mark_due() -> None:
    """The credits that have a surplus, or have not been compared for long."""
    due = Q(surplus__gt=0) | Q(surplus_at__lt=(clock.now() - _COMPARED_EVERY) * 1000)
    unmarked = Quota.objects.filter(repair=Quota.Repair.NONE, surplus_at__gt=0)
    unmarked.filter(due).update(repair=Quota.Repair.RAISE)


def realign(using: str, stored: BySubject, held: Collection[Hold], stored_until: float) -> None:
    """For each meter that has a marked credit. Call it under Run.lock, before their repair.

    The ledgers have every batch that was sent before the Unix time `stored_until`.
    """
    if not (to_compare := {who: rows for who, rows in stored.items() if _marked_credits(rows)}):
        return
    lost_at, silence = Run.objects.using(using).get().lost_at * 1000, claims.longest_silence()
    may_lack = {hold.subject for hold in held if hold.placed <= lost_at}
    for subject, books in holds.preview(using, to_compare, held).items():
        for meter, marked in _marked_credits(stored[subject]).items():
            wait = clock.now() - stored_until + silence
            with contextlib.suppress(Unavailable):
                _realign(_billed(stored[subject], meter), marked, books, wait, subject in may_lack)


def _realign(
    billed: Sequence[Quota], marked: Sequence[Quota], books: Books, wait: float, may_lack: bool
) -> None:
    """The ledgers have each call from more than `wait` seconds ago."""
    now, counts = _read([*billed, *marked], books)
    quotas, credits = counts[: len(billed)], []
    for credit in counts[len(billed) :]:
        if credit.in_redis.reset_after:
            credits.append(credit)
        else:  # it has expired, and Redis may have dropped it
            credit.row.surplus = credit.row.surplus_at = 0
    _move_all(quotas, credits, takes_holds=False)
    if not may_lack:  # so what one still lacks is in another, behind a refund on its way
        _move_all(quotas, credits, takes_holds=True)
    lacking = sum(max(-each.lead, 0) for each in (*quotas, *credits))  # holds, or a loss
    for credit in credits:
        _age_surplus(credit, credit.lead - lacking, quotas, now, now - wait * 1000)
        if credit.row.used >= credit.row.amount:  # it is spent for good
            credit.row.surplus = credit.row.surplus_at = 0


def _marked_credits(rows: Iterable[Quota]) -> dict[str, list[Quota]]:
    """By meter."""
    found = defaultdict(list)
    for row in rows:
        if row.repair and (counter := counter_of(row.counter)).credit:
            found[counter.meter].append(row)
    return found


def _billed(rows: Iterable[Quota], meter: str) -> list[Quota]:
    """The quotas that this meter's credits stand behind: for each label, the last one charged."""
    own = (row for row in rows if (c := counter_of(row.counter)).billed and c.meter == meter)
    by_age = sorted(own, key=lambda row: Ledger.of(row).latest)
    return list({counter_of(row.counter).label: row for row in by_age}.values())


def _read(rows: Sequence[Quota], books: Books) -> tuple[int, list[_Count]]:
    """Redis's time, and their counts at that one instant."""
    ledgers = [books.ledger(counter_of(row.counter)) for row in rows]
    alone = (replace(ledger.in_redis, per=0, meter=COST, credits=()).apart() for ledger in ledgers)
    seen, counts = store().amend(Budget(alone), rows[0].subject, PEEK), []
    for row, ledger, reading in zip(rows, ledgers, seen.readings, strict=True):
        final, with_holds = Ledger.of(row).used(seen.at), ledger.used(seen.at)
        counts.append(_Count(row, ledger, reading, reading.used - with_holds, with_holds - final))
    return int(seen.at), counts


def _move_all(quotas: Sequence[_Count], credits: Sequence[_Count], takes_holds: bool) -> None:
    _move(quotas, credits, takes_holds)
    _move(credits, [*credits, *quotas], takes_holds)


def _move(sources: Iterable[_Count], targets: Collection[_Count], takes_holds: bool) -> None:
    for source in sources:
        for target in targets:
            spare = source.lead + source.held if takes_holds else source.lead
            if (units := min(spare, -target.lead - target.held)) > 0:
                source.add(-units)
                source.row.surplus = max(source.row.surplus - units, 0)
                target.add(units)


def _age_surplus(credit: _Count, lead: int, quotas: Iterable[_Count], now: int, due: float) -> None:
    """Give its surplus back if that was noted before `due`. With none left, note today's `lead`."""
    row = credit.row
    row.surplus = min(row.surplus, lead)
    if row.surplus > 0 and row.surplus_at < due:
        # A quota with use that its ledger lacks was right to draw on credits that much sooner.
        sooner = max([0, *(quota.lead_within_amount for quota in quotas)])
        if row.surplus > sooner:
            credit.add(sooner - row.surplus)
            lead -= row.surplus - sooner
        row.surplus = 0
    if row.surplus <= 0:
        row.surplus, row.surplus_at = max(lead, 0), now


def deduct_late_units(using: str, spent: Collection[Spent]) -> None:
    """Calls that were under way when a surplus was noted explain that much of it.

    Call it under Run.lock.
    """
    rows = list(Quota.objects.using(using).filter(surplus_at__gt=0, surplus__gt=0))
    waiting = defaultdict(list)
    for row in rows:
        waiting[row.subject, counter_of(row.counter).meter].append(row)
    for each in spent if rows else ():
        quota = counter_of(each.counter)
        for subject, units in zip(each.subjects, each.units, strict=False):
            for row in waiting.get((subject, quota.meter), ()):
                if quota.billed and each.first <= row.surplus_at:
                    # An estimate counts in full at its start. Its end then cancels the charge for
                    # what it covered. A refunded call has only `unused`.
                    row.surplus -= units + each.unused
    write(using, rows)
