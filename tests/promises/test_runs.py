"""Runs of the state machine that have failed, each cut to the steps that it needs."""

from tests.promises.ledger import HOUR
from tests.promises.machine import STARTS


def test_a_quota_that_returns_to_an_algorithm_has_what_an_outage_served(run):
    first = ([(10, "minute", "token_bucket")], (10, "day", "sliding_log"))
    second = (
        [(4, "day", "sliding_window"), (25, "minute", "token_bucket")],
        (120, "day", "token_bucket"),
    )
    run.open_an_account(STARTS[2], [first, second], "Europe/Paris", "day")
    run.edit_algorithm(algorithm="sliding_window", which=1)
    run.freeze_redis(during="decorator", size=2)
    run.edit_algorithm(algorithm="sliding_log", which=1)
    run.charge(retried=True, tokens=1)
    run.start_redis()
    run.edit_algorithm(algorithm="sliding_window", which=1)
    run.call(adapter="throttle", size=3)
    run.periodic_run(times=1)


def test_what_an_outage_served_is_charged_at_its_own_time(run):
    first = (
        [(10, "day", "fixed_window"), (25, "month", "fixed_window")],
        (10, "day", "token_bucket"),
    )
    second = ([(120, "hour", "sliding_window")], (25, "hour", "sliding_log"))
    run.open_an_account(STARTS[1], [first, second], "America/New_York", "month")
    run.stop_or_start_sql()
    run.stop_redis(comes_back="from an old dump")
    run.stop_or_start_sql()
    run.call_for_one_too_many(adapter="gateway")
    run.stop_or_start_sql()
    run.stop_or_start_sql()
    run.wait_for_the_end_of(early=True, period="hour")
    run.stop_or_start_sql()
    run.wait_for_the_end_of(early=True, period="month")
    run.stop_or_start_sql()
    run.start_redis()
    run.change_plan(after=0)
    run.periodic_run(times=1)


def test_a_quota_that_returns_to_an_algorithm_has_its_restored_reservations(run):
    first = ([(120, "minute", "sliding_log")], (25, "month", "token_bucket"))
    second = ([(10, "month", "leaky_bucket")], (4, "month", "sliding_log"))
    run.open_an_account(STARTS[3], [first, second], "America/New_York", "month")
    run.change_plan(after=3600)
    run.freeze_redis(during="reserve", size=1)
    run.wait_for_the_end_of(early=True, period="day")
    run.reserve(size=1)
    run.start_redis()
    run.change_plan(after=0)
    run.periodic_run(times=1)


def test_a_reservation_from_under_an_override_takes_no_bucket_back_to_that_rate(run):
    first = (
        [(25, "day", "token_bucket"), (10, "month", "leaky_bucket")],
        (120, "month", "token_bucket"),
    )
    second = ([(120, "day", "leaky_bucket")], (4, "minute", "sliding_window"))
    run.open_an_account(STARTS[1], [first, second], "Pacific/Kiritimati", "day")
    run.grant_override(percent=50, seconds=3600)
    run.reserve(size=1)
    run.wait_for_the_end_of(early=False, period="month")
    run.charge(retried=True, tokens=3)
    run.empty_redis()
    run.periodic_run(times=1)


def test_a_change_of_algorithm_that_is_undone_in_an_outage_loses_nothing(run):
    first = ([(10, "hour", "fixed_window")], (120, "month", "sliding_log"))
    second = (
        [(10, "month", "leaky_bucket"), (25, "day", "fixed_window")],
        (4, "month", "leaky_bucket"),
    )
    run.open_an_account(STARTS[4], [first, second], "Asia/Kathmandu", "day")
    run.charge(retried=True, tokens=1)
    run.change_plan(after=0)
    run.stop_redis(comes_back="as it was")
    run.charge_images(images=4)
    run.charge(retried=False, tokens=2)
    run.change_plan(after=0)
    run.start_redis()
    run.periodic_run(times=1)


