"""Bringing the quotas in Redis up to their ledgers in SQL."""

import contextlib
import logging
import time
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence

from django.db import router
from django.db.models import Q, QuerySet, Sum

from ratelimits.engine import clock
from ratelimits.engine.backends.server import Unavailable
from ratelimits.engine.budget import Budget
from ratelimits.engine.decision import Decision
from ratelimits.engine.protocol import CHARGE, Restore
from ratelimits.engine.store import store
from ratelimits.models import Hold, PastTerms, Quota, Refund, Run
from ratelimits.models.history import digest, moment
from ratelimits.reporting.usage.batches import Spent, kin
from ratelimits.reporting.usage.ledger import Ledger, counter_of, holds, place, posting, write
from ratelimits.reporting.usage.ledger.past import left_calendars
from ratelimits.reporting.usage.recovery import checkpoints, watch
from ratelimits.reporting.usage.recovery.checkpoints import Repaired
from ratelimits.reporting.usage.upserts import chunks

logger = logging.getLogger("ratelimits")
AFTER_EVICTION_EVERY = 30.0  # seconds; meanwhile, the quotas of clients who call are repaired
_OWING = Q(owed__gt=0, repair=Quota.Repair.RAISE)
_CLUSTER_MARKERS = 128  # in as many slots, so that every node is all but sure to hold one
_MARKER_KEPT_MS = 40 * 86_400_000
_RESTORED_WITHIN = 4.0  # seconds; a restore could swallow an estimate that is made meanwhile


def check_for_loss() -> None:
    """If Redis has lost data since the last call, mark every quota. Raises Unavailable.

    A marker that is gone, or older than the last one left, shows what happened to Redis. After a
    restart, even the last one may be from a dump that lacks what came since.
    """
    counting, keys = store(), _markers()
    with Run.lock() as using:  # committed before the markers, which are the evidence, are replaced
        run = Run.objects.using(using).get()
        tokens = [int(counting.command("GET", key) or 0) for key in keys]
        evicted, now = watch.evicted_keys(counting), time.time()
        servers = digest(*watch.server_ids(counting))
        restarted = run.servers not in (0, servers)
        older = [token for token in tokens if token and (token < run.token or restarted)]
        unmarked = run.token and not (any(tokens) or evicted)  # from before the first, if a dump
        if older or unmarked:  # the dump brings back what has been reset or refunded since
            lowered = Quota.objects.filter(reset_token__gte=min(older, default=0))
            lowered.update(repair=Quota.Repair.REBUILD)
        evicting = evicted != run.evicted and now - run.evicted_at >= AFTER_EVICTION_EVERY
        if evicting:
            Run.objects.update(evicted=evicted, evicted_at=now)
        if lost := bool(older or evicting or not all(tokens)):
            _mark_all()
            Run.objects.update(unrepaired_at=clock.now())
        # Before the first marker there was nothing to lose.
        if holds.note_placed(Hold.objects.filter(placed=0, units__gt=0)) or (lost and run.token):
            Run.objects.update(lost_at=clock.now())
    with Run.lock() as using:
        token = max(Run.objects.using(using).get().token, *tokens) + 1
        for key in keys:
            counting.command("SET", key, token, "PX", _MARKER_KEPT_MS)
        Run.objects.update(token=token, servers=servers)


def _markers() -> list[str]:
    counting = store()
    many = counting.server and counting.server.cluster
    return [counting.key("run", f"rl{n or ''}") for n in range(_CLUSTER_MARKERS if many else 1)]


def has_unrepaired_loss() -> bool:
    """Whether `check_for_loss` would find one, or `repair` is not done. Raises Unavailable."""
    runs = Run.objects.using(router.db_for_write(Run))
    token = runs.values_list("token", flat=True).first()
    if token and any(int(store().command("GET", key) or 0) < token for key in _markers()):
        return True
    return runs.exclude(unrepaired_at=0).exists()  # which is set before the markers


