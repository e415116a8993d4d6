"""The Python API, on keys of the caller's choice."""

import asyncio
import pickle
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime

import pytest

from ratelimits import limiter
from ratelimits.engine import io
from ratelimits.engine.backends.local import Local
from ratelimits.engine.budget import Budget
from ratelimits.engine.calendars import Calendar
from ratelimits.engine.counters import Counter, identify
from ratelimits.engine.protocol import HIT, Call
from ratelimits.engine.store import Store, store
from ratelimits.limiter import Rate

ALGORITHMS = ["token_bucket", "fixed_window", "sliding_window", "sliding_log"]


def passes(count, key, *rates, **options):
    return sum(limiter.hit(key, *rates, **options).allowed for _ in range(count))


def test_the_fields_of_a_decision(host, clock):
    rate = Rate.parse("2/minute", algorithm="sliding_log")
    first = limiter.hit("k", rate)
    assert (first.allowed, first.remaining, first.retry_after) == (True, 1, None)
    for _ in range(2):
        clock.advance(5)
        third = limiter.hit("k", rate)
    assert (bool(third), third.remaining, third.degraded) == (False, 0, False)
    assert (third.retry_after, third.reset_after) == (50, 55)


def test_parallel_calls_are_exact(host):
    with ThreadPoolExecutor(50) as pool:
        assert sum(pool.map(lambda _: limiter.hit("k", "10/minute").allowed, range(50))) == 10


def test_refusals_do_not_drain_the_day(host, clock):
    assert passes(10, "k", "2/minute", "100/day") == 2
    assert limiter.peek("k", "100/day").remaining == 98


def test_a_cost_that_can_never_fit_has_no_retry(host):
    for decision in (limiter.hit("k", "5/minute", cost=6), limiter.hit("k", "0/minute")):
        assert (decision.allowed, decision.retry_after) == (False, None)
    assert limiter.hit("k", "0/minute", cost=0).allowed


@pytest.mark.parametrize("cost", [-1, 1.5, "2", None, 10**12 + 1])
def test_a_bad_cost_is_an_error(cost):
    with pytest.raises(ValueError, match="whole number"):
        limiter.hit("k", "5/minute", cost=cost)


def test_odd_keys_stay_apart_and_short(redis_server):
    keys = ["a", "a}", "{a}", "a\n", "\ud800", "x" * 10**6, "x" * 10**6 + "y", 7, ""]
    assert all(limiter.hit(key, "1/minute") for key in keys)
    assert not any(limiter.hit(key, "1/minute") for key in keys)
    assert max(map(len, redis_server.client.keys())) < 80


@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_reset_forgets_the_named_rates_or_all(algorithm, host, clock):
    rate = Rate.parse("2/minute", algorithm=algorithm)
    assert passes(3, "k", rate, "3/day") == 2
    limiter.reset("k", rate)
    assert passes(3, "k", rate, "3/day") == 1
    limiter.reset("k")
    assert passes(3, "k", rate, "3/day") == 2


def test_wait_paces_calls_and_gives_up_past_its_timeout(host, clock):
    began = clock.now
    assert all(limiter.wait("k", Rate.parse("2/second", burst=1)) for _ in range(5))
    assert clock.now - began == pytest.approx(2, abs=0.02)
    limiter.hit("slow", "1/hour")
    assert not limiter.wait("slow", "1/hour", timeout=60)
    assert not limiter.wait("slow", "1/hour", cost=2)
    assert clock.now - began < 3


def test_the_async_calls_share_counters_with_the_sync_ones(host):
    async def calls():
        made = await asyncio.gather(*(limiter.ahit("k", "10/minute") for _ in range(200)))
        waited = await limiter.async_wait("k", "10/minute", timeout=0)
        return sum(map(bool, made)), (await limiter.apeek("k", "10/minute")).remaining, bool(waited)

    limiter.hit("k", "10/minute")
    assert asyncio.run(calls()) == (9, 0, False)


