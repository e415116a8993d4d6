"""Budgets and calls, as the policy makes them."""

from ratelimits.engine import io
from ratelimits.engine.budget import Budget
from ratelimits.engine.counters import Counter, identify
from ratelimits.engine.protocol import HIT, PEEK, Call, Restore
from ratelimits.engine.rates import Rate
from ratelimits.engine.store import store


def plan(*rates, **fields):
    parsed = (Rate.parse(rate) if isinstance(rate, str) else rate for rate in rates)
    return Budget(identify(Counter(rate, carries=True, **fields) for rate in parsed))


def run(budget, mode, cost=0, times=1, since=0, subject="k"):
    return io.run(store().run(False, budget, (subject,), Call(mode, cost, times, since)))


def restore(budget, *charges, subject="k", **window):
    return store().restore(budget, subject, Restore(charges, **window))


def used(budget, subject="k"):
    return [reading.used for reading in run(budget, PEEK, subject=subject).readings]


def spend_all(budget, subject="k"):
    """Returns how much that was."""
    left = run(budget, PEEK, 1, subject=subject)
    units = left.remaining if left else 0
    assert run(budget, HIT, units, subject=subject)
    assert not run(budget, HIT, 1, subject=subject)
    return units