def raise_quotas(subjects: Sequence[str]) -> None:
    """Ahead of `repair`, and with no lock, since a request waits. Raises Unavailable.

    A quota that is owed an outage's use is left to `charge_owed`, which would add that again.
    """
    rows = Quota.objects.using(router.db_for_write(Quota)).exclude(digest=None)
    current = rows.filter(subject__in=subjects, ends_at__gt=moment(clock.now()), owed=0)
    for row in sorted(current, key=lambda row: counter_of(row.counter).rate.period):
        _raise(row.subject, Ledger.of(row).with_undated())


def _mark_all() -> None:
    holding = Q(subject__in=Hold.objects.values("subject"))
    current = Quota.objects.filter(Q(ends_at__gt=moment(clock.now())) | holding)
    marked = current.filter(repair=Quota.Repair.NONE).update(repair=Quota.Repair.RAISE)
    # So that `carrying` opens any short window that no call has opened yet.
    for some in chunks(list(left_calendars(moment(clock.now())).values_list("pk", flat=True))):
        PastTerms.objects.filter(pk__in=some).update(carried=False)
    if marked and store().server:
        logger.warning("Redis has lost data. %d quotas are being restored from SQL.", marked)


def doubt(using: str, charges: Collection[Spent]) -> None:
    """Redis holds units of these that it should not. Call it under Run.lock."""
    for some in chunks(_places(using, charges)):
        Quota.objects.filter(digest__in=some).update(repair=Quota.Repair.REBUILD)
    # Or else the restore that was too early for one would never be the last.
    for subjects in chunks([who for each in charges if not each.told for who in each.subjects]):
        holds.of(using, subjects).update(placed=0)


def note_lowered(using: str, charges: Collection[Spent]) -> None:
    """A Redis that is rolled back to before now may hold too much. Call it under Run.lock."""
    for some in chunks(_places(using, charges)):
        token = Run.objects.using(using).get().token
        Quota.objects.filter(digest__in=some).update(reset_token=token)


def _places(using: str, charges: Iterable[Spent]) -> list[int]:
    """Of their quotas, with those that may have taken over from them, and their credits."""
    quotas = {(counter_of(each.counter), subject) for each in charges for subject in each.subjects}
    stored, places = posting.rows_of(using, {subject for _, subject in quotas}), set[int]()
    for quota, subject in quotas:
        family = kin(quota, (counter_of(row.counter) for row in stored[subject]))
        places.update(place(c, subject) for c in (quota, *family, *quota.credit_counters))
    return list(places)


def charge_owed() -> None:
    """Add what Redis never saw. Raises Unavailable.

    Raising to the ledger would come short for a client who is still calling, since the ledger
    lags. If this fails, `repair` makes up for it.
    """
    with Run.lock():
        found = list(_owing().filter(ends_at__gt=moment(clock.now())).values_list("pk", "counter"))
        for refund in Refund.objects.all():
            store().debts.owe(counter_of(refund.counter), refund.subject, refund.at, -refund.units)
            refund.delete()
    store().pay_debts()  # now, since a quota that is rebuilt has had its refunds
    found.sort(key=lambda row: _longest_first(row[1]))
    for some in chunks([pk for pk, _ in found]):
        mine = _begin_adding(some)
        with Run.lock() as using:
            adding = Quota.objects.filter(pk__in=mine, repair=Quota.Repair.ADDING)
            _add_owed(using, list(adding))
            adding.update(owed=0, repair=Quota.Repair.RAISE)


def _owing() -> QuerySet[Quota]:
    return Quota.objects.using(router.db_for_write(Quota)).filter(_OWING)


def _begin_adding(ids: Collection[int]) -> list[int]:
    """Commit first that Redis may have their debts, so that no failure has them added twice."""
    with Run.lock():
        owing = list(_owing().filter(pk__in=ids).values_list("pk", flat=True))
        Quota.objects.filter(pk__in=owing).update(repair=Quota.Repair.ADDING)
    return owing


