"""What Redis lacks of the units that reach a ledger after its quota was restored.

Each unit from before the checkpoint comes off its lead, and what the lead does not cover is owed to
Redis. A unit that is in doubt is left out, so Redis never gets too much, and the next checkpoint
makes up for it.
"""

import json
import math
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence

from ratelimits.engine import clock
from ratelimits.engine.counters import Counter
from ratelimits.models import Checkpoint, Hold, Quota, Refund
from ratelimits.reporting.usage.batches import Spent, kin
from ratelimits.reporting.usage.ledger import Ledger, holds, posting, slices
from ratelimits.reporting.usage.ledger.holds import End
from ratelimits.reporting.usage.ledger.rows import BySubject, counter_of, place, rows_of
from ratelimits.reporting.usage.recovery import checkpoints
from ratelimits.reporting.usage.upserts import chunks


def post(using: str, spent: Collection[Spent], ends: Sequence[End]) -> list[End]:
    """Call it under Run.lock, once the ledgers and the holds have these.

    Returns the ends, with `missed` set on just those that still need a rebuild.
    """
    if not checkpoints.current(using).exists():
        return list(ends)
    _put_back_in_replaced(using, [each for each in spent if each.held and each.units[0] > 0])
    subjects = {_place(each, subject): subject for each in spent for subject in each.subjects}
    points = checkpoints.of(using, subjects)
    stored = rows_of(using, {subjects[point.digest] for point in points.values()})
    rows = (row for own in stored.values() for row in own)
    leads = {point.digest: _Lead(point, row) for row in rows if (point := points.get(row.digest))}
    for each in (each for each in spent if each.times and not posting.is_owed(each)):
        for subject, times in zip(each.subjects, each.times, strict=True):
            if lead := leads.get(_place(each, subject)):
                for offset, units in zip(times[::2], times[1::2], strict=True):
                    lead.count(each.counter, each.first + offset, units)
    ended = [(_place(end.spent, end.spent.subjects[0]), end) for end in ends]
    judged = [
        leads[digest].settle(end) if digest in leads and not _has_spread(end, stored) else end
        for digest, end in ended
    ]
    held = _holds(using, {lead.subject for lead in leads.values()})
    for digest, lead in leads.items():
        lead.put_back(held[digest])
        lead.pass_on_debt(held[digest])
    checkpoints.write(using, [lead.point for lead in leads.values()])
    return judged


def _place(spent: Spent, subject: str) -> int:
    return place(counter_of(spent.counter), subject)


def _put_back_in_replaced(using: str, estimates: Collection[Spent]) -> None:
    """A quota that these follow lacks them, if it was made to match SQL before they got there."""
    stored, lacking = rows_of(using, {each.subjects[0] for each in estimates}), {}
    points = checkpoints.of(using, (row.digest for rows in stored.values() for row in rows))
    for each in (each for each in estimates if each.told):
        own, rows = counter_of(each.counter), stored[each.subjects[0]]
        matched = {
            counter_of(row.counter): row
            for row in rows
            if (point := points.get(row.digest)) and point.matched_ledger
            if each.first < point.begun_at
        }
        for old in (other for other in kin(own, matched) if other.id not in each.beside):
            if (ledger := Ledger.of(matched[old])).follows(own, each.first):
                lacking[ledger.in_redis, each.subjects[0], each.first] = each.units[0]
    for (quota, subject, at), units in lacking.items():
        _amend(quota, subject, at, units)


def _amend(quota: Counter, subject: str, at: int, units: int) -> None:
    """Have Redis add them at that time, or take them off if they are negative."""
    apart = json.dumps(quota.apart().dump())
    Refund.objects.create(counter=apart, subject=subject, at=at, units=-units)


def _has_spread(end: End, stored: BySubject) -> bool:
    """Whether a restore may have given a refunded hold to a quota from before or after its own."""
    spent, own = end.spent, counter_of(end.spent.counter)
    rows = {counter_of(row.counter): row for row in stored[spent.subjects[0]]}
    others = (Ledger.of(rows[c]) for c in kin(own, rows) if c.id not in spent.beside)
    return bool(spent.unused) and any(
        other.latest >= spent.first or other.follows(own, spent.first) for other in others
    )


def _holds(using: str, subjects: Collection[str]) -> dict[int, list[Hold]]:
    """By their quotas' digests."""
    found = defaultdict(list)
    for some in chunks(list(subjects)):
        for hold in holds.of(using, some):
            found[holds.place_of(hold)].append(hold)
    return found


