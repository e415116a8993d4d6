"""What one limit hands to the next, when Redis fails between them."""

import pytest

from ratelimits import limiter
from ratelimits.models import Quota
from ratelimits.reporting import periodic
from ratelimits.reporting.usage.ledger import Ledger
from tests.promises.ledger import DAY, HOUR, Limit
from tests.promises.machine import STARTS
from tests.promises.site import RECOVERY, SlowCall
from tests.support.policy import keyed_client, make_account, make_plan

TOKENS = (120, "minute", "fixed_window")


def begin(run, first, second):
    """With these limits on cost, at 21:00 UTC."""
    run.open_an_account(STARTS[2], [(first, TOKENS), (second, TOKENS)], "UTC", "month")


def used(run, *limit, meter="cost"):
    return run.machine.site.usage(run.machine.account)[Limit(meter, *limit)]


def test_a_bucket_drains_a_fixed_windows_charge_from_when_it_was_made(run):
    begin(run, [(24, "day", "fixed_window")], [(24, "day", "token_bucket")])
    run.call("admit", 1)
    run.stop_redis("as it was")
    run.wait(2 * HOUR)
    run.call("admit", 3)
    run.change_plan(0)
    run.start_redis()
    assert used(run, "day", "token_bucket") == 3


@pytest.mark.parametrize("algorithm", ["sliding_window", "sliding_log"])
def test_a_sliding_quota_frees_a_fixed_windows_charge_a_period_after_it(run, algorithm):
    begin(run, [(10, "day", "fixed_window")], [(10, "day", algorithm)])
    run.call("admit", 1)
    run.wait(2 * HOUR)
    run.call("admit", 9)
    run.stop_redis("from an old dump")
    run.change_plan(0)
    run.start_redis()
    run.wait(23 * HOUR)
    assert used(run, "day", algorithm) == 9


def test_a_charge_is_not_dated_by_the_edit_that_opened_its_window(run):
    begin(run, [(120, "month", "token_bucket")], [(120, "month", "fixed_window")])
    run.wait(4 * HOUR)
    run.change_plan(0)
    run.wait(7 * HOUR)  # in which the bucket would drain a unit
    run.stop_redis("as it was")
    run.call("admit", 3)
    run.change_plan(0)
    run.start_redis()
    assert used(run, "month", "token_bucket") == 3


def test_a_replaced_quota_that_is_restored_has_the_calls_that_are_under_way(run):
    begin(run, [(25, "month", "sliding_log")], [(25, "hour", "sliding_window")])
    run.begin_a_slow_call(7)
    run.end_a_slow_call(refunded=True)
    run.change_plan(0)
    run.begin_a_slow_call(1)
    run.empty_redis()
    run.change_plan(0)
    run.change_plan(0)
    run.end_a_slow_call(refunded=False)
    run.begin_a_slow_call(24)
    run.change_plan(0)
    assert used(run, "month", "sliding_log") >= 24


def test_a_replaced_quota_gives_back_a_refunded_call_that_a_restore_gave_it(run):
    hourly = (25, "hour", "fixed_window")
    begin(run, [hourly, (4, "month", "token_bucket")], [hourly, (25, "day", "sliding_log")])
    run.lose_redis_under_traffic("rolled back", "call")
    run.change_plan(0)
    run.begin_a_slow_call(1)
    run.end_a_slow_call(refunded=True)
    run.lose_redis_under_traffic("emptied", "reserve")
    run.change_plan(0)
    assert used(run, "month", "token_bucket") == 4


@pytest.mark.parametrize("refunded", [False, True])
def test_a_slow_call_from_a_longer_quota_puts_no_bucket_in_debt(run, refunded):
    begin(run, [(120, "month", "fixed_window")], [(4, "day", "token_bucket")])
    run.begin_a_slow_call(120)
    run.empty_redis()
    run.change_plan(0)
    run.wait(HOUR)
    run.end_a_slow_call(refunded)
    run.periodic_run(1)
    assert used(run, "day", "token_bucket") == (0 if refunded else 4)


def test_a_moment_on_a_small_daily_quota_refunds_nothing_in_sql(run):
    begin(run, [(120, "month", "fixed_window")], [(4, "day", "fixed_window")])
    run.call("admit", 20)
    run.change_plan(0)
    run.edit_amount(0, 25)
    run.empty_redis()
    assert used(run, "day", "fixed_window") == 20