def _longest_first(counter: str) -> int:
    """Or a new counter would take over a shorter one's debt, and then add its own."""
    return -counter_of(counter).rate.period


def _add_owed(using: str, rows: Collection[Quota]) -> None:
    with_holds = _with_holds(using, holds.of(using, {row.subject for row in rows}))
    for row in sorted(rows, key=lambda row: _longest_first(row.counter)):
        ledger = Ledger.of(row)
        if ledger.is_bucket and row.subject in with_holds:  # they took part of its draining
            ledger = with_holds[row.subject].ledger(ledger.counter)
        _charge_newest(ledger, row.subject, row.owed)


def _with_holds(using: str, held: Collection[Hold]) -> dict[str, posting.Books]:
    stored = posting.rows_of(using, {hold.subject for hold in held})
    return posting.preview(using, stored, holds.as_charges(held))


def _charge_newest(ledger: Ledger, subject: str, owed: int) -> None:
    """Each at its own time, or a long outage would keep it counting for that much longer."""
    quota, now = Budget.apart(ledger.counter), clock.now() * 1000
    if ledger.is_fixed:  # its window may have opened on an earlier calendar
        opened = [(at, 0) for at, _ in ledger.entries[:1]]
        store().restore(quota, subject, Restore(opened, ledger.ends, ledger.share))
    elif ledger.slides and not ledger.counter.credits:  # a raise may have left out older units
        owed -= store().restore(quota, subject, Restore(ledger.entries, owed=owed)).raised
    for at, units in reversed(ledger.counting(now)):
        if part := min(units, owed):
            store().amend(quota, subject, CHARGE, part, 1, at)
            owed -= part
    if owed and ledger.counter.credits and ledger.left(now) <= 0:  # they paid for the rest
        store().amend(quota, subject, CHARGE, owed)


def repair(tallied_until: float = 0) -> int:
    """Repair the marked quotas that Redis can be reached for. Returns how many.

    The ledgers have the usage from before the Unix time `tallied_until`.
    """
    runs = Run.objects.using(router.db_for_write(Run))
    unrepaired = runs.values_list("unrepaired_at", flat=True).first()
    marked = Quota.objects.using(router.db_for_write(Quota)).filter(repair__gt=Quota.Repair.NONE)
    found = marked.values_list("pk", "counter", "used", "amount")
    # Shortest first: a call in between would take a longer quota's use to be recent.
    in_order = sorted(found, key=lambda r: (counter_of(r[1]).rate.period, -r[2] / max(r[3], 1)))
    count, complete = 0, True
    for some in chunks([row[0] for row in in_order]):
        if _owing().filter(pk__in=some).exists():  # a raise adds that too
            _begin_adding(some)
        with Run.lock() as using:  # so that use from before a reset never comes back
            rows = list(marked.filter(pk__in=some).exclude(_OWING))
            repairs: list[Repaired] = []
            lost_at = Run.objects.using(using).get().lost_at * 1000
            held = holds.of(using, {row.subject for row in rows})
            in_loss = Q(at__lte=lost_at + _RESTORED_WITHIN * 1000)
            misplaced = set(_places(using, _unplaced(using, held.filter(in_loss), lost_at)))
            rebuilt = {row.subject for row in rows if _is_rebuilt(row, misplaced)}
            lost = held.filter(in_loss | Q(subject__in=rebuilt))  # a rebuilt quota loses all
            with_holds = _with_holds(using, lost)
            reserved = defaultdict(int, held.values_list("subject").annotate(Sum("units")))
            for row in rows:
                with contextlib.suppress(Unavailable):
                    books, afresh = with_holds.get(row.subject), _is_rebuilt(row, misplaced)
                    repairs.append(_repair(row, books, afresh, lost_at))
                    if counter_of(row.counter).credit:
                        _lower_credit(repairs[-1], reserved[row.subject], tallied_until)
            write(using, repaired := [each.row for each in repairs])
            if store().server:  # or else each process has a count of its own
                with contextlib.suppress(Unavailable):
                    checkpoints.take(using, repairs, lost_at)
            holding = {row.subject for row in repaired} & with_holds.keys()
            latest = max((each.at for each in repairs), default=0)
            holds.note_placed(lost.filter(subject__in=holding), latest)
        count, complete = count + len(repaired), complete and len(repaired) == len(rows)
    if unrepaired and complete:
        runs.filter(unrepaired_at=unrepaired).update(unrepaired_at=0)
    return count


