"""Reservations that are settled after an edit, or in an outage. The ledger checks each step."""

import pytest

from ratelimits import limiter
from ratelimits.reporting import periodic
from tests.promises.ledger import DAY, HOUR, MINUTE
from tests.promises.machine import ALGORITHMS, STARTS

DAILY, MONTHLY = (10, "day", "fixed_window"), (10, "month", "fixed_window")
TOKENS = 1  # the place of that limit in a plan


def test_a_quota_that_never_had_the_estimate_gives_nothing_back(run):
    run.begin((10, "minute", "token_bucket"), MONTHLY)
    run.reserve(7)
    run.wait(9 * DAY)
    run.change_plan(after=0)
    run.reserve(2)
    run.settle(6, retried=False)


@pytest.mark.parametrize("new", ALGORITHMS)
@pytest.mark.parametrize("old", ALGORITHMS)
@pytest.mark.parametrize("periods", [("hour", "day"), ("day", "hour")], ids="-".join)
def test_the_limit_that_took_over_gives_the_estimate_back_and_no_more(run, periods, old, new):
    run.begin((10, periods[0], old), (25, periods[1], new))
    run.wait(20)
    run.reserve(7)
    run.wait(25 * MINUTE)
    run.charge(2, retried=False)
    run.change_plan(after=0)
    run.charge(1, retried=False)
    run.settle(0, retried=False)


def test_it_comes_back_after_two_edits(run):
    run.begin((10, "hour", "sliding_log"))
    run.reserve(7)
    run.wait(MINUTE)
    run.edit_algorithm(TOKENS, "token_bucket")
    run.charge(4, retried=False)
    run.edit_period(TOKENS, "day")
    run.settle(0, retried=False)


def test_a_limit_that_took_over_a_part_is_refunded_only_below_that_part(run):
    run.begin((25, "day", "fixed_window"), (10, "minute", "token_bucket"))
    for size in (7, 7, 4, 3, 3):
        run.reserve(size)
    run.wait(1)
    run.change_plan(after=0)
    for tokens in (6, 0, 0, 0, 0):
        run.settle(tokens, retried=False)


def test_a_quota_is_restored_with_an_estimate_that_a_short_limit_took(run):
    run.begin((4, "hour", "token_bucket"))
    run.reserve(4)
    run.edit_period(TOKENS, "month")
    run.charge(1, retried=False)
    run.empty_redis()
    run.settle(3, retried=False)


def test_a_quota_that_an_outage_replaces_hands_on_its_estimates(run):
    run.begin((4, "day", "sliding_log"), (10, "month", "sliding_log"))
    run.wait(MINUTE)
    run.reserve(3)
    run.stop_redis("as it was")
    run.change_plan(after=0)
    run.periodic_run(1)
    run.start_redis()


def test_what_an_estimate_did_not_cover_is_owed_by_an_outage(run):
    run.begin((25, "day", "sliding_window"))
    run.reserve(3)
    run.wait(9 * DAY)
    run.reserve(6)
    run.stop_redis("as it was")
    run.settle(6, retried=False)
    run.start_redis()


def test_a_rollback_brings_no_settled_estimate_back(run):
    run.begin(MONTHLY)
    run.reserve(7)
    run.stop_redis("as it was")
    run.settle(2, retried=False)
    run.start_redis()
    run.stop_redis("from an old dump")
    run.start_redis()


@pytest.mark.parametrize(
    "algorithm", ["fixed_window", "sliding_window", "token_bucket", "sliding_log"]
)
def test_a_share_gives_back_an_estimate_from_before_the_outage(run, algorithm):
    run.begin((10, "day", algorithm))
    run.reserve(10)
    run.wait(HOUR)
    run.stop_redis("as it was")
    run.settle(2, retried=False)
    run.reserve(8)


def test_a_share_gives_it_back_with_sql_down_too(run):
    run.begin(DAILY)
    run.stop_or_start_sql()
    run.reserve(10)
    run.stop_redis("from an old dump")
    run.settle(0, retried=False)
    run.stop_or_start_sql()
    run.reserve(10)


def test_a_share_gives_it_back_under_a_new_algorithm(run):
    run.begin((10, "day", "leaky_bucket"))
    run.reserve(10)
    run.edit_algorithm(TOKENS, "token_bucket")
    run.stop_redis("as it was")
    run.settle(2, retried=False)
    run.call("admit", 1)


def test_an_estimate_of_an_outage_comes_off_the_short_limit_that_took_it_over(run):
    run.begin(MONTHLY)
    run.stop_redis("as it was")
    run.reserve(2)
    run.start_redis()
    run.edit_period(TOKENS, "minute")
    run.settle(0, retried=False)


