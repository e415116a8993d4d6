"""Leased counting. Each `Leases` stands for one process."""

import asyncio
import random
from concurrent.futures import ThreadPoolExecutor

import pytest

from ratelimits import limiter
from ratelimits.engine import io
from ratelimits.engine.budget import Budget
from ratelimits.engine.counters import Counter, identify
from ratelimits.engine.leases import Leases
from ratelimits.limiter import Rate
from tests.support.policy import keyed_client, make_account, make_plan, statuses

LIFETIME, MAX_BATCH = 0.25, 1000  # as the manual gives them


def leasing(*rates):
    budget, process = Budget(identify(map(Counter, rates))), Leases()
    process.call = lambda cost=1: io.run(process.hit(False, budget, ("xk",), cost))
    return process


def test_few_of_a_busy_clients_requests_reach_redis(db, redis_server, clock):
    client = keyed_client(make_account(make_plan("1000000/hour", counting="leased")))
    before, remaining = redis_server.calls(), []
    for _ in range(1000):
        clock.advance(0.002)
        remaining.append(int(client.get("/plain/")["RateLimit-Remaining"]))
    assert redis_server.calls() - before < 50
    assert remaining == list(range(999_999, 998_999, -1))  # exact, with one process


def test_a_slow_client_is_counted_call_by_call(host, clock):
    rate = Rate.parse("1000/hour")
    process = leasing(rate)
    for used in range(1, 6):
        process.call()
        assert limiter.peek("k", rate).remaining == 1000 - used
        clock.advance(1)


def test_a_steady_client_takes_only_the_calls_that_it_will_use(redis_server, clock):
    process = leasing(Rate.parse("1000000/hour"))
    process.call()
    before = redis_server.calls()
    for _ in range(100):
        clock.advance(0.15)  # so two calls fit a lease's life
        process.sweep()
        process.call()
    assert redis_server.calls() - before == 50


@pytest.mark.parametrize("algorithm", ["fixed_window", "sliding_window", "sliding_log"])
def test_a_quota_is_never_exceeded_and_all_of_it_can_be_used(algorithm, host, clock):
    rng, rate = random.Random(1), Rate.parse("5000/day", algorithm=algorithm)
    processes, admitted = [leasing(rate) for _ in range(4)], 0
    for _ in range(6000):
        clock.advance(0.001)
        decision = rng.choices(processes, [8, 4, 2, 1])[0].call(cost=3)
        admitted += 3 * decision.allowed
        # The header is off by no more than what the other processes have leased or spent since.
        assert abs(decision.remaining - (5000 - admitted)) <= 3 * 3 * MAX_BATCH
        assert admitted <= 5000
        for process in processes:
            process.sweep()
    assert admitted == 4998


def test_threads_share_leases_without_losing_or_gaining_calls(host, clock):
    rate = Rate.parse("3000/day")
    process = leasing(rate)
    with ThreadPoolExecutor(8) as pool:
        admitted = sum(pool.map(lambda _: process.call().allowed, range(2000)))
    process.close()
    assert (admitted, limiter.peek("k", rate).remaining) == (2000, 1000)


def test_a_crowd_in_one_process_takes_one_lease_between_them(redis_server, clock):
    process, key = Leases(), (Budget(identify([Counter(Rate.parse("300/day"))])), ("xk",), 1)

    async def waves():
        crowds = (asyncio.gather(*(process.hit(True, *key) for _ in range(50))) for _ in range(4))
        return [decision.allowed for crowd in crowds for decision in await crowd]

    for _ in range(6):  # until its batches are large
        io.run(process.hit(False, *key))
    assert asyncio.run(waves()) == [True] * 200


def test_an_early_refusal_lasts_only_until_the_lease_is_handed_back(host, clock):
    rate = Rate.parse("100/day")
    idle, busy = leasing(rate), leasing(rate)
    spent = sum(idle.call().allowed for _ in range(7))
    spent += sum(busy.call().allowed for _ in range(200))
    assert 50 <= spent < 100  # a lease takes at most half of what is left
    clock.advance(LIFETIME)
    idle.sweep()
    assert spent + sum(busy.call().allowed for _ in range(200)) == 100


def test_a_lease_is_not_spent_late_or_in_the_next_window(host, clock):
    rate = Rate.parse("1000/minute", algorithm="fixed_window")
    process = leasing(rate)
    clock.advance(59.9)
    for _ in range(30):
        process.call()
    clock.advance(0.1)
    assert sum(process.call().allowed for _ in range(1200)) == 1000


def test_a_burst_is_late_by_at_most_a_leases_lifetime(host, clock):
    rate, rng, times = Rate.parse("1000/second", burst=200), random.Random(2), []
    processes = [leasing(rate) for _ in range(3)]
    for _ in range(300):
        clock.advance(rng.choice([0.001, 0.02, 0.2]))
        process = rng.choice(processes)
        times += [clock.now for _ in range(rng.choice([1, 8, 120])) if process.call().allowed]
    for span in (0, 0.1, 1):
        start = 0
        for end, moment in enumerate(times):
            while times[start] < moment - span:
                start += 1
            assert end - start + 1 <= 200 + 1000 * (span + LIFETIME)


def test_a_plan_with_slots_is_counted_exactly_even_if_leased(db, redis_server):
    client = keyed_client(make_account(make_plan("1000/hour", "5 concurrent", counting="leased")))
    statuses(client, 1)
    before = redis_server.calls()
    assert statuses(client, 20) == [200] * 20
    assert redis_server.calls() - before == 40
