"""The sliding window against a plain list of timestamps."""

import random

import pytest

from ratelimits import limiter
from ratelimits.engine.protocol import CHARGE, HIT, PEEK
from tests.engine.calls import plan, restore, run


def sliding(text):
    return plan(limiter.Rate.parse(text, algorithm="sliding_window"))


def used(budget):
    return run(budget, PEEK).readings[0].used


def spent_since(ledger, time):
    return sum(cost for at, cost in ledger if at > time)


@pytest.mark.parametrize("period", [1, 60, 3600, 30 * 86400, 365 * 86400])
@pytest.mark.parametrize("amount", [500, 10**12])
def test_irregular_traffic_with_costs_and_refunds(period, amount, host, clock):
    rng, ledger, refusals = random.Random(period + amount), [], 0
    budget, span, now = sliding(f"{amount}/{period}s"), period * 1000, round(clock.now * 1000)
    for _ in range(250):
        gaps = [0, 1, rng.randrange(span // 50), rng.randrange(span // 15), span // 60]
        now += span * 4 // 5 if rng.random() < 0.01 else rng.choice(gaps)
        clock.set(now / 1000)
        cost = rng.choice([1, rng.randint(1, amount // 40), rng.randint(1, amount // 8)])
        least, most = (spent_since(ledger, now - age) for age in (span, span * 61 / 60))
        assert least <= used(budget) <= most
        decision = run(budget, HIT, cost)
        assert (most + cost <= amount) <= decision.allowed <= (least + cost <= amount)
        if decision.allowed:
            ledger.append([now, cost])
        else:
            refusals += 1
            due = now + round(decision.retry_after * 1000)
            for moment in (due - 1, due):
                clock.set(moment / 1000)
                assert run(budget, PEEK, cost).allowed == (moment == due)
            clock.set(now / 1000)
        if rng.random() < 0.15:
            charge = rng.choice(ledger[-40:])
            back = rng.randint(0, charge[1])
            run(budget, CHARGE, back, -1, charge[0])
            charge[1] -= back
    assert refusals


@pytest.mark.parametrize("minute_of_the_batch", [0, 0.5, 37])
def test_a_poll_each_minute_and_a_batch_each_hour_are_never_refused(
    minute_of_the_batch, host, clock
):
    for half_minutes in range(4 * 120):
        if half_minutes % 2 == 0:
            assert limiter.hit("k", "500/hour")
        if half_minutes % 120 == minute_of_the_batch * 2:
            assert all(limiter.hit("k", "500/hour", cost=10) for _ in range(43))
        clock.advance(30)


def test_one_call_a_long_pause_and_a_backfill(host, clock):
    assert limiter.hit("k", "500/hour")
    clock.advance(3500)
    passed = 0
    for _ in range(59):
        while limiter.hit("k", "500/hour"):
            passed += 1
        clock.advance(60)
    assert passed == 500


@pytest.mark.parametrize("gap", [1, 30, 59.9, 60, 61])
def test_the_key_is_at_most_600_bytes(gap, redis_server, clock):
    for _ in range(150):
        assert limiter.hit("k", f"{10**12}/hour", cost=10**12 // 151)
        assert redis_server.client.strlen("rl:{xk}") <= 600
        clock.advance(gap)


def test_restored_charges_free_when_they_would_have(host, clock):
    budget, now = sliding("100/hour"), clock.now * 1000
    run(budget, HIT, 5)
    restore(budget, *((now - ago * 60_000, n) for ago, n in ((61, 64), (50, 20), (10, 15))))
    found = []
    for minutes in (0, 10, 40, 10):
        clock.advance(minutes * 60)
        found.append(used(budget))
    assert found == [35, 15, 5, 0]


def test_restores_between_the_slices_do_not_grow_the_record(redis_server, clock):
    budget = sliding("1000/hour")
    for _ in range(55):
        run(budget, HIT, 1)
        clock.advance(65)
    restore(budget, *(((clock.now - step * 65 + 2) * 1000, 2) for step in range(55, 0, -1)))
    assert used(budget) == 110
    assert redis_server.client.strlen("rl:{k}") <= 600


def test_a_small_amount_frees_each_charge_on_time(host, clock):
    for _ in range(2):
        assert limiter.hit("k", "2/hour")
        clock.advance(15)
    assert limiter.hit("k", "2/hour").retry_after == 3570


def test_raising_a_small_amount_does_not_grow_the_record(redis_server, clock):
    for rate, gap in (("60/hour", 0.01), ("500/hour", 60)):
        for _ in range(59):
            assert limiter.hit("k", rate)
            clock.advance(gap)
    assert limiter.peek("k", "500/hour").readings[0].used == 118
    assert redis_server.client.strlen("rl:{xk}") <= 600