def test_a_bucket_drains_once_for_an_estimate_and_an_outage(run):
    run.begin((120, "month", "token_bucket"))
    run.wait(MINUTE)
    run.reserve(3)
    run.freeze_redis("admit", 5)
    run.charge(3, retried=False)
    run.wait(7 * HOUR)
    run.start_redis()


def test_what_it_did_not_cover_puts_a_new_short_limit_in_debt(run):
    run.begin((4, "month", "token_bucket"))
    run.reserve(4)
    run.edit_period(TOKENS, "minute")
    run.settle(7, retried=False)


@pytest.mark.parametrize("used", [0, 4, 15])
def test_credits_get_back_the_unused_part_of_an_estimate_that_was_restored(run, used):
    run.begin((10, "month", "fixed_window"))
    account = run.machine.account
    account.credits.create(meter="tokens", units=100)
    limiter.charge(account, 5, meter="tokens")
    reservation = limiter.reserve(account, 45, meter="tokens")
    run.machine.site.wait(20)
    run.machine.redis.client.flushall()
    run.machine.site.wait(20)
    limiter.reserve(account, 1, meter="tokens").settle(0)
    reservation.settle(used)
    for _ in range(2):
        decision = limiter.charge(account, 0, meter="tokens")
        assert decision.remaining == 105 - used
        assert [credit.used for credit in decision.credits] == [max(used - 5, 0)]
        periodic.run()


def test_a_restored_bucket_gives_nothing_back_for_an_estimate_that_it_never_had(run):
    run.begin((25, "hour", "token_bucket"), other=(25, "month", "token_bucket"))
    run.reserve(7)
    run.wait(2 * DAY)
    run.change_plan(0)
    run.charge(5, retried=False)
    run.empty_redis()
    run.settle(0, retried=False)


def test_a_dump_from_since_the_last_periodic_run_brings_back_no_estimate(run):
    run.begin(MONTHLY)
    run.wait(MINUTE)
    run.reserve(7)
    run.periodic_run(1)
    run.back_up_redis()
    run.wait(1)
    run.settle(1, retried=False)
    run.stop_redis("from an old dump")
    run.start_redis()


def test_an_old_ticket_does_not_leave_a_bucket_draining_at_its_old_rate(run):
    run.begin((25, "day", "token_bucket"), other=(4, "day", "leaky_bucket"))
    run.reserve(1)
    run.change_plan(0)
    run.wait(HOUR)
    run.settle(8, retried=False)
    run.wait(DAY)
    run.empty_redis()


def test_a_quota_that_comes_back_has_an_estimate_from_a_day_that_is_over(run):
    run.begin((25, "month", "sliding_window"), other=DAILY)
    run.charge(3, retried=False)
    run.change_plan(0)
    run.reserve(7)
    run.wait(2 * DAY)
    run.charge(1, retried=False)
    run.change_plan(0)
    run.empty_redis()


def test_an_estimate_that_a_fixed_window_got_back_is_freed_by_its_heir(run):
    run.begin(DAILY)
    run.charge(2, retried=False)
    run.wait(MINUTE)
    run.reserve(7)
    run.wait(1)
    run.empty_redis()
    run.edit_algorithm(TOKENS, "sliding_window")
    run.settle(1, retried=False)


def test_an_estimate_that_a_short_log_has_lost_takes_nothing_from_its_heir(run):
    run.begin((4, "hour", "sliding_log"), other=(25, "day", "sliding_window"))
    run.reserve(3)
    run.empty_redis()
    run.charge(2, retried=False)
    run.change_plan(0)
    run.settle(0, retried=False)


def test_an_old_ticket_opens_the_next_month_on_the_present_calendar(run):
    run.open_an_account(STARTS[1], [([DAILY], (120, *MONTHLY[1:]))] * 2, "Asia/Kathmandu", "month")
    run.wait(DAY)
    run.reserve(2)
    run.set_time_zone("America/New_York")
    run.wait(DAY)
    run.settle(8, retried=False)
    run.reserve("one too many")


def test_an_estimate_comes_back_from_a_limit_that_took_over_only_part_of_it_at_second_hand(run):
    run.begin((25, "day", "fixed_window"), (4, "day", "leaky_bucket"))
    run.reserve("all that is left")
    run.change_plan(after=0)
    run.edit_period(which=1, period="hour")
    run.settle(0, retried=False)
    assert limiter.reserve(run.machine.account, 1, meter="tokens")
