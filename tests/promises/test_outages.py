"""Outages that last, come again or overlap an edit. The ledger checks each step."""

from unittest import mock

import pytest

from ratelimits import limiter
from ratelimits.engine.store import store
from tests.promises.ledger import DAY, HOUR, MINUTE
from tests.promises.machine import STARTS
from tests.promises.site import SERVED

DAILY = (10, "day", "fixed_window")
TOKENS = 1  # the place of that limit in a plan


@pytest.mark.parametrize("algorithm", ["sliding_window", "sliding_log"])
def test_a_sliding_share_frees_each_charge_when_the_quota_would(run, algorithm):
    run.begin((10, "day", algorithm))
    run.charge(10, retried=False)
    run.wait(7 * HOUR)
    run.stop_redis("as it was")
    run.reserve(1)
    run.wait(21 * HOUR)
    run.reserve(8)


def test_a_refusal_of_much_does_not_stand_for_a_little(run):
    run.begin((10, "hour", "token_bucket"))
    run.reserve(10)
    run.reserve(7)
    run.stop_redis("as it was")
    run.wait(25 * MINUTE)
    run.reserve(2)


@pytest.mark.parametrize("algorithm", ["sliding_window", "sliding_log"])
@pytest.mark.parametrize("last", [2, 7], ids=["spent the last", "was refused"])
def test_a_sliding_limit_refuses_only_until_its_oldest_charge_frees(run, algorithm, last):
    run.begin((10, "hour", algorithm))
    run.reserve(2)
    run.wait(25 * MINUTE)
    run.reserve(6)
    run.reserve(last)
    run.stop_redis("as it was")
    run.wait(40 * MINUTE)
    run.reserve(3 if last == 7 else 2)


def test_a_second_outage_shares_out_what_is_left_by_then(run):
    run.begin((25, "month", "sliding_log"))
    run.freeze_redis("admit", 1)
    run.start_redis()
    run.reserve(25)
    run.freeze_redis("middleware", 5)


def test_a_share_follows_a_time_zone_that_is_changed_back(run):
    run.open_an_account(STARTS[0], [([DAILY], DAILY)] * 2, "Asia/Kathmandu", "day")
    run.stop_redis("from an old dump")
    run.charge_images(1)
    run.set_time_zone("America/New_York")
    run.restart()
    run.call("admit", 2)
    run.set_time_zone("Asia/Kathmandu")
    run.wait_for_the_end_of("day", early=False)
    run.reserve_and_settle_images(5, unused=3)


def test_a_short_month_is_billed_by_its_share_of_a_new_amount(run):
    run.begin(DAILY, zone="Asia/Kathmandu")
    run.charge_images(6)
    run.wait_for_the_end_of("month", early=True)
    run.set_time_zone("Pacific/Kiritimati")
    run.grant_override(200, 2 * DAY)
    run.wait(HOUR)
    run.periodic_run(1)
    run.grant_override(50, 2 * DAY)
    run.charge_images(3)
    run.periodic_run(1)


def test_a_replaced_quota_has_the_call_that_a_frozen_redis_refused(run):
    both = [(120, "minute", "fixed_window"), (120, "day", "sliding_window")]
    short = [(120, "minute", "sliding_window")]
    run.open_an_account(STARTS[0], [(both, DAILY), (short, DAILY)], "UTC", "day")
    run.call("admit", 120)
    run.change_plan(after=0)
    run.freeze_redis("middleware", 2)
    run.change_plan(after=0)
    run.start_redis()


def test_a_replaced_bucket_that_held_only_an_estimate_has_what_an_outage_served(run):
    run.begin((120, "day", "leaky_bucket"))
    run.reserve(120)
    run.empty_redis()
    run.stop_redis("as it was")
    run.edit_period(TOKENS, "month")
    run.charge(5, retried=False)
    run.wait(7 * HOUR)
    run.start_redis()
    run.edit_period(TOKENS, "day")
    run.reserve(7)


def test_a_quota_is_restored_by_the_algorithm_of_its_new_plan(run):
    run.begin((120, "day", "leaky_bucket"), (10, "day", "sliding_window"))
    run.charge(120, retried=False)
    run.change_plan(after=0)
    run.wait(25 * MINUTE)
    run.stop_redis("from an old dump")
    run.start_redis()