def _unplaced(using: str, held: Collection[Hold], lost_at: float) -> list[Spent]:
    """Those that Redis may lack: it has lost data, or been restored, since it was given them."""
    charges, restored = holds.as_charges(held), dict[int, int]()
    places = [place(counter_of(each.counter), each.subjects[0]) for each in charges]
    for some in chunks(places):
        points = checkpoints.current(using).filter(digest__in=some)
        restored.update(points.values_list("digest", "restored_at"))
    return [
        charge
        for charge, hold, digest in zip(charges, held, places, strict=True)
        if hold.placed <= lost_at or hold.placed < restored.get(digest, 0)
    ]


def _is_rebuilt(row: Quota, misplaced: Collection[int]) -> bool:
    """A sliding quota gives an estimate back only from its own time, so where Redis may have lost
    one, no raise makes up for it."""
    return row.repair == Quota.Repair.REBUILD or (row.digest in misplaced and Ledger.of(row).slides)


def _repair(row: Quota, with_holds: posting.Books | None, afresh: bool, lost_at: float) -> Repaired:
    ledger = Ledger.of(row)
    raised = with_holds.ledger(ledger.counter) if with_holds else ledger
    if afresh or any(at <= lost_at for at, _ in raised.undated):
        raised = raised.with_undated()
    now = clock.now() * 1000
    decision = _raise(row.subject, raised, afresh, max(raised.used(now) - ledger.used(now), 0))
    was_short = afresh or decision.raised > 0 or row.owed > 0
    matched = afresh or (decision.raised > 0 and not ledger.slides)
    repaired = Repaired(row, int(decision.at), decision.readings[0].used, was_short, matched)
    row.repair, row.owed = Quota.Repair.NONE, 0
    if not (ledger.counter.credit or (row.spent and decision.at >= ledger.ends)):
        _note_reading(row, ledger, raised.counter.rate.amount, decision)
    return repaired


def _lower_credit(repaired: Repaired, reserved: int, tallied_until: float) -> None:
    """Redis draws for estimates, and the ledger for final figures, so a refund cannot always tell
    what to give back. The statement goes by the ledger, and so must what is left to spend."""
    row, ledger = repaired.row, Ledger.of(repaired.row)
    most = ledger.used(repaired.at) + int(reserved)
    if repaired.used > most:
        row.repair = Quota.Repair.RAISE  # to be looked at again, in case it is still in use
        if tallied_until:
            lowered = Restore([(0, most)], idle_since=tallied_until * 1000)
            store().restore(Budget.apart(ledger.counter), row.subject, lowered)


def _note_reading(row: Quota, ledger: Ledger, amount: int, decision: Decision) -> None:
    """Redis was read under this `amount`, which a hold may have been made under."""
    shown, row.used, reset_after = decision.readings[0]
    if ledger.is_fixed or not row.spent:  # Redis knows where an edit has moved a window's end
        row.ends_at = moment(round(decision.at + reset_after * 1000) / 1000)
    withheld = amount - shown.rate.amount
    if row.spent and withheld and withheld != ledger.withheld_of(amount):
        ledger.share = (withheld - 0.5) / amount  # which rounds up to what Redis says
        row.spent = ledger.dump()


def _raise(subject: str, ledger: Ledger, afresh: bool = False, reserved: int = 0) -> Decision:
    held = ledger.to_restore()._replace(afresh=afresh, reserved=reserved)
    return store().restore(Budget.apart(ledger.counter), subject, held)
