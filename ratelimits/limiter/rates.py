"""Rates on a key of your choice."""

import functools
import random

from ratelimits.conf import conf
from ratelimits.engine import clock, io
from ratelimits.engine.budget import Budget
from ratelimits.engine.counters import Counter, identify
from ratelimits.engine.decision import Decision
from ratelimits.engine.protocol import RESET, Call
from ratelimits.engine.rates import MAX_AMOUNT, Rate, parse_all
from ratelimits.engine.store import store
from ratelimits.models import Account
from ratelimits.subjects import Kind


@functools.lru_cache(maxsize=4096)
def _budget(*rates: str | Rate) -> Budget:
    budget = Budget(identify(map(Counter, parse_all(rates))))
    if budget.has_slots:
        raise ValueError("A concurrency limit has to be released, so use limiter.slot().")
    return budget


def check_units(units: int) -> int:
    if type(units) is not int or not 0 <= units <= MAX_AMOUNT:
        raise ValueError(f"A cost is a whole number from 0 to 10^12, not {units!r}.")
    return units


def _unlimited(budget: Budget) -> Decision:
    return Decision(True, min(counter.rate.capacity for counter in budget.counters))


def hit(key: object, *rates: str | Rate, cost: int = 1) -> Decision:
    """Charge `cost` to all of the rates, or to none of them."""
    return io.run(_hit(False, key, _budget(*rates), cost))


async def ahit(key: object, *rates: str | Rate, cost: int = 1) -> Decision:
    return await _hit(True, key, _budget(*rates), cost)


async def _hit(aio: bool, key: object, budget: Budget, cost: int) -> Decision:
    if not conf().ENABLED:
        return _unlimited(budget)
    return await store().hit(aio, budget, (Kind.CUSTOM.of(key),), check_units(cost))


def peek(key: object, *rates: str | Rate, cost: int = 1) -> Decision:
    """Whether `hit` would allow it, and what remains now. Charges nothing."""
    return io.run(_peek(False, key, _budget(*rates), cost))


async def apeek(key: object, *rates: str | Rate, cost: int = 1) -> Decision:
    return await _peek(True, key, _budget(*rates), cost)


async def _peek(aio: bool, key: object, budget: Budget, cost: int) -> Decision:
    if not conf().ENABLED:
        return _unlimited(budget)
    return await store().peek(aio, budget, (Kind.CUSTOM.of(key),), check_units(cost))


def wait(key: object, *rates: str | Rate, cost: int = 1, timeout: float | None = None) -> Decision:
    """`hit`, sleeping until it fits. Refused at once if it would not within `timeout`, or ever."""
    return io.run(_wait(False, key, _budget(*rates), cost, timeout))


async def async_wait(
    key: object, *rates: str | Rate, cost: int = 1, timeout: float | None = None
) -> Decision:
    return await _wait(True, key, _budget(*rates), cost, timeout)


async def _wait(
    aio: bool, key: object, budget: Budget, cost: int, timeout: float | None
) -> Decision:
    deadline = clock.now() + (float("inf") if timeout is None else timeout)
    while True:
        decision = await _hit(aio, key, budget, cost)
        if decision.retry_after is None or clock.now() + decision.retry_after > deadline:
            return decision
        await io.sleep(aio, decision.retry_after + random.random() / 500)  # wake up one by one


def reset(key: object, *rates: str | Rate) -> None:
    """Forget what `key` has spent at these rates, or at all rates. Raises Unavailable.

    For an Account, all rates include those of its plan.
    """
    if isinstance(key, Account) and not rates:
        key.reset()
    if not conf().ENABLED:
        return
    counting, subjects = store(), (Kind.CUSTOM.of(key),)
    if not rates:
        counting.reset(_budget("1/second"), subjects)  # any rate will do: all share one Redis key
        return
    counting.refusals.forget(subjects)
    budget = Budget(identify(map(Counter, parse_all(rates))))
    io.run(counting.run(False, budget, subjects, Call(RESET, 0)))
