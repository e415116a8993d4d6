"""What Redis lacks of the units that reach a ledger after its quota was restored.

Each unit from before the checkpoint comes off its lead, and what the lead does not cover is owed to
Redis. A unit that is in doubt is left out, so Redis never gets too much, and the next checkpoint
makes up for it.
"""

import math
from collections.abc import Collection, Iterable, Sequence

from ratelimits.models import Checkpoint, Quota, Refund
from ratelimits.reporting.usage.batches import Spent
from ratelimits.reporting.usage.ledger import Ledger, counter_of, place, posting
from ratelimits.reporting.usage.ledger.holds import End
from ratelimits.reporting.usage.recovery import checkpoints
from ratelimits.reporting.usage.upserts import chunks


def post(using: str, spent: Iterable[Spent], ends: Sequence[End]) -> list[End]:
    """Call it under Run.lock, once the ledgers have these.

    Returns the ends, with `missed` set on just those that still need a rebuild.
    """
    if not checkpoints.current(using).exists():
        return list(ends)
    charges = [
        (_place(each, subject), each, times)
        for each in spent
        if each.times and not posting.is_owed(each)
        for subject, times in zip(each.subjects, each.times, strict=True)
    ]
    ended = [(_place(end.spent, end.spent.subjects[0]), end) for end in ends]
    leads = _leads(using, {row[0] for row in charges} | {row[0] for row in ended})
    for digest, each, times in charges:
        if lead := leads.get(digest):
            for offset, units in zip(times[::2], times[1::2], strict=True):
                lead.count(each.counter, each.first + offset, units)
    judged = [leads[digest].settle(end) if digest in leads else end for digest, end in ended]
    for lead in leads.values():
        lead.pass_on_debt()
    checkpoints.write(using, [lead.point for lead in leads.values()])
    return judged


def _place(spent: Spent, subject: str) -> int:
    return place(counter_of(spent.counter), subject)


def _leads(using: str, digests: Collection[int]) -> dict[int, "_Lead"]:
    leads: dict[int, _Lead] = {}
    for some in chunks(list(digests)):
        points = checkpoints.current(using).in_bulk(some, field_name="digest")
        rows = Quota.objects.using(using).in_bulk(list(points), field_name="digest")
        leads |= {digest: _Lead(points[digest], row) for digest, row in rows.items()}
    return leads


class _Lead:
    """One checkpoint, while late units come off it."""

    def __init__(self, point: Checkpoint, row: Quota) -> None:
        self.point, self._row = point, row
        ledger = Ledger.of(row)
        in_later_window = ledger.is_fixed and point.read_at >= ledger.ends
        begins = ledger.ends if in_later_window else ledger.begins
        self._counts_from = max(begins, point.read_at - checkpoints.LASTS)
        self._drains = ledger.drains

    def count(self, counter: str, at: int, units: int) -> None:
        point = self.point
        if not (units and self._counts_from <= at <= point.read_at):
            return
        if at < point.read_at and counter == point.counter:
            point.lead -= max(units - math.floor((point.read_at - at) * self._drains), 0)
        else:
            point.in_doubt = True

    def settle(self, end: End) -> End:
        """Allow for the unused part of an estimate. What it covered has come as a charge.

        That part was refunded in Redis at the time `told`. If that was before the restore, the
        restore may have brought it back. If it was after the checkpoint, the lead includes it.
        """
        point, spent = self.point, end.spent
        if not spent.told:
            return end
        if not spent.unused:
            return end._replace(missed=False)
        if point.matched_ledger:
            is_unknown = spent.told == point.restored_at
        else:
            is_unknown = end.missed or spent.told <= point.restored_at
        if is_unknown:
            return end._replace(missed=True)
        was_in_redis = end.placed >= point.restored_at and spent.first != point.restored_at
        came_back = was_in_redis and spent.told < point.restored_at
        if came_back:
            refund = {"counter": spent.counter, "at": spent.first, "units": spent.unused}
            Refund.objects.create(subject=self._row.subject, **refund)
        if spent.first <= point.read_at and (came_back or spent.told >= point.read_at):
            # A restored credit gives back only so much, to whichever estimates end first.
            is_refunded = spent.first > point.restored_at or not counter_of(spent.counter).credits
            if was_in_redis and is_refunded and spent.told != point.read_at:
                self.count(spent.counter, spent.first, spent.unused)
            else:
                point.in_doubt = True
        return end._replace(missed=False)

    def pass_on_debt(self) -> None:
        if self.point.lead < 0:
            self._row.owed, self.point.lead = self._row.owed - self.point.lead, 0
            self._row.save(update_fields=["owed"])
