"""Running past requests through the real script, on their own clock and on private counters."""

import functools
import heapq
import math
import sys
from array import array
from collections import Counter as Tally
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

from ratelimits.engine import io
from ratelimits.engine.backends.local import Local
from ratelimits.engine.budget import Budget, Subjects
from ratelimits.engine.counters import Counter
from ratelimits.engine.decision import Decision
from ratelimits.engine.protocol import CHARGE, HIT, HOLD, Call
from ratelimits.engine.store import Store
from ratelimits.policy.limits import EffectiveLimits
from ratelimits.replay.screening import Bounds, safe_bounds, stays_within
from ratelimits.subjects import EVERYONE

# A request is kept as one 64-bit number: its second within the hour, its price and its client.
_SECOND, _PRICE = 52, 32
_PRICES, _CLIENTS = (1 << _SECOND - _PRICE) - 1, (1 << _PRICE) - 1
_KIND = _SECOND - _PRICE  # among its client's own, as its time above this many bits of price

Reason = tuple[str, str, str]  # subject, endpoint, limit
_NO_REFUSAL = 0.0, ("", "", "")


@dataclass(frozen=True, eq=False, slots=True)
class Price:
    """What one kind of request is charged."""

    endpoint: str
    effective: EffectiveLimits
    cost: int
    refunded: bool = False  # its endpoint does not charge for the status that it got


@dataclass
class Outcome:
    requests: Tally[str] = field(default_factory=Tally)  # by subject
    refusals: Tally[Reason] = field(default_factory=Tally)
    shadowed: Tally[str] = field(default_factory=Tally)  # by limit
    held: int = 0


class Replay:
    """`add` the requests in any order, then `run`. `label` names a counter for the outcome."""

    def __init__(self, label: Callable[[EffectiveLimits, Counter], str]) -> None:
        self._label = label
        self._hours: dict[int, array[int]] = defaultdict(lambda: array("Q"))
        self._prices: dict[Price, int] = {}
        self._clients: dict[str, tuple[int, array[int]]] = {}  # its number, and its own requests
        self._outcome = Outcome()
        self._now = 0.0
        self._store = Store()
        self._store.local = Local(lambda: self._now, sys.maxsize)
        self._waiting: list[tuple[float, float, int]] = []  # when, the wait left, the request
        # By subject and price, a refusal that holds until then or until the subject spends more.
        self._standing: dict[str, dict[Price, tuple[float, Reason]]] = defaultdict(dict)

    def add(self, at: int, subject: str, price: Price) -> None:
        kind = self._prices.setdefault(price, len(self._prices))
        if subject not in self._clients:
            self._clients[subject] = len(self._clients), array("Q")
        client, requests = self._clients[subject]
        requests.append(at << _KIND | kind)
        self._hours[at // 3600].append(at % 3600 << _SECOND | kind << _PRICE | client)

    def run(self, progress: Callable[[int], None]) -> Outcome:
        """`progress` is told how many more requests have been decided."""
        prices, subjects = list(self._prices), list(self._clients)
        self._outcome.requests.update({s: len(own) for s, (_, own) in self._clients.items()})
        left = self._screen(prices)
        progress(self._outcome.requests.total() - sum(left))
        own = {p.effective: _own_counters(p.effective) for p in prices}
        for at, wait_left, request in self._in_order(left):
            self._now = at
            client, price = request & _CLIENTS, prices[request >> _PRICE & _PRICES]
            subject = subjects[client]
            until, reason = self._standing[subject].get(price, _NO_REFUSAL)
            if at < until:
                self._outcome.refusals[reason] += 1
            elif not self._decide(price, subject, wait_left, request):
                continue
            progress(1)
            left[client] -= 1
            if not left[client]:  # it never calls again, so its counters can go
                self._standing.pop(subject, None)
                whose = _whose(price.effective, subject)
                for key in own[price.effective].keys(self._store.prefix, whose):
                    self._store.command("DEL", key)
        return self._outcome

    def _screen(self, prices: list[Price]) -> list[int]:
        """For each client, how many requests the script must decide: all of them, or none."""

        @functools.cache
        def bounds_of(kinds: frozenset[int]) -> Bounds | None:
            used = [prices[kind] for kind in kinds]
            return safe_bounds({p.effective for p in used}, max(p.cost for p in used))

        counts = []
        for _, requests in self._clients.values():
            bounds = bounds_of(frozenset([request & _PRICES for request in requests]))
            times = sorted([request >> _KIND for request in requests])
            counts.append(0 if bounds is not None and stays_within(times, bounds) else len(times))
        self._clients.clear()
        return counts

    def _in_order(self, left: list[int]) -> Iterator[tuple[float, float | None, int]]:
        """Requests of one second stay in the log's order. Held ones come back at their time."""
        waiting = self._waiting
        for hour in sorted(self._hours):
            undecided = [request for request in self._hours.pop(hour) if left[request & _CLIENTS]]
            for request in sorted(undecided, key=lambda packed: packed >> _SECOND):
                at = hour * 3600 + (request >> _SECOND)
                while waiting and waiting[0][0] <= at:
                    yield heapq.heappop(waiting)
                yield at, None, request
        while waiting:
            yield heapq.heappop(waiting)

    def _decide(self, price: Price, subject: str, wait_left: float | None, request: int) -> bool:
        """False if the request is held, to be decided later. `wait_left` is None the first time."""
        effective, outcome = price.effective, self._outcome
        whose = _whose(effective, subject)
        mode = HOLD if effective.waits and wait_left is None else HIT
        decision = self._run(effective.budget, whose, mode, price.cost)
        if not decision.allowed:
            wait, left = decision.retry_after, decision.max_wait if wait_left is None else wait_left
            if wait and decision.max_wait and wait <= left:
                heapq.heappush(self._waiting, (self._now + wait, left - wait, request))
                return False
            assert decision.counter
            reason = subject, price.endpoint, self._label(effective, decision.counter)
            outcome.refusals[reason] += 1
            if not effective.waits and EVERYONE not in whose:
                until = math.inf if wait is None else self._now + wait
                self._standing[subject][price] = until, reason
            return True
        self._standing[subject].clear()
        if decision.delay or wait_left is not None:
            outcome.held += 1
        for counter in decision.shadowed:
            outcome.shadowed[self._label(effective, counter)] += 1
        if price.refunded:
            paid = effective.budget.costs
            if decision.shadowed:
                paid = paid.only(lambda counter: counter not in decision.shadowed)
            self._run(paid, whose, CHARGE, price.cost, -1, decision.at)
        return True

    def _run(
        self,
        budget: Budget,
        whose: Subjects,
        mode: int,
        cost: int,
        times: int = 1,
        since: float = 0,
    ) -> Decision:
        if not budget.counters:
            return Decision(True)
        call = Call(mode, cost, times, since)
        return io.run(self._store.run(False, budget, whose, call, at=self._now))


def _whose(effective: EffectiveLimits, subject: str) -> Subjects:
    return tuple([EVERYONE if per == "everyone" else subject for per in effective.pers])


def _own_counters(effective: EffectiveLimits) -> Budget:
    return effective.budget.only(lambda counter: effective.pers[counter.per] != "everyone")