def test_a_refund_that_an_outage_delays_reaches_all_that_the_new_limits_replace(run):
    old = [(120, "hour", "sliding_window"), (4, "day", "leaky_bucket")]
    begin(run, old, [(25, "hour", "token_bucket"), (4, "month", "token_bucket")])
    run.begin_a_slow_call(3)
    run.stop_redis("as it was")
    run.change_plan(0)
    run.end_a_slow_call(refunded=True)
    run.start_redis()
    assert used(run, "month", "token_bucket") == 0


def test_a_short_limit_gives_back_a_call_from_an_outage_that_a_quota_handed_to_it(run):
    old = [(10, "day", "sliding_window"), (4, "hour", "sliding_log")]
    begin(run, old, [(10, "hour", "token_bucket")])
    run.stop_redis("as it was")
    run.begin_a_slow_call(2)
    run.change_plan(0)
    run.start_redis()
    run.end_a_slow_call(refunded=True)
    assert used(run, "hour", "token_bucket") == 0


def test_an_earlier_algorithm_that_returns_after_a_restore_is_whole_by_the_next_run(run):
    begin(run, [(30, "month", "sliding_window")], [(30, "month", "token_bucket")])
    run.call("admit", 20)
    run.change_plan(0)
    run.wait(9 * DAY)
    run.call("admit", 1)
    run.empty_redis()
    run.change_plan(0)
    run.periodic_run(1)
    assert used(run, "month", "sliding_window") == 21


def test_a_refund_under_a_short_limit_takes_no_other_call_off_a_restored_quota(run):
    begin(run, [(25, "month", "sliding_window")], [(10, "hour", "token_bucket")])
    run.call("admit", 7)
    run.wait(DAY)
    run.change_plan(0)
    run.begin_a_slow_call(7)
    run.empty_redis()
    run.begin_a_slow_call(1)
    run.end_a_slow_call(refunded=True)
    run.change_plan(0)
    assert used(run, "month", "sliding_window") == 8


def test_a_call_that_a_rebuild_left_out_is_put_back_in_that_quota_alone(run):
    fixed = [(25, "day", "fixed_window"), (25, "month", "fixed_window")]
    begin(run, fixed, [(10, "month", "sliding_window")])
    run.begin_a_slow_call(2)
    run.empty_redis()
    run.change_plan(0)
    run.begin_a_slow_call(3)
    run.change_plan(0)
    assert used(run, "day", "fixed_window") == 5


def test_a_bucket_that_returns_has_all_of_a_call_that_began_meanwhile(run):
    month = (120, "month", "fixed_window")
    begin(run, [month, (4, "day", "token_bucket")], [month])
    run.call("admit", 2)
    run.change_plan(0)
    run.begin_a_slow_call(6)
    run.change_plan(0)
    run.empty_redis()
    assert used(run, "day", "token_bucket") == 8


def test_a_hold_that_an_heir_is_given_hides_none_of_its_own_calls(run):
    begin(run, [(120, "hour", "sliding_window")], [(120, "month", "sliding_window")])
    run.begin_a_slow_call(100)
    run.edit_period(0, "month")
    run.lose_redis_under_traffic("emptied", "call")
    run.end_a_slow_call(refunded=True)
    assert used(run, "month", "sliding_window") == 12


def test_what_an_estimate_did_not_cover_is_owed_to_a_bucket_that_no_call_has_opened(run):
    run.begin((120, "month", "token_bucket"), (4, "day", "token_bucket"))
    run.reserve(1)
    run.change_plan(HOUR)
    run.wait(7 * HOUR)
    run.settle(8, retried=False)
    run.empty_redis()
    assert used(run, "day", "token_bucket", meter="tokens") == 7


def test_two_new_billing_days_leave_a_short_month_short(site):
    account = make_account(make_plan("310/month"))
    assert limiter.admit(account)
    site.run_for(periodic.INTERVAL)
    for billing_day in (29, 15):
        assert limiter.admit(account)
        account.billing_day = billing_day
        account.save()
    site.wait(25 * DAY)  # into April, whose first 14 days are left of a period of 31
    periodic.run()
    assert [quota.amount for quota in account.usage()] == [140]


@pytest.mark.parametrize("algorithm", ["fixed_window", "sliding_window"])
@pytest.mark.parametrize("longer", ["month", "year"])
def test_a_week_takes_over_its_own_days_and_no_others(site, longer, algorithm):
    account = make_account(make_plan({"rate": f"1000/{longer}", "algorithm": "fixed_window"}))
    for cost, days in ((600, 9), (30, 3), (4, 0)):  # Saturday, the Monday after next, and Thursday
        assert limiter.admit(account, cost=cost)
        site.wait(days * DAY or 1)
    account.change_plan(make_plan({"rate": "500/week", "algorithm": algorithm}, slug="weekly"))
    assert limiter.admit(account)
    site.run_for(periodic.INTERVAL)
    assert [quota.used for quota in account.usage()] == [35]


