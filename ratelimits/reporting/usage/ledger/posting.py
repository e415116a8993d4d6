"""Posting batches to the ledgers, by the same rules as the script charges counters."""

import functools
import json
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import zip_longest

from django.db.models import Min

from ratelimits import models
from ratelimits.engine import clock
from ratelimits.engine.counters import Counter
from ratelimits.engine.rates import BUCKETS
from ratelimits.models import Quota
from ratelimits.models.history import moment
from ratelimits.policy.limits import EffectiveLimits
from ratelimits.policy.snapshot import Limit, Rows, Snapshot
from ratelimits.reporting.usage.batches import Spent, kin
from ratelimits.reporting.usage.ledger import Ledger, billing
from ratelimits.reporting.usage.ledger.edits import Bill
from ratelimits.reporting.usage.ledger.excess import Excesses
from ratelimits.reporting.usage.ledger.past import PastWindows
from ratelimits.reporting.usage.ledger.rows import (
    BySubject,
    counter_of,
    new_row,
    rows_of,
    write,
)
from ratelimits.reporting.usage.ledger.takeover import has_grown, take_over, take_room
from ratelimits.reporting.usage.upserts import chunks, storable


def post(using: str, spent: Iterable[Spent], names: Mapping[str, str]) -> None:
    """Call it under Run.lock."""
    describe, excesses, past = functools.cache(_describe), Excesses(), PastWindows(using)
    charges = _by_subject(spent)
    for subjects in chunks(list(charges)):
        changed: list[Quota] = []
        held_since = _held_since(using, {subject: charges[subject] for subject in subjects})
        for subject, rows in rows_of(using, subjects).items():
            books = Books(subject, rows, excesses, past, held_since=held_since.get(subject))
            for each, units in charges[subject]:
                if not each.limit:
                    plan, limit = describe(_without_credits(each.counter))
                    each = each._replace(plan=plan, limit=limit)
                books.post(each, 0 if each.held else units)
            changed += books.changed_rows(names.get(subject))
        write(using, changed)
        _copy_to_credits(changed)
    excesses.write(using)
    past.write()


def _held_since(
    using: str, charges: Mapping[str, list[tuple[Spent, int | None]]]
) -> dict[str, int]:
    """When the oldest hold was made, for each subject with one that may have to be paid for."""
    paying = [
        subject
        for subject, own in charges.items()
        if any(counter_of(each.counter).serves_past_amount for each, _ in own)
    ]
    stored = models.Hold.objects.using(using).filter(subject__in=paying)
    times = [*stored.values_list("subject").annotate(Min("at"))]
    times += [
        (subject, each.first) for subject in paying for each, _ in charges[subject] if each.held
    ]
    return dict(sorted(times, reverse=True))


def preview(using: str, stored: BySubject, spent: Iterable[Spent]) -> dict[str, "Books"]:
    """These subjects' books as they would be with more charges. Nothing is written."""
    charges, excesses, past = _by_subject(spent, stored), Excesses(), PastWindows(using)
    found = {who: Books(who, rows, excesses, past, exact=True) for who, rows in stored.items()}
    for subject, own in charges.items():
        for each, units in own:
            found[subject].post(each, units)
    return found


def _by_subject(
    spent: Iterable[Spent], only: Collection[str] | None = None
) -> dict[str, list[tuple[Spent, int | None]]]:
    """In the order in which they are posted, each with the subject's units."""
    charges = defaultdict(list)
    for each in sorted(spent, key=_in_order):
        quota = counter_of(each.counter)
        is_bucket = quota.rate.algorithm in BUCKETS  # if it is cut to 0, its ledger stops draining
        if quota.rate.amount or quota.serves_past_amount or quota.billed or is_bucket:
            for subject, units in zip_longest(each.subjects, each.units):
                if only is None or subject in only:
                    charges[subject].append((each, units))
    return charges


def reset(using: str, quotas: Iterable[tuple[Counter, str, int]]) -> None:
    """Call it under Run.lock. Each quota comes with its subject, and the time of its reset."""
    token, past, rows = models.Run.objects.using(using).get().token, PastWindows(using), {}
    for counter, subject, at in quotas:
        row = new_row(json.dumps(counter.dump()), subject)
        stored = Quota.objects.using(using).filter(digest=row.digest).first()
        ledger = Ledger.of(stored) if stored else Ledger(counter)
        ledger.cut_short(at)
        past.keep(subject, ledger)
        row.spent, row.ends_at = Ledger(counter, at, at).dump(), moment(at / 1000)
        row.reset_token, rows[row.digest] = token, row
    write(using, rows.values())
    past.write()