def test_a_restore_of_nothing_does_not_keep_a_quota_from_taking_over(run):
    daily, monthly = [(120, "day", "token_bucket")], [(25, "month", "sliding_log")]
    run.open_an_account(STARTS[2], [(daily, DAILY), (monthly, DAILY)], "UTC", "day")
    run.reserve(2)
    run.call("admit", 2)
    run.wait(DAY)
    run.periodic_run(1)
    run.change_plan(after=0)
    run.call("throttle", 3)
    run.empty_redis()
    run.change_plan(after=0)


def test_a_log_is_compared_with_the_bucket_that_a_restore_left(run):
    run.begin((4, "day", "leaky_bucket"), (120, "day", "sliding_log"))
    run.charge(4, retried=False)
    run.change_plan(after=0)
    run.wait(7 * HOUR)


def test_a_new_limit_takes_the_latest_of_two_equal_counts(run):
    short = [(4, "minute", "sliding_window")]
    quotas = [(120, "month", "fixed_window"), (10, "day", "token_bucket")]
    run.open_an_account(STARTS[0], [(quotas, DAILY), (short, DAILY)], "UTC", "day")
    run.wait_for_the_end_of("hour", early=True)
    run.call("throttle", 1)
    run.change_plan(after=0)
    run.wait(1)


def test_a_bucket_keeps_part_of_a_unit_through_another_algorithm(run):
    bucket, log = [(4, "month", "leaky_bucket")], [(120, "month", "sliding_log")]
    run.open_an_account(STARTS[1], [(bucket, DAILY), (log, DAILY)], "Europe/Paris", "day")
    run.freeze_redis("admit", 3)
    run.change_plan(after=0)
    run.wait_for_the_end_of("month", early=False)
    run.call("admit", 2)
    run.change_plan(after=0)
    run.wait_for_the_end_of("month", early=False)
    run.call("admit", 1)


def test_a_refusal_of_much_overage_does_not_stand_for_what_is_left_of_it(run):
    run.begin(DAILY, sold_by="day")
    run.edit_overage(4)
    run.charge_images(8)
    run.reserve_and_settle_images(2, unused=0)
    run.stop_redis("as it was")
    run.reserve_and_settle_images(1, unused=0)


def test_a_new_rate_rounds_no_part_of_a_unit_into_a_bucket(run):
    run.begin((10, "day", "token_bucket"))
    run.charge(2, retried=False)
    run.wait(2 * HOUR)
    run.grant_override(200, 2 * DAY)
    run.charge(2, retried=False)
    run.stop_or_start_sql()  # so that Redis is compared with the ledger only when it has drained
    run.wait(HOUR)
    run.stop_or_start_sql()
    run.periodic_run(1)


def test_a_bucket_refuses_a_unit_only_until_one_has_drained(run):
    run.begin((10, "hour", "token_bucket"))
    run.reserve(10)
    run.wait(350)
    run.reserve(7)
    run.stop_redis("as it was")
    run.wait(20)
    run.reserve(1)


@pytest.mark.parametrize("algorithm", ["fixed_window", "sliding_log", "token_bucket"])
def test_a_quota_that_opened_in_an_empty_redis_takes_over_what_is_restored(run, algorithm):
    run.begin((25, "day", "token_bucket"), (10, "month", algorithm))
    run.charge(4, retried=False)
    run.change_plan(after=HOUR)
    run.stop_or_start_sql()
    run.empty_redis()
    run.wait(HOUR)
    run.call("admit", 1)
    run.stop_or_start_sql()
    assert run.machine.site.usage(run.machine.account)["tokens", "month", algorithm] >= 3


def test_a_day_that_an_outage_opened_keeps_its_end_in_a_new_time_zone(run):
    run.begin(DAILY, zone="Europe/Paris", sold_by="day")
    run.freeze_redis("reserve", 3)
    run.reserve_and_settle_images(2, unused=1)
    run.set_time_zone("UTC")
    run.charge_images(1)
    run.wait_for_the_end_of("hour", early=True)
    run.start_redis()
    run.wait_for_the_end_of("hour", early=False)


def test_a_bucket_takes_over_the_part_of_a_unit_that_has_drained(run):
    run.begin((10, "month", "token_bucket"))
    run.wait(DAY)
    run.charge(3, retried=True)
    run.edit_algorithm(TOKENS, "leaky_bucket")
    run.call("admit", 1)
    run.wait(9 * DAY)


