"""A refund finds its charge in the limit that has taken over, and takes no other's units."""

import random

import pytest

from ratelimits.engine.budget import Budget
from ratelimits.engine.protocol import CHARGE, HIT, PEEK, RESET, Call
from ratelimits.engine.rates import DAY, HOUR, Rate
from ratelimits.engine.store import store
from tests.engine.calls import plan, restore, run, used

ALGORITHMS = ["fixed_window", "sliding_window", "sliding_log", "token_bucket", "leaky_bucket"]
pytestmark = pytest.mark.usefixtures("host")


def limit(rate, algorithm="fixed_window"):
    return plan(Rate.parse(rate, algorithm=algorithm))


def test_a_refund_that_an_outage_has_delayed(clock):
    minute, month = limit("100/minute"), limit("1000/month")
    clock.advance(1)
    at = run(minute, HIT, 50).at
    for budget, later in ((minute, 5), (month, 1), (month, 120)):
        clock.advance(later)
        run(budget, HIT, 1)
    store().debts.add_refund(month, ("k",), Call(CHARGE, 50, -1, at))
    store().pay_debts()
    assert used(month) == [3]


def test_equal_debts_from_two_plans_are_each_paid():
    day, month = limit("10/day"), limit("100/month")
    for budget in (day, month):
        store().debts.owe(budget.counters[0], "k", 0, 1)
    store().pay_debts()
    assert [used(month), used(day)] == [[2], [2]]


def test_a_limit_that_took_a_part_from_another_heir_stays_spent(clock):
    day = limit("20/day", "token_bucket")
    at = run(limit("1000/week", "sliding_window"), HIT, 10).at
    clock.advance(1)
    run(limit("1000/month"), HIT, 90)
    clock.advance(1)
    assert not run(day, HIT, 1)
    clock.advance(1)
    run(day, CHARGE, 10, -1, at)
    assert used(day) == [20]


@pytest.mark.parametrize(
    "algorithm", ["fixed_window", "sliding_window", "sliding_log", "token_bucket"]
)
def test_a_limit_that_was_added_later_gives_nothing_back(clock, algorithm):
    month = Rate.parse("1000/month")
    at = run(plan(month), HIT, 500).at
    both = plan(month, Rate.parse("50/day", algorithm=algorithm))
    for _ in range(2):
        clock.advance(5)
        assert run(both, HIT, 25)
    run(both, CHARGE, 500, -1, at)
    assert used(both) == [50, 50]


def test_a_busy_key_does_not_keep_its_moves_for_good(clock):
    hour, month = limit("1000/hour", "sliding_window"), limit("100000/month")
    for _ in range(59):
        run(hour, HIT, 1)
        clock.advance(61)
    for pause in [2 * HOUR] + [5 * DAY] * 20:
        for subject in ("k", "new"):
            run(month, HIT, 1, subject=subject)
        clock.advance(pause)
    keys = [month.keys(store().prefix, (subject,))[0] for subject in ("k", "new")]
    assert len({len(store().command("GET", key)) for key in keys}) == 1


def edited(rng, limits):
    """Algorithms by period, with one added, changed or removed."""
    period = rng.choice(["minute", "hour", "day", "month"])
    others = {name: algorithm for name, algorithm in limits.items() if name != period}
    return others if others and rng.random() < 0.3 else others | {period: rng.choice(ALGORITHMS)}


def plan_of(limits):
    return plan(*(Rate.parse(f"100/{period}", algorithm=name) for period, name in limits.items()))


def test_no_order_of_edits_refunds_and_restores_counts_more_than_was_charged(clock):
    for seed in range(150):
        rng, subject, paid = random.Random(seed), f"s{seed}", []
        limits, total = edited(rng, {}), 0
        budget = plan_of(limits)
        for _ in range(20):
            step, alone = rng.random(), Budget.alone(rng.choice(budget.counters).apart())
            if step < 0.35:
                budget = plan_of(limits := edited(rng, limits))
            elif step < 0.5:
                clock.advance(rng.choice([0.7, 61, 3700, 90_000]))
            elif step < 0.75:
                units = rng.choice([0, 0, 5, 70])
                paid.append((run(budget, CHARGE, units, subject=subject).at, units))
                total += units
            elif step < 0.85 and paid:
                at, units = paid.pop(rng.randrange(len(paid)))
                run(budget, CHARGE, units, -1, at, subject=subject)
            elif step < 0.95:
                restore(alone, *paid[-1:], subject=subject, afresh=rng.random() < 0.5)
            else:
                run(alone, RESET, subject=subject)
            seen = run(budget, PEEK, subject=subject)
            assert not seen.degraded, seed
            assert all(0 <= reading.used <= total for reading in seen.readings), seed


def test_a_quota_that_was_restored_empty_takes_over_from_a_short_limit(clock):
    day = limit("120/day", "sliding_log")
    run(limit("120/hour"), HIT, 3)
    restore(Budget.alone(day.counters[0].apart()), afresh=True)
    assert used(day) == [3]