def _copy_to_credits(rows: Iterable[Quota]) -> None:
    spent = {c.id: row.used for row in rows if (c := counter_of(row.counter).credit)}
    for pk, before in models.Credit.objects.filter(pk__in=spent).values_list("pk", "spent"):
        if spent[pk] > before:
            models.Credit.objects.filter(pk=pk).update(spent=spent[pk])


def is_owed(spent: Spent) -> bool:
    """Whether Redis can simply be given it. With credits, what pays depends on the order."""
    return spent.owed and not counter_of(spent.counter).credits


def _in_order(spent: Spent) -> tuple[tuple[int, int, bool, bool], list[int], tuple[int, int]]:
    """Quotas that were charged together stay together.

    Within one turn of an instant their charges come first, then new terms, and then the short
    limits that they follow.
    """
    counter = counter_of(spent.counter)
    when = spent.first, spent.turn, not counter.is_quota, not any(spent.units)
    return when, sorted((counter.id, *spent.beside)), _rank(counter)


def _rank(counter: Counter) -> tuple[int, int]:
    """The longest is first, so that it takes over from a shorter one before that is charged."""
    return -counter.rate.period, counter.id


class Books:
    """All the quotas of one subject."""

    def __init__(
        self,
        subject: str,
        rows: Iterable[Quota],
        excesses: Excesses,
        past: PastWindows,
        exact: bool = False,
        held_since: int | None = None,
    ) -> None:
        self._held_since = held_since
        self._subject, self._excesses, self._past, self._exact = subject, excesses, past, exact
        self._rows = {_name(counter_of(row.counter)): row for row in rows}
        self._ledgers: dict[tuple[str, int], Ledger] = {}  # those that are added to
        self._touched: set[tuple[str, int]] = set()
        # Of the charges that replaced quotas have yet to get.
        self._bills: dict[tuple[str, int, int], Bill] = {}

    def post(self, spent: Spent, units: int | None) -> None:
        """With no `units`, as in a batch of the first release, it is only marked to be read."""
        counter = counter_of(spent.counter)
        family = self._family(counter)
        if counter.is_quota:
            row = self._row(counter, spent.counter)
            row.plan, row.limit = spent.plan or row.plan, storable(spent.limit, 200)
            if units is not None:
                self._charge(row, spent, units, family)
        is_last = all(n in family and _rank(family[n]) < _rank(counter) for n in spent.beside)
        if is_last and (units or spent.held):
            # Once, when all of the family has opened. Going back to a replaced one is then exact.
            bill = self._bills.pop((counter.group, counter.family, spent.first), Bill())
            for beside in (c for c in (counter, *map(family.get, spent.beside)) if c):
                if beside.is_quota and not beside.billed and bill.units:
                    self.ledger(beside).exclude(spent.first, bill.units)
            for old in (other for other in family.values() if other.id not in spent.beside):
                if self._seen(old).follows(counter, spent.first):
                    row = self._row(old, "", rebuild=spent.owed and bool(units))
                    row.plan = spent.plan or row.plan
                    ledger = self.ledger(old)
                    room = take_room(ledger, spent, units or 0)
                    billing.follow(ledger, spent.first, units or 0, bill, room)

    def _charge(self, row: Quota, spent: Spent, units: int, family: Mapping[int, Counter]) -> None:
        counter, at = counter_of(spent.counter), spent.first
        ledger = self.ledger(counter)
        is_new = at >= ledger.ends
        stays_fixed = ledger.is_fixed and counter.rate.algorithm is ledger.counter.rate.algorithm
        if stays_fixed and not (is_new or units or spent.held):
            return  # it has nothing to open, and overtakes no charge that is on its way
        takes_over = is_new or has_grown(ledger, counter)
        earlier = self._taken_over(ledger, family, spent.beside) if takes_over else []
        terms = billing.note_terms(ledger, spent, units)
        counter = terms.counter
        if terms.are_latest:
            row.counter = spent.counter
        if at < ledger.begins:
            if counter.billed:
                past = self._past.add(self._subject, ledger, counter, at, units)
                drawn = self._draw(counter, at, past)
                self._keep_bill(counter, at, Bill(drawn, past - drawn))
            return
        ledger.add(counter, at, 0)
        row.owed = 0 if is_new else row.owed
        if is_owed(spent):
            row.owed += units
        if earlier:
            take_over(ledger, earlier, at)
            replaces = any(o.counter.id not in spent.beside and at < o.ends for o in earlier)
            self._row(counter, "", rebuild=spent.owed and replaces)
        due = billing.due_of(ledger, at, units, terms.outlasted)
        drawn = self._draw(counter, at, due.past)
        if counter.billed:
            self._keep_bill(counter, at, billing.charge(ledger, terms, at, units, due, drawn))
        else:
            ledger.add(counter, at, units - drawn)

    def _keep_bill(self, quota: Counter, at: int, bill: Bill) -> None:
        self._excesses.add(self._subject, quota, at, bill.from_credits, bill.overage)
        self._bills[quota.group, quota.family, at] = bill

    def _taken_over(
        self, heir: Ledger, family: Mapping[int, Counter], beside: Sequence[int]
    ) -> list[Ledger]:
        """Those that it replaces, and shorter ones that have been charged without it."""
        period = heir.counter.rate.period
        return [
            other
            for other in map(self._seen, family.values())
            if other.counter.id not in beside
            or (other.counter.rate.period < period and other.latest > heir.latest)
        ]

    def _draw(self, quota: Counter, at: int, wanted: int) -> int:
        """How many of these units past the quota its credits pay for."""
        drawn = 0
        for credit in quota.credit_counters:
            assert credit.credit
            dumped = json.dumps(credit.dump())
            self._row(credit, dumped).counter = dumped  # it may have been edited
            ledger = self.ledger(credit)
            if at < (credit.credit.expires_at or at) * 1000:
                part = max(min(wanted - drawn, credit.rate.amount - ledger.used(at)), 0)
                ledger.add(credit, at, part)
                drawn += part
        return drawn

    def _family(self, counter: Counter) -> dict[int, Counter]:
        """The other quotas that count the same traffic, by id."""
        others = (counter_of(row.counter) for row in self._rows.values())
        return {c.id: c for c in kin(counter, others)} if counter.carries else {}

    def _row(self, counter: Counter, dumped: str, rebuild: bool = False) -> Quota:
        """Marked, so that Redis is compared with it. It is rebuilt there if Redis has missed a
        charge between one quota and its replacement, which it could count twice or not at all."""
        name = _name(counter)
        row = self._rows.get(name) or self._rows.setdefault(name, new_row(dumped, self._subject))
        row.repair = max(row.repair, Quota.Repair.REBUILD if rebuild else Quota.Repair.RAISE)
        self._touched.add(name)
        return row

    def _seen(self, counter: Counter) -> Ledger:
        return self._ledgers.get(_name(counter)) or Ledger.of(self._rows[_name(counter)])

    def ledger(self, counter: Counter) -> Ledger:
        name = _name(counter)
        if name not in self._rows:
            return Ledger(counter)
        if name not in self._ledgers:
            ledger = self._ledgers[name] = Ledger.of(self._rows[name])
            for each in filter(None, (ledger, ledger.included)):
                each.exact, each.held_since = self._exact, self._held_since
        return self._ledgers[name]

    def changed_rows(self, tenant_name: str | None) -> Iterator[Quota]:
        for name in self._touched | self._ledgers.keys():
            row = self._rows[name]
            row.name = tenant_name or row.name
            if ledger := self._ledgers.get(name):
                self._past.keep(self._subject, ledger)
                row.spent, row.used = ledger.dump(), ledger.used(clock.now() * 1000)
                row.ends_at = moment(ledger.ends / 1000)
            yield row


def _name(counter: Counter) -> tuple[str, int]:
    return counter.group, counter.id


@functools.lru_cache(maxsize=4096)
def _without_credits(dumped: str) -> Counter:
    """So that the accounts on one plan share a description."""
    return replace(counter_of(dumped), credits=())


def _describe(counter: Counter) -> tuple[str, str]:
    """The plan and label of a counter that was charged outside a request."""
    row = models.Limit.objects.filter(pk=counter.limit_id or 0).values_list("plan__slug", "per")
    plan, per = row.first() or (None, "account")
    effective = EffectiveLimits(Snapshot(Rows()), None, [Limit(counter.rate, per, counter.meter)])
    return plan or "", effective.label(counter)
