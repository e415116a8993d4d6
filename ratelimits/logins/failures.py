"""Budgets for failed attempts, and counting bad keys and tokens against their address."""

import functools
from collections.abc import Iterable
from dataclasses import replace

from ratelimits.core import refusals
from ratelimits.core.access import Ruling, check_rules
from ratelimits.core.addresses import Address
from ratelimits.core.admission import Origin
from ratelimits.core.mirrors import FAILURE_CEILINGS, Mirror, mirror_failures, widened
from ratelimits.core.refusals import Refusal
from ratelimits.engine.budget import Budget, Subjects
from ratelimits.engine.counters import Counter, identify
from ratelimits.engine.rates import Algorithm, InvalidRate, Rate
from ratelimits.engine.store import store
from ratelimits.policy.snapshot import Snapshot
from ratelimits.subjects import Kind

BAD_KEYS = ":auth"
_EXACT_WINDOW = 60  # up to this amount a sliding window is as exact as a log, for less work


@functools.lru_cache(maxsize=64)
def exact_budget(*counters: tuple[str, int, str]) -> Budget:
    """Of (rate, per, group), leaving out the rates that staff have cleared."""
    usable = []
    for text, per, group in counters:
        try:
            rate = Rate.parse(text, algorithm=Algorithm.SLIDING_LOG)
        except InvalidRate:
            continue
        if rate.amount <= _EXACT_WINDOW:
            rate = replace(rate, algorithm=Algorithm.SLIDING_WINDOW)
        usable.append(Counter(rate, per, group))
    return Budget(identify(usable))


def with_crowds(
    budget: Budget, address: Address, others: Subjects = (), mirrors: Iterable[Mirror] = ()
) -> tuple[Budget, Subjects]:
    """For a budget whose first subject is the address: add the ceilings that it comes under.

    An address that everyone behind a proxy shares has only the proxy's ceiling.
    """
    if address.is_shared:
        proxy = Kind.PROXY.of(address.subject.id)
        return mirror_failures(as_crowd(budget, Kind.PROXY), (proxy, *others), mirrors)
    subjects = (address.subject, *others)
    if address.mirrors or mirrors:
        return mirror_failures(budget, subjects, (*address.mirrors, *mirrors))
    return budget, subjects


@functools.lru_cache(maxsize=64)
def as_crowd(budget: Budget, kind: Kind) -> Budget:
    """With the room that a subject of this kind has in the place of the address."""
    factor = FAILURE_CEILINGS.get(kind, 1)
    return Budget(c if c.per else widened(c, factor) for c in budget.counters)


async def count_bad_credential(
    aio: bool, snapshot: Snapshot, origin: Origin, only_ask: bool = False
) -> Refusal | None:
    """Count a bad key or token. Past the limit, this returns the answer in place of the 401."""
    ruling = check_rules(snapshot, origin, None)
    if isinstance(ruling, Refusal):
        return ruling
    budget = exact_budget((snapshot.controls.failed_auth_per_address, 0, BAD_KEYS))
    if ruling is Ruling.UNLIMITED or not budget.counters:
        return None
    counted = with_crowds(budget, origin.address)
    if only_ask:
        decision = await store().peek(aio, *counted, 1)
    else:
        decision = await store().hit(aio, *counted, 1, on_outage="local")
    return None if decision.allowed else refusals.too_many_failures(decision)