def test_a_slow_call_that_credits_paid_for_takes_nothing_off_a_new_bucket(site):
    account = make_account(make_plan("20/month"))
    account.credits.create(meter="cost", units=100)
    assert limiter.admit(account, cost=14)
    site.wait(5 * DAY)
    assert limiter.admit(account, cost=6)
    site.run_for(periodic.INTERVAL)
    call = SlowCall(account, 30)
    site.wait(10)
    account.change_plan(make_plan({"rate": "10/day", "algorithm": "token_bucket"}, slug="daily"))
    site.run_for(periodic.INTERVAL)
    call.end()
    site.run_for(periodic.INTERVAL)
    assert limiter.admit(account, cost=10)  # of which the bucket has room for 4
    site.run_for(periodic.INTERVAL)
    assert account.statement().lines["cost"].from_credits == 30 + 6


def test_reservations_that_end_newest_first_leave_a_ledger_small(site):
    account = make_account(make_plan("1000/month"))
    held = []
    for _ in range(10):
        held.append(limiter.reserve(account, 5))
        site.wait(1)
    for reservation in reversed(held):
        reservation.settle(3)
        periodic.run()
    assert len(Ledger.of(Quota.objects.get()).entries) <= 2


@pytest.mark.parametrize("monthly", ["fixed_window", "token_bucket"])
@pytest.mark.parametrize("daily", ["sliding_window", "token_bucket"])
def test_a_small_daily_plan_on_the_way_to_a_larger_one_refunds_nothing(site, monthly, daily):
    account = make_account(make_plan({"rate": "1000/month", "algorithm": monthly}))
    assert limiter.admit(account, cost=300)
    for slug, limit in (("small", {"rate": "50/day", "algorithm": daily}), ("large", "500/day")):
        account.change_plan(make_plan(limit, slug=slug))
        site.wait(RECOVERY)
    assert [quota.used for quota in account.usage()] == [300]
    site.redis.client.flushall()
    site.wait(RECOVERY)
    assert [quota.used for quota in account.usage()] == [300]


def test_an_estimate_that_only_a_share_had_comes_off_no_new_quota(run):
    run.begin((120, "hour", "fixed_window"), (25, "month", "fixed_window"))
    run.charge(1, retried=False)
    run.stop_redis("as it was")
    run.reserve(3)
    run.change_plan(0)
    run.start_redis()
    run.charge(4, retried=False)
    run.settle(0, retried=False)
    assert used(run, "month", "fixed_window", meter="tokens") == 5


def test_old_use_that_is_restored_under_traffic_stays_old(run):
    begin(run, [(120, "month", "fixed_window")], [(120, "day", "fixed_window")])
    run.call("admit", 3)
    run.wait(DAY)
    run.lose_redis_under_traffic("emptied", "call")  # twelve calls
    run.change_plan(0)
    assert used(run, "day", "fixed_window") == 12


def test_a_quota_that_a_job_opens_takes_over_from_the_one_that_it_replaces(run):
    limits = [(25, "month", "sliding_log"), (120, "hour", "sliding_window")]
    begin(run, limits, limits)
    run.begin_a_slow_call(2)
    run.lose_redis_under_traffic("emptied", "call")  # twelve calls
    run.edit_period(0, "day")
    run.wait(HOUR / 2)
    assert used(run, "day", "sliding_log") == 2 + 12


def test_overage_is_read_live_while_sql_is_down(site):
    account = make_account(make_plan({"rate": "100/month", "overage": None}))
    client = keyed_client(account)
    assert client.get("/api/middleware/?cost=130").status_code == 200
    site.sql_up = False
    assert client.get("/limits/usage/").json()["limits"][0]["overage"] == 30


@pytest.mark.parametrize("refunded", [False, True])
@pytest.mark.parametrize("algorithm", ["sliding_window", "fixed_window", "token_bucket"])
def test_a_replaced_quota_that_is_rebuilt_gets_a_call_that_had_just_begun(run, algorithm, refunded):
    month = (120, "month", algorithm)
    begin(run, [month], [(25, "day", "fixed_window")])
    run.call("admit", 2)
    run.change_plan(0)
    run.begin_a_slow_call(7)
    run.empty_redis()
    run.call("middleware", 7)
    run.begin_a_slow_call(1)
    run.change_plan(0)
    assert used(run, "month", algorithm) == 17
    for _ in range(2):
        run.end_a_slow_call(refunded)
    run.periodic_run(1)
    assert used(run, "month", algorithm) == (9 if refunded else 17)