@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_raising_or_lowering_a_rate_keeps_the_count(algorithm, host, clock):
    def rate(amount):
        return Rate.parse(f"{amount}/hour", algorithm=algorithm)

    assert passes(11, "k", rate(10)) == 10
    assert passes(10, "k", rate(15)) == 5
    refused = limiter.hit("k", rate(4))
    assert not refused
    clock.advance(refused.retry_after - 0.002)
    assert not limiter.peek("k", rate(4))
    clock.advance(0.002)
    assert limiter.hit("k", rate(4))


@pytest.mark.parametrize("after", ALGORITHMS)
@pytest.mark.parametrize("before", ALGORITHMS)
def test_changing_the_algorithm_keeps_the_count(before, after, host, clock):
    passes(7, "k", Rate.parse("10/hour", algorithm=before))
    rate = Rate.parse("10/hour", algorithm=after)
    assert passes(10, "k", rate) == 3
    clock.advance(limiter.hit("k", rate).retry_after)
    assert limiter.hit("k", rate)


def test_two_rates_of_one_period_are_each_charged_once(host, clock):
    assert passes(20, "a", "10/minute", "5/minute") == 5
    assert passes(20, "b", "10/minute", Rate.parse("60/minute", burst=12)) == 10


@pytest.mark.parametrize(
    ("rate", "calendar", "now", "ends"),
    [
        ("1/day", Calendar(), "2031-01-15 23:00", "2031-01-16 00:00"),
        ("1/month", Calendar(), "2031-12-31 23:00", "2032-01-01 00:00"),
        ("1/month", Calendar(), "2032-02-01 00:00", "2032-03-01 00:00"),
        ("1/month", Calendar("UTC", 31), "2031-02-10 00:00", "2031-02-28 00:00"),
        ("1/month", Calendar("UTC", 31), "2031-02-28 00:00", "2031-03-31 00:00"),
        ("1/month", Calendar("Asia/Kolkata", 15), "2031-01-14 18:30", "2031-02-14 18:30"),
        ("1/day", Calendar("America/New_York"), "2031-03-09 06:00", "2031-03-10 04:00"),  # 23 hours
        ("1/week", Calendar(), "2031-01-15 12:00", "2031-01-20 00:00"),
        ("1/year", Calendar(), "2031-06-01 00:00", "2032-01-01 00:00"),
    ],
)
def test_quotas_follow_the_calendar(rate, calendar, now, ends, host, clock):
    counter = Counter(Rate.parse(rate, algorithm="fixed_window"), calendar=calendar)
    budget = Budget(identify([counter]))
    now, ends = (datetime.fromisoformat(text).replace(tzinfo=UTC) for text in (now, ends))

    def hit():
        return io.run(store().run(False, budget, ("k",), Call(HIT, 1)))

    clock.set(now)
    assert hit()
    assert hit().retry_after == (ends - now).total_seconds()
    clock.set(ends.timestamp() - 0.001)
    assert not hit()
    clock.set(ends)
    assert hit()
    assert not hit()


def test_a_flood_of_refusals_hardly_reaches_redis(redis_server, clock):
    limiter.hit("k", "1/minute")
    before = redis_server.calls()
    for _ in range(300):
        clock.advance(0.01)
        decision = limiter.hit("k", "1/minute")
    assert decision.retry_after == pytest.approx(57, abs=0.002)
    assert redis_server.calls() - before <= 4


def test_a_remembered_refusal_is_for_that_cost_and_ends_on_time(host, clock):
    rate = Rate.parse("10/second", burst=10)
    limiter.hit("k", rate, cost=8)
    assert limiter.hit("k", rate, cost=5).retry_after == 0.3
    assert limiter.hit("k", rate, cost=1)
    assert limiter.hit("k", rate, cost=5).retry_after == 0.4
    clock.advance(0.4)
    assert limiter.hit("k", rate, cost=5)