def test_no_short_limit_gets_an_estimate_of_an_outage_from_a_replaced_quota(run):
    hourly = ([(25, "hour", "fixed_window")], (120, "hour", "token_bucket"))
    monthly = ([(4, "month", "token_bucket")], (120, "month", "leaky_bucket"))
    run.open_an_account(STARTS[2], [hourly, monthly], "UTC", "month")
    run.call("admit", 1)
    run.change_plan(after=0)
    run.freeze_redis("middleware", 6)
    run.change_plan(after=0)
    run.restart()
    run.wait_for_the_end_of("hour", early=True)
    run.reserve(120)
    run.start_redis()
    run.settle(5, retried=False)


def test_raising_a_share_does_not_make_its_use_look_recent(run):
    run.begin((4, "minute", "token_bucket"), (4, "day", "token_bucket"))
    run.change_plan(after=0)
    run.stop_redis("as it was")
    run.charge(2, retried=True)
    run.edit_amount(TOKENS, 10)
    run.charge(5, retried=False)
    run.change_plan(after=0)
    run.wait(7 * HOUR)
    assert limiter.admit(run.machine.account)


def test_a_quota_that_was_left_before_the_periodic_run_has_its_ledger(run):
    run.begin((25, "day", "fixed_window"), (10, "month", "sliding_window"))
    run.charge(7, retried=False)
    for _ in range(2):
        run.wait(1)
        run.change_plan(after=0)
    run.wait_for_the_end_of("day", early=False)
    run.stop_redis("as it was")
    run.charge(5, retried=False)
    run.change_plan(after=0)
    run.start_redis()


def test_an_outage_forgets_what_redis_said_before_a_refund(run):
    run.begin(DAILY)
    run.reserve(10)
    run.stop_redis("from an old dump")
    run.settle(6, retried=False)
    run.start_redis()
    run.stop_redis("from an old dump")
    run.call("admit", 1)


def test_a_charge_opens_its_day_before_a_time_zone_that_is_set_at_that_instant(run):
    run.begin((25, "day", "fixed_window"), zone="Pacific/Kiritimati")
    run.stop_redis("from an old dump")
    run.charge(5, retried=True)
    run.set_time_zone("UTC")
    run.restart()
    run.wait(DAY)
    run.reserve("one too many")


def test_a_call_to_an_empty_redis_does_not_move_the_end_of_a_day_that_sql_has(run):
    run.begin((25, "day", "fixed_window"), zone="Pacific/Kiritimati")
    run.stop_redis("from an old dump")
    run.charge(5, retried=False)
    run.set_time_zone("UTC")
    run.stop_or_start_sql()
    run.start_redis()
    run.charge(5, retried=False)
    run.stop_or_start_sql()
    run.wait(DAY)
    run.reserve("one too many")


def test_a_key_that_was_just_edited_is_known_when_sql_then_fails(run):
    machine = run.machine
    run.begin(DAILY)
    run.restart()
    run.call("middleware", 1)
    run.stop_or_start_sql()
    assert machine.site.call("middleware", machine.account, machine.secret, 1) == SERVED


def test_a_quota_that_was_a_bucket_for_a_moment_of_an_outage_keeps_what_that_drained(run):
    run.begin((25, "day", "sliding_log"))
    run.reserve(1)
    run.wait(HOUR)
    run.freeze_redis("reserve", 6)
    run.edit_algorithm(TOKENS, "leaky_bucket")
    run.charge(1, retried=False)
    run.edit_algorithm(TOKENS, "sliding_log")
    run.start_redis()


def test_a_faster_bucket_takes_over_what_a_slow_one_held_at_its_last_charge(run):
    run.begin((25, "month", "token_bucket"))
    run.charge(4, retried=False)
    run.grant_override(200, 2 * DAY)
    run.wait(7 * HOUR)
    run.charge(6, retried=False)
    run.edit_period(TOKENS, "day")
    run.charge(4, retried=False)
    run.empty_redis()


def test_a_replaced_quota_is_given_an_estimate_from_an_outage(run):
    run.begin((120, "month", "sliding_window"), other=(25, "day", "fixed_window"))
    run.charge(3, retried=False)
    run.change_plan(DAY)
    run.stop_redis("from an old dump")
    run.wait(DAY)
    run.reserve("all that is left")
    run.start_redis()
    run.change_plan(0)


def test_a_share_forgets_an_estimate_that_was_settled_between_two_outages(run):
    run.begin((120, "month", "sliding_window"))
    run.stop_redis("as it was")
    run.reserve("all that is left")
    run.set_time_zone("Asia/Kathmandu")
    run.reserve("one too many")
    run.start_redis()
    run.settle(3, retried=False)
    run.stop_redis("as it was")
    run.reserve(1)