def test_a_reservation_under_a_larger_amount_does_not_stop_the_periodic_run(run):
    first = ([(120, "hour", "token_bucket")], (10, "month", "token_bucket"))
    second = (
        [(25, "day", "leaky_bucket"), (120, "minute", "token_bucket")],
        (4, "month", "fixed_window"),
    )
    run.open_an_account(STARTS[3], [first, second], "Asia/Kathmandu", "month")
    run.change_plan(after=0)
    run.freeze_redis(during="reserve", size=1)
    run.set_time_zone(zone="America/New_York")
    run.edit_amount(amount=120, which=2)
    run.reserve(size=2)
    run.stop_or_start_sql()
    run.wait(seconds=86400)
    run.start_redis()
    run.settle(retried=False, tokens=4)
    run.stop_or_start_sql()
    run.wait(seconds=777600)
    run.empty_redis()
    run.periodic_run(times=1)


def test_a_refund_that_a_stopped_process_left_is_not_taken_off_a_rebuilt_quota(run):
    first = (
        [(25, "hour", "sliding_window"), (10, "month", "leaky_bucket")],
        (120, "month", "sliding_log"),
    )
    second = ([(4, "day", "fixed_window")], (120, "month", "sliding_log"))
    run.open_an_account(STARTS[4], [first, second], "Pacific/Kiritimati", "day")
    run.charge(retried=False, tokens=5)
    run.wait_for_the_end_of(early=False, period="day")
    run.stop_or_start_sql()
    run.reserve(size=7)
    run.stop_or_start_sql()
    run.freeze_redis(during="admit", size=6)
    run.settle(retried=True, tokens=3)
    run.restart()
    run.start_redis()
    run.periodic_run(times=1)


def test_usage_is_on_a_statement_before_it_is_pruned(run):
    first = (
        [(25, "month", "fixed_window"), (10, "day", "leaky_bucket")],
        (4, "minute", "sliding_window"),
    )
    second = ([(25, "hour", "fixed_window")], (10, "hour", "sliding_log"))
    run.open_an_account(STARTS[2], [first, second], "Europe/Paris", "month")
    run.wait_for_the_end_of(early=False, period="month")
    run.charge(retried=True, tokens=6)
    run.wait_for_the_end_of(early=False, period="month")
    run.wait_for_the_end_of(early=True, period="month")
    run.wait(seconds=86400)
    run.wait_for_the_end_of(early=True, period="month")
    run.set_billing_day(day=29)
    run.wait_for_the_end_of(early=True, period="month")
    run.periodic_run(times=1)


def test_a_restored_window_takes_back_an_estimate_from_before_its_new_calendar(run):
    first = (
        [(10, "day", "sliding_window"), (10, "minute", "sliding_log")],
        (25, "day", "fixed_window"),
    )
    second = (
        [(25, "month", "leaky_bucket"), (25, "day", "sliding_log")],
        (25, "day", "fixed_window"),
    )
    run.open_an_account(STARTS[4], [first, second], "UTC", "day")
    run.stop_redis(comes_back="from an old dump")
    run.charge(retried=False, tokens=1)
    run.wait_for_the_end_of(early=False, period="hour")
    run.set_time_zone(zone="Europe/Paris")
    run.wait_for_the_end_of(early=True, period="hour")
    run.reserve(size="all that is left")
    run.start_redis()
    run.settle(retried=False, tokens=0)
    run.periodic_run(times=1)


def test_a_share_is_read_again_when_its_quota_gets_other_terms(run):
    first = (
        [(25, "hour", "sliding_log"), (10, "minute", "sliding_window")],
        (4, "minute", "token_bucket"),
    )
    second = (
        [(4, "month", "leaky_bucket"), (4, "minute", "sliding_window")],
        (4, "minute", "fixed_window"),
    )
    run.open_an_account(STARTS[3], [first, second], "Pacific/Kiritimati", "month")
    run.stop_redis(comes_back="from an old dump")
    run.edit_overage(overage=None)
    run.reserve_and_settle_images(size="one too many", unused=1)
    run.set_time_zone(zone="Europe/Paris")
    run.set_billing_day(day=31)
    run.restart()
    run.wait(seconds=86400)
    run.reserve_and_settle_images(size="one too many", unused=1)
    run.change_plan(after=3600)
    run.wait(seconds=3600)
    run.reserve_and_settle_images(size="all that is left", unused=1)
    run.periodic_run(times=1)