class _Lead:
    """One checkpoint, while late units come off it."""

    def __init__(self, point: Checkpoint, row: Quota) -> None:
        self.point, self._row, self.subject = point, row, row.subject
        self._then, ledger = Ledger(counter_of(point.counter)), Ledger.of(row)  # its terms, and now
        if ledger.is_fixed:
            self._counts_from = ledger.ends if point.read_at >= ledger.ends else ledger.begins
        else:  # the oldest slice may have been freed already
            period = ledger.counter.rate.period * 1000
            oldest = point.read_at - period + period // slices.IN_A_PERIOD
            self._counts_from = max(ledger.begins, oldest)

    def count(self, counter: str, at: int, units: int) -> None:
        point = self.point
        if not (units and self._counts_from <= at <= point.read_at):
            return
        if at < point.read_at and counter == point.counter:
            point.lead -= self._left_of(units, at)
        else:
            point.in_doubt = True

    def _left_of(self, units: int, at: int) -> int:
        """At the checkpoint."""
        return max(units - math.floor((self.point.read_at - at) * self._then.drains), 0)

    def settle(self, end: End) -> End:
        """Allow for the unused part of an estimate. What it covered has come as a charge.

        The checkpoint's times come in this order: `begun_at`, `restored_at` and `read_at`. Redis
        was asked to refund that part at the time `told`.

        - Before the restore: that undid the refund, if it gave Redis the estimate. So ask again.
        - During it, or at a time whose effect is not known: rebuild.
        - After it: ask again only for what Redis did not find, or rebuild if it had that.

        Whatever Redis refunds after `read_at` was part of the lead, and comes off it.
        """
        point, spent = self.point, end.spent
        if not spent.told:
            return end
        if not spent.unused:
            return end._replace(missed=False)
        if point.matched_ledger:
            is_unknown = point.begun_at <= spent.told <= point.restored_at
        else:
            is_unknown = end.missed or spent.told <= point.restored_at
        had_it = point.restored_at <= end.placed < spent.told or spent.first < point.covered_at
        if is_unknown or spent.told <= point.covered_at or (had_it and holds.is_stranded(spent)):
            return end._replace(missed=True)
        refunded = spent.unused - spent.kept if spent.told > point.restored_at else 0
        was_given = end.placed >= point.restored_at and spent.first < point.begun_at
        again = spent.unused - refunded if was_given else 0
        if again and counter_of(spent.counter).rate.algorithm != self._then.counter.rate.algorithm:
            return end._replace(missed=True)  # a refund would bring its old record back
        if again:
            # A bucket that stood empty before it was given the estimate would keep an older one.
            is_redated = self._then.is_bucket and spent.told <= end.placed
            at = end.placed if is_redated else spent.first
            _amend(counter_of(spent.counter), self.subject, at, -again)
        later = refunded if spent.told > point.read_at else 0
        self.count(spent.counter, spent.first, again + later)
        point.in_doubt |= spent.told == point.read_at
        return end._replace(missed=False)

    def put_back(self, held: Iterable[Hold]) -> None:
        """Those that a rebuild left out. A sliding quota refunds one only from its own time.

        Redis may have one that is in doubt, so that waits for the next rebuild.
        """
        point = self.point
        if point.matched_ledger and self._then.slides:
            sure = (hold for hold in self._counted(held) if hold.placed != Hold.IN_DOUBT)
            left_out = [hold for hold in sure if hold.placed < point.begun_at]
            for hold in left_out:
                _amend(holds.quota_of(hold), self.subject, hold.at, hold.units)
                point.lead += hold.units
            holds.note_placed(left_out, point.restored_at)

    def pass_on_debt(self, held: Iterable[Hold]) -> None:
        """Once the ends from before the checkpoint are in, the lead must cover the holds too."""
        point, needed = self.point, 0
        if clock.now() * 1000 - point.read_at >= checkpoints.ARRIVE_WITHIN:
            needed = sum(self._left_of(hold.units, hold.at) for hold in self._counted(held))
        if point.lead < needed:
            self._row.owed += needed - point.lead
            self._row.save(update_fields=["owed"])
            point.lead, point.covered_at = needed, point.read_at if needed else point.covered_at

    def _counted(self, held: Iterable[Hold]) -> list[Hold]:
        """Those that Redis was sure to count at the checkpoint, had it lost nothing."""
        then = self._then.counter.rate

        def counts_alike(hold: Hold) -> bool:
            rate = holds.quota_of(hold).rate
            return rate == then if self._then.is_bucket else rate.algorithm is then.algorithm

        older = (hold for hold in held if self._counts_from <= hold.at < self.point.read_at)
        return list(filter(counts_alike, older))