def test_old_units_that_are_restored_do_not_pass_for_the_last_hours(run):
    run.begin((120, "month", "fixed_window"), other=(4, "hour", "sliding_window"))
    run.stop_redis("as it was")
    run.reserve(7)
    run.wait(9 * DAY)
    run.charge(2, retried=False)
    run.periodic_run(1)
    run.start_redis()
    run.change_plan(0)


def test_a_restored_log_that_was_replaced_long_ago_does_not_fill_a_short_limit(run):
    run.begin((25, "month", "sliding_log"), other=(10, "hour", "sliding_window"))
    run.charge(20, retried=False)
    run.change_plan(0)
    run.wait(9 * DAY)
    run.charge(2, retried=False)
    run.empty_redis()
    assert limiter.reserve(run.machine.account, 8, meter="tokens")


def test_a_refusal_does_not_stand_in_an_outage_once_another_process_has_refunded(run):
    run.begin((25, "month", "sliding_window"))
    run.reserve(25)
    run.reserve(2)
    with mock.patch.object(store().refusals, "forget"):
        run.settle(2, retried=False)
    run.stop_redis("as it was")
    run.reserve(23)


def test_a_share_forgets_a_settled_estimate_even_if_sql_is_down_in_the_second_outage(run):
    run.begin((25, "month", "sliding_log"))
    run.stop_redis("as it was")
    run.reserve("all that is left")
    run.start_redis()
    run.settle(8, retried=False)
    run.stop_or_start_sql()
    run.stop_redis("as it was")
    run.reserve(2)


def test_taking_back_a_call_that_timed_out_leaves_a_replaced_quota_whole(run):
    run.open_an_account(STARTS[2], [([(4, "month", "fixed_window")], DAILY)] * 2, "UTC", "month")
    run.call("admit", 2)
    run.edit_period(0, "minute")
    run.lose_redis_under_traffic("emptied", "call")
    run.freeze_redis("admit", 1)
    run.start_redis()
    run.edit_period(0, "month")
    run.call("admit", 1)


def test_a_window_opened_in_an_empty_redis_takes_no_share_of_the_restored_one(run):
    plan = [(25, "month", "sliding_window")], (25, "month", "sliding_window")
    run.open_an_account(STARTS[4], [plan] * 2, "Pacific/Kiritimati", "day")
    run.charge_images(2)
    run.stop_redis("from an old dump")
    run.call("gateway", 1)
    run.wait(HOUR)
    run.set_time_zone("Europe/Paris")
    run.stop_or_start_sql()
    run.start_redis()
    run.wait_for_the_end_of("day", early=True)
    run.call("middleware", 1)
    run.stop_or_start_sql()
    run.reserve_and_settle_images("all that is left", unused=0)


def test_a_count_that_equals_its_ledger_by_chance_is_not_taken_to_be_restored(run):
    run.begin((4, "day", "leaky_bucket"))
    run.lose_redis_under_traffic("rolled back", "reserve")


def test_an_ended_quota_that_returns_by_another_algorithm_takes_over_in_sql_too(run):
    plans = [([(25, "month", "fixed_window")], DAILY), ([(120, "hour", "sliding_window")], DAILY)]
    run.open_an_account(STARTS[3], plans, "America/New_York", "month")
    run.call("admit", 3)
    run.change_plan(0)
    run.edit_period(0, "day")
    run.set_time_zone("Asia/Kathmandu")
    run.wait(9 * DAY)
    run.call("admit", 120)
    run.edit_period(0, "month")
    run.empty_redis()
    run.set_billing_day(29)
    run.empty_redis()


def test_an_estimate_that_a_dump_brings_back_while_sql_is_down_ends_when_it_returns(run):
    run.begin(DAILY)
    run.reserve(7)
    run.back_up_redis()
    run.settle(1, retried=False)
    run.stop_or_start_sql()
    run.stop_redis("from an old dump")
    run.start_redis()
    run.stop_or_start_sql()
    run.reserve(9)


def test_a_short_limit_that_took_over_from_a_share_gets_its_refunds(run):
    run.begin((25, "month", "sliding_window"), (120, "hour", "token_bucket"))
    run.stop_redis("as it was")
    run.reserve("one too many")
    run.start_redis()
    run.reserve(25)
    run.change_plan(after=0)
    run.reserve(95)
    run.stop_redis("as it was")
    run.settle(6, retried=False)
    assert limiter.reserve(run.machine.account, 19, meter="tokens")