def test_a_sliding_quota_gets_what_it_lacks_at_the_time_that_it_was_spent(run):
    first = ([(4, "hour", "fixed_window")], (120, "day", "sliding_window"))
    second = ([(25, "hour", "token_bucket")], (10, "minute", "sliding_window"))
    run.open_an_account(STARTS[4], [first, second], "UTC", "day")
    run.reserve(size=3)
    run.wait(seconds=1500)
    run.stop_redis(comes_back="as it was")
    run.wait(seconds=1500)
    run.settle(retried=False, tokens=6)
    run.edit_algorithm(algorithm="leaky_bucket", which=1)
    run.start_redis()
    run.reserve(size=2)
    run.periodic_run(times=1)


def test_the_share_of_a_replaced_quota_does_not_replace_its_heir(run):
    first = ([(120, "minute", "sliding_log")], (25, "day", "leaky_bucket"))
    second = ([(120, "day", "leaky_bucket")], (120, "hour", "leaky_bucket"))
    run.open_an_account(STARTS[4], [first, second], "UTC", "month")
    run.freeze_redis(during="throttle", size=6)
    run.wait_for_the_end_of(early=False, period="month")
    run.edit_period(period="month", which=1)
    run.edit_amount(amount=10, which=1)
    run.charge(retried=False, tokens=6)
    run.charge(retried=True, tokens=4)
    run.edit_period(period="day", which=1)
    run.charge(retried=True, tokens=3)
    run.wait_for_the_end_of(early=True, period="month")
    run.call(adapter="gateway", size=3)
    run.periodic_run(times=1)


def test_a_rebuilt_quota_keeps_the_reservations_made_since_the_loss(run):
    first = ([(25, "day", "leaky_bucket")], (10, "month", "sliding_log"))
    second = ([(10, "day", "fixed_window")], (10, "month", "sliding_window"))
    run.open_an_account(STARTS[3], [first, second], "Pacific/Kiritimati", "month")
    run.reserve(size=7)
    run.wait_for_the_end_of(early=True, period="day")
    run.reserve(size="all that is left")
    run.wait_for_the_end_of(early=True, period="minute")
    run.periodic_run(times=1)


def test_charges_keep_their_order_when_a_plan_comes_back_within_one_batch(run):
    run.begin((10, "day", "fixed_window"))
    run.grant_override(200, HOUR)
    for _ in range(2):
        run.charge_images(5)
        run.change_plan(0)
    run.charge_images(5)
    run.periodic_run(1)


def test_a_keyed_charge_stays_ahead_of_an_edit_in_the_same_millisecond(run):
    run.begin((25, "day", "fixed_window"))
    run.wait_for_the_end_of("day", early=True)
    run.charge(5, retried=True)
    run.edit_algorithm(1, "sliding_log")
    run.reserve(1)
    run.empty_redis()


def test_a_log_that_was_a_fixed_window_for_a_while_keeps_last_months_use(run):
    run.begin((120, "month", "sliding_log"), other=(10, "month", "fixed_window"))
    run.charge(4, retried=False)
    run.wait_for_the_end_of("month", early=False)
    run.change_plan(0)
    run.periodic_run(1)
    run.change_plan(0)
    run.empty_redis()


def test_a_daily_quota_is_restored_with_what_a_sliding_month_counted_since_midnight(run):
    start, day = STARTS[4], (25, "day", "fixed_window")
    plans = [([day], (25, "month", "sliding_window")), ([day], day)]
    run.open_an_account(start, plans, "Pacific/Kiritimati", "day")
    run.wait(7 * HOUR)
    run.charge(6, retried=False)
    run.wait_for_the_end_of("day", early=False)
    run.charge(1, retried=False)
    run.change_plan(0)
    run.empty_redis()
