"""Leased counting: prepay a batch of calls, spend it locally, hand back what is left."""

import contextlib
import threading
from dataclasses import dataclass

from ratelimits import runtime
from ratelimits.engine import clock, io
from ratelimits.engine.budget import Budget, Subjects
from ratelimits.engine.counters import COST, REQUESTS
from ratelimits.engine.decision import Decision
from ratelimits.engine.protocol import LEASE, Call
from ratelimits.engine.rates import Algorithm
from ratelimits.engine.store import store

LIFETIME = 0.25
MAX_BATCH = 1000
_SWEEP = 0.1
_MEANT_TO_LAST = 0.8 * LIFETIME  # so that most batches are used up, and need no handing back
Key = tuple[Budget, Subjects, int]  # with the cost


def can_lease(budget: Budget) -> bool:
    """Slots, delays, spacing, shadow counts, credits and overage need Redis to see each call."""
    return not any(
        c.shadow
        or c.max_delay
        or c.serves_past_amount
        or c.rate.algorithm in (Algorithm.CONCURRENCY, Algorithm.LEAKY_BUCKET)
        for c in budget.counters
    )


@dataclass(slots=True)
class Lease:
    paid: Decision
    taken: float
    expires: float
    unspent: list[int]  # the `remaining` to report for each call left; pop() is atomic
    spent: int  # the calls paid for, less any handed back


def _next_batch(spent: int, seconds: float) -> int:
    """How many calls to lease, given that the last lease served `spent` in `seconds`: this one,
    and those that will come at that pace. A batch grows at most fourfold."""
    to_come = int(spent * _MEANT_TO_LAST / max(seconds, 1e-6))
    return min(1 + to_come, 4 * spent, MAX_BATCH)


class Leases:
    def __init__(self) -> None:
        store()  # built first, so closed last
        self._leases: dict[Key, Lease] = {}
        self._renewing: dict[Key, object] = {}
        self._lock = threading.Lock()
        runtime.every(_SWEEP, self.sweep)

    async def hit(
        self, aio: bool, budget: Budget, subjects: Subjects, cost: int, on_outage: str | None = None
    ) -> Decision:
        """`Store.hit`, but from this process's lease while that lasts."""
        key, now = (budget, subjects, cost), clock.now()
        lease = self._leases.get(key)
        if lease and lease.unspent and now < lease.expires:
            try:
                paid, age = lease.paid, now - lease.taken
                reset = max(paid.reset_after - age, 0.0)
                left, at = lease.unspent.pop(), paid.at + age * 1000
                return Decision(True, left, None, reset, paid.counter, at, withheld=paid.withheld)
            except IndexError:  # another thread took the last
                pass
        # One caller renews. If each of a crowd took a batch, they would use up the budget.
        mine = object()
        if self._renewing.setdefault(key, mine) is not mine:
            return await store().hit(aio, budget, subjects, cost, on_outage=on_outage)
        try:
            return await self._renew(aio, key, lease, now, on_outage)
        finally:
            del self._renewing[key]

    async def _renew(
        self, aio: bool, key: Key, lease: Lease | None, now: float, on_outage: str | None
    ) -> Decision:
        (budget, subjects, cost), batch = key, 1
        if lease:
            if lease.unspent:
                await self._hand_back(aio, key, lease)
            batch = _next_batch(lease.spent, now - lease.taken)

        counting = store()
        if batch == 1:
            decision = await counting.hit(aio, budget, subjects, cost, on_outage=on_outage)
        else:
            # The script grants at most 1/`divisor` of what is left, so batches shrink near a limit.
            divisor = 2 * counting.processes
            call = Call(LEASE, cost, times=batch, token=divisor)
            decision = await counting.run(aio, budget, subjects, call, on_outage)
        if not decision.allowed:
            lease = None
        else:
            meter = decision.counter.meter if decision.counter else ""
            step, left = {COST: cost, REQUESTS: 1}.get(meter, 0), decision.remaining
            unspent = [left + step * calls for calls in range(decision.granted)]
            decision.remaining = unspent.pop()
            life = min(LIFETIME, decision.horizon) if unspent else LIFETIME
            lease = Lease(decision, now, now + life, unspent, decision.granted)
        with self._lock:
            other = self._leases.pop(key, None)
            if lease:
                self._leases[key] = lease
        if other and other.unspent:  # taken by another thread meanwhile
            await self._hand_back(aio, key, other)
        return decision

    async def _hand_back(self, aio: bool, key: Key, lease: Lease) -> None:
        count = 0
        with contextlib.suppress(IndexError):  # another thread took the last
            while lease.unspent:
                lease.unspent.pop()
                count += 1
        if count:
            lease.spent -= count
            await store().refund(aio, *key, lease.paid, times=count)

    def sweep(self, everything: bool = False) -> None:
        now = clock.now()
        for key, lease in list(self._leases.items()):
            if lease.unspent and (everything or now >= lease.expires):
                io.run(self._hand_back(False, key, lease))
            if now >= lease.expires + LIFETIME:
                with self._lock:
                    if self._leases.get(key) is lease:
                        del self._leases[key]

    def close(self) -> None:
        self.sweep(everything=True)


leases = runtime.part(Leases)