def test_a_refusal_in_an_outage_does_not_start_the_next_plan(run):
    run.begin((4, "day", "sliding_window"), (25, "month", "token_bucket"))
    run.stop_redis("as it was")
    run.reserve(4)
    run.wait(HOUR)
    run.change_plan(DAY)
    run.wait(DAY - 2)
    run.call("admit", 120)
    run.call_for_one_too_many("middleware")
    run.reserve(4)
    assert len(run.machine.reservations) == 2


def test_a_restore_does_not_drain_a_bucket_that_has_been_replaced(run):
    run.open_an_account(
        STARTS[4], [([(4, "month", "leaky_bucket")], TOKENS)] * 2, "Europe/Paris", "month"
    )
    run.call("admit", 4)
    run.back_up_redis()
    run.edit_algorithm(0, "sliding_log")
    run.stop_redis("from an old dump")
    run.wait_for_the_end_of("month", early=False)
    run.start_redis()
    assert used(run, "month", "sliding_log") == 4


def test_a_log_that_is_restored_under_traffic_gets_yesterdays_charge(run):
    run.begin((25, "month", "sliding_log"))
    run.charge(1, retried=False)
    run.wait(DAY)
    run.lose_redis_under_traffic("emptied", "charge")
    run.edit_period(1, "hour")
    run.call("admit", 1)
    assert used(run, "hour", "sliding_log", meter="tokens") == 12


@pytest.mark.parametrize("lost", [False, True])
@pytest.mark.parametrize("algorithm", ["fixed_window", "sliding_window", "token_bucket"])
def test_a_new_amount_does_not_date_a_buckets_use_today(run, algorithm, lost):
    begin(run, [(120, "month", "token_bucket")], [(10, "day", algorithm)])
    run.call("admit", 100)
    run.wait(9 * DAY)
    run.grant_override(200, HOUR)
    run.call("admit", 1)
    run.wait(20)
    if lost:
        run.empty_redis()
    run.change_plan(0)
    run.call("admit", 1)
    run.periodic_run(1)
    assert used(run, "day", algorithm) == 2


def test_the_copy_of_a_replaced_log_knows_when_its_slices_began(run):
    run.begin((25, "day", "sliding_log"), (25, "minute", "leaky_bucket"))
    run.charge(1, retried=False)
    run.edit_period(1, "minute")
    run.wait(60)
    run.charge(4, retried=False)
    run.periodic_run(1)
    run.change_plan(0)
    assert used(run, "minute", "leaky_bucket", meter="tokens") == 4


def test_a_run_during_an_outage_keeps_what_redis_is_owed(run):
    begin(run, [(10, "hour", "fixed_window")], [(25, "week", "fixed_window")])
    run.wait(9 * DAY)
    run.change_plan(0)
    run.begin_a_slow_call(7)
    run.freeze_redis("settle", 1)
    run.call("middleware", 2)
    run.set_time_zone("America/New_York")
    run.edit_algorithm(0, "token_bucket")
    run.periodic_run(1)
    run.start_redis()
    assert used(run, "week", "token_bucket") == 9


def test_a_restored_bucket_drains_at_a_raised_rate_only_from_its_last_charge(run):
    begin(run, [(4, "month", "token_bucket")], [(120, "month", "token_bucket")])
    run.call("admit", 1)
    run.wait(DAY)
    run.call("admit", 2)
    run.empty_redis()
    run.edit_amount(0, 120)
    run.call("admit", 2)
    assert used(run, "month", "token_bucket") == 5


@pytest.mark.parametrize("algorithm", ["sliding_window", "sliding_log"])
@pytest.mark.parametrize("loss", ["none", "after a run", "before any run"])
def test_a_spent_window_stays_spent_by_a_new_algorithm_that_serves_no_call(run, algorithm, loss):
    begin(run, [(10, "day", "fixed_window")], [(10, "day", "fixed_window")])
    run.call("admit", 10)
    run.edit_algorithm(0, algorithm)
    run.wait(7 * HOUR)  # past midnight
    if loss != "before any run":
        run.periodic_run(1)
    if loss != "none":
        run.empty_redis()
    assert used(run, "day", algorithm) == 10


def test_a_restore_gives_a_month_the_day_that_ended_with_only_refusals(run):
    begin(run, [(10, "day", "fixed_window")], [(10, "day", "fixed_window")])
    run.call("admit", 10)
    run.edit_period(0, "month")
    run.call("admit", 1)
    run.wait(7 * HOUR)
    run.empty_redis()
    assert used(run, "month", "fixed_window") == 10
