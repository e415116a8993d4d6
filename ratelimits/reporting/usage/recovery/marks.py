"""Marking the quotas that Redis may have wrong, for `restore.py` to repair."""

import logging
import time
from collections.abc import Collection, Iterable

from django.db import router
from django.db.models import Q

from ratelimits.engine import clock
from ratelimits.engine.store import store
from ratelimits.models import Hold, PastTerms, Quota, Run
from ratelimits.models.history import digest, moment
from ratelimits.reporting.usage.batches import Spent, kin
from ratelimits.reporting.usage.ledger import holds, posting
from ratelimits.reporting.usage.ledger.past import left_calendars
from ratelimits.reporting.usage.ledger.rows import counter_of, place, rows_of
from ratelimits.reporting.usage.recovery import watch
from ratelimits.reporting.usage.upserts import chunks

logger = logging.getLogger("ratelimits")
AFTER_EVICTION_EVERY = 30.0  # seconds; meanwhile, the quotas of clients who call are repaired
_CLUSTER_MARKERS = 128  # in as many slots, so that every node is all but sure to hold one
_MARKER_KEPT_MS = 40 * 86_400_000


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
        unplaced = Hold.objects.filter(placed__lte=Hold.IN_DOUBT, units__gt=0)
        # Before the first marker there was nothing to lose.
        if holds.note_placed(unplaced) or (lost and run.token):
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
    for some in chunks(places(using, charges)):
        Quota.objects.filter(digest__in=some).update(repair=Quota.Repair.REBUILD)
    # Or else the restore that was too early for one would never be the last.
    _unplace(using, {who for each in charges if not each.told for who in each.subjects})


def note_missed(using: str, charges: Iterable[Spent]) -> None:
    """What an outage served from a quota with credits counts as lost, since no debt can say which
    of them is to pay. Call it under Run.lock."""
    missed = (each for each in charges if each.owed and not posting.is_owed(each))
    if subjects := {who for each in missed for who in each.subjects}:
        Run.objects.update(lost_at=clock.now())
        _unplace(using, subjects)


def _unplace(using: str, subjects: Iterable[str]) -> None:
    """The first repair that reaches Redis then counts their holds."""
    for some in chunks(list(subjects)):
        holds.of(using, some).exclude(placed=0).update(placed=Hold.IN_DOUBT)


def note_lowered(using: str, charges: Collection[Spent]) -> None:
    """A Redis that is rolled back to before now may hold too much. Call it under Run.lock."""
    for some in chunks(places(using, charges)):
        token = Run.objects.using(using).get().token
        Quota.objects.filter(digest__in=some).update(reset_token=token)


def places(using: str, charges: Iterable[Spent]) -> list[int]:
    """Of their quotas, with those that may have taken over from them, and their credits."""
    quotas = {(counter_of(each.counter), subject) for each in charges for subject in each.subjects}
    stored, places = rows_of(using, {subject for _, subject in quotas}), set[int]()
    for quota, subject in quotas:
        family = kin(quota, (counter_of(row.counter) for row in stored[subject]))
        places.update(place(c, subject) for c in (quota, *family, *quota.credit_counters))
    return list(places)
