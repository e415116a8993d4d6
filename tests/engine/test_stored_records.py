"""Keys as version 0.1 wrote them, shortly before the clock fixture starts."""

import pytest

from ratelimits import limiter
from ratelimits.limiter import Rate

# One call of cost 3, to a bucket, a sliding window and a day.
THREE = "8400ce72d029c0199302ce02932e0003099501cd23280300cd2328119403ce0036ee800300"
# Cost 10 on each of the last 90 minutes, at 1000/hour.
STEADY = "8200ce72d02984119703ce0036ee80cd012cce001a8ce0cd0258cdea60ce00360420"
# Cost 2 at 50 and at 20 seconds ago, in a sliding log of 5/minute.
LOG, LOGGED = "8200ce72d029ac099404cdea600400", {"1926244750000": 2, "1926244780000": 4}
# 30 of 50/day, marked as copied to SQL.
COPIED = "8200ce72d029bb19930ace029341881e"
RATES = [Rate.parse("20/minute", burst=5), "500/hour", "5000/day"]


@pytest.fixture
def stored(redis_server, clock):
    return lambda value: redis_server.client.set("rl:{xk}", bytes.fromhex(value))


def used(*rates):
    return [reading.used for reading in limiter.peek("k", *rates).readings]


def test_counting_goes_on_from_each_record(stored):
    stored(THREE)
    assert used(*RATES) == [3, 3, 3]
    assert limiter.hit("k", *RATES)
    assert used(*RATES) == [4, 4, 4]


def test_a_call_to_one_limit_keeps_the_records_of_the_others(stored):
    stored(THREE)
    assert limiter.hit("k", "500/hour")
    assert used(*RATES) == [3, 4, 3]


def test_a_steady_client_is_neither_refunded_nor_charged_twice(stored, clock):
    stored(STEADY)
    assert limiter.hit("k", "1000/hour", cost=10)
    for spent_in_the_hour in (600, 400, 200):
        assert spent_in_the_hour <= used("1000/hour")[0] <= spent_in_the_hour + 20
        clock.advance(1200)


def test_a_sliding_log_keeps_its_entries(stored, redis_server):
    stored(LOG)
    redis_server.client.zadd("rl:{xk}#9", LOGGED)
    rate = Rate.parse("5/minute", algorithm="sliding_log")
    assert limiter.hit("k", rate)
    assert limiter.hit("k", rate).retry_after == 10


@pytest.mark.parametrize("algorithm", ["fixed_window", "sliding_window", "token_bucket"])
def test_a_quota_that_sql_had_a_copy_of(algorithm, stored):
    stored(COPIED)
    assert limiter.hit("k", Rate.parse("50/day", algorithm=algorithm)).remaining == 19


@pytest.mark.parametrize("algorithm", ["sliding_window", "token_bucket"])
def test_a_later_edit_keeps_a_count_that_has_no_dates(algorithm, stored):
    stored(COPIED)
    limiter.hit("k", "50/day")
    assert used(Rate.parse("50/day", algorithm=algorithm)) == [31]