def test_slots_are_freed_on_the_way_out_even_by_an_error(host):
    with limiter.slot("k", "2 concurrent"):
        with pytest.raises(KeyError), limiter.slot("k", "2 concurrent"):
            with pytest.raises(limiter.Refused) as error, limiter.slot("k", "2 concurrent"):
                pass
            raise KeyError
        with limiter.slot("k", "2 concurrent") as again:
            assert again.decision.remaining == 0
    assert error.value.decision.retry_after == 1
    assert pickle.loads(pickle.dumps(error.value)).wait == 1


def test_an_async_slot_can_be_waited_for(host):
    running, most = 0, 0

    async def work():
        nonlocal running, most
        async with limiter.slot("k", "2 concurrent", timeout=20):
            running += 1
            most = max(most, running)
            await asyncio.sleep(0.02)
            running -= 1

    async def many():
        await asyncio.gather(*(work() for _ in range(6)))

    asyncio.run(many())
    assert most == 2


def test_a_slot_that_nobody_renews_lapses_within_15_seconds(host, clock):
    with limiter.slot("k", "1 concurrent"):  # no background job runs, as in a killed worker
        clock.advance(14)
        with pytest.raises(limiter.Refused), limiter.slot("k", "1 concurrent"):
            pass
        clock.advance(1)
        with limiter.slot("k", "1 concurrent") as slot:
            assert slot.decision.allowed


def test_a_slot_is_handed_to_a_task_and_lapses_if_none_comes(host, clock):
    def take():
        with limiter.slot("k", "1 concurrent") as slot:
            return slot.hand_off(lifetime=600)

    ticket = take()
    clock.advance(599)
    with limiter.resume(ticket), pytest.raises(limiter.Refused):
        take()
    take()
    with limiter.resume(ticket):  # a task that runs twice frees nobody else's slot
        pass
    with pytest.raises(limiter.Refused):
        take()
    clock.advance(600)
    assert take()


def test_a_slot_is_not_handed_off_when_queueing_fails(host):
    with pytest.raises(OSError), limiter.slot("k", "1 concurrent") as slot:
        slot.hand_off()
        raise OSError
    with limiter.slot("k", "1 concurrent") as slot:
        assert slot.decision.allowed


def test_hit_and_slot_each_refuse_the_other_kind_of_rate():
    with pytest.raises(ValueError, match=r"limiter\.slot"):
        limiter.hit("k", "3 concurrent")
    with pytest.raises(ValueError, match="3 concurrent"):
        limiter.slot("k", "3/minute")


def test_turned_off_everything_is_allowed_with_no_redis_call(redis_server, configure):
    configure(ENABLED=False)
    before = redis_server.client.info()["total_commands_processed"]
    assert passes(3, "k", "1/minute") == 3
    with limiter.slot("k", "0 concurrent"):
        limiter.reset("k")
    assert redis_server.client.info()["total_commands_processed"] == before + 1


def test_the_in_process_host_expires_keys_and_is_bounded(clock):
    counting = Store()
    counting.local = Local(max_keys=100)
    budget = Budget(identify([Counter(Rate.parse("1/minute"))]))
    for number in range(1000):
        io.run(counting.run(False, budget, (str(number),), Call(HIT, 1)))
    assert len(counting.local) == 100
    counting.local.command("SET", "key", "value", "PX", 1000)
    assert counting.local.command("GET", "key") == b"value"
    clock.advance(1.1)
    assert counting.local.command("GET", "key") is None


def test_two_algorithms_that_claim_one_counter_cannot_make_the_script_loop(host):
    rates = (Rate.parse("5/minute", algorithm=name) for name in ("fixed_window", "token_bucket"))
    budget = Budget(Counter(rate, id=1) for rate in rates)
    assert all(io.run(store().run(False, budget, ("k",), Call(HIT, 1))) for _ in range(2))
