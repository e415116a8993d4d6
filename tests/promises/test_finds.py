"""What the state machine has found, each in its shortest form.

The `run` fixture checks the promises after every step, so a test that uses it may need no assert.
"""

from unittest import mock

import pytest

from ratelimits import limiter, runtime
from ratelimits.engine.backends.server import Server
from ratelimits.engine.outage.fallback import Fallback
from ratelimits.models import Endpoint, Hold, Quota
from ratelimits.reporting import periodic
from ratelimits.reporting.usage import collection
from ratelimits.reporting.usage.tallies import tallies
from tests.promises.ledger import DAY, HOUR, Limit
from tests.promises.machine import STARTS, moment
from tests.promises.site import LIMITED, RECOVERY, Site
from tests.support.policy import keyed_client, make_account, make_plan


@pytest.fixture
def site(redis):
    """At 21:00 UTC on 30 January."""
    with Site(redis, STARTS[0]) as running:
        yield running


def assert_left(account, units):
    assert not limiter.admit(account, cost=units + 1)
    assert limiter.admit(account, cost=units)


def test_redis_is_emptied_just_after_a_process_has_served_its_first_call(site):
    account = make_account(make_plan("10/day"))
    assert limiter.admit(account, cost=3)
    site.wait(0.125)  # its batch has gone to Redis, which it has not yet looked at
    site.redis.client.flushall()
    site.wait(RECOVERY)
    assert_left(account, 7)


@pytest.mark.parametrize("calls", [0, 1])
def test_a_short_day_is_restored_as_short_and_not_as_spent(site, calls):
    account = make_account(make_plan("24/day"), time_zone="Europe/Paris")
    assert limiter.admit(account)
    account.time_zone = "Atlantic/Azores"  # whose day ends two hours later
    account.save()
    periodic.run()
    site.wait(2.5 * HOUR)
    assert all(limiter.admit(account) for _ in range(calls))
    site.redis.client.flushall()
    site.wait(RECOVERY)
    assert [(quota.amount, quota.used) for quota in account.usage()] == [(2, calls)]


@pytest.mark.parametrize("monthly", ["10/month", {"rate": "10/month", "burst": 10}])
@pytest.mark.parametrize("spent", ["before the outage", "in it"])
def test_a_change_of_plan_while_redis_is_down_opens_no_new_quota(site, spent, monthly):
    account = make_account(make_plan("10/day"))
    if spent == "in it":
        site.stop_redis()
    assert limiter.admit(account, cost=7)
    if spent == "before the outage":
        periodic.run()
        site.stop_redis()
    account.change_plan(make_plan(monthly, slug="monthly"))
    assert_left(account, 3)


@pytest.mark.parametrize("algorithm", ["sliding_window", "sliding_log"])
def test_what_an_outage_served_stops_counting_a_period_after_it_was_served(site, algorithm):
    account = make_account(make_plan({"rate": "10/day", "algorithm": algorithm}))
    rate = limiter.Rate.parse("10/day", algorithm=algorithm)
    site.stop_redis()
    assert limiter.admit(account, cost=7) and limiter.hit("sms", rate, cost=7)
    site.wait(7 * HOUR)
    site.start_redis()
    site.wait(16.9 * HOUR)
    assert not limiter.admit(account, cost=4) and not limiter.hit("sms", rate, cost=4)
    site.wait(0.5 * HOUR)
    assert limiter.admit(account, cost=10) and limiter.hit("sms", rate, cost=10)


def test_an_estimate_that_redis_held_is_not_given_back_to_an_outages_share(site):
    account = make_account(make_plan("10/hour"))
    reservation = limiter.reserve(account, 7)
    site.stop_redis()
    assert limiter.admit(account, cost=6)
    reservation.settle(0)
    assert_left(account, 4)


def test_a_statement_from_before_any_usage_holds_the_time_that_was_asked_for(site):
    account = make_account(make_plan("10/month"), time_zone="Pacific/Kiritimati")
    account.time_zone = "Europe/Paris"
    account.save()
    site.wait(70 * DAY)
    at = moment(STARTS[0])
    first = account.statement(at)
    assert first.starts_at <= at < first.ends_at == account.statement(first.ends_at).starts_at


def test_a_new_limit_takes_over_from_each_one_that_it_replaces(site):
    daily = {"rate": "10/day", "algorithm": "sliding_log"}
    account = make_account(make_plan(daily))
    assert limiter.admit(account, cost=7)
    account.change_plan(make_plan(daily, "50/hour", slug="hourly"))  # which starts from zero
    assert limiter.admit(account)
    account.change_plan(make_plan("10/minute", slug="by-the-minute"))
    assert_left(account, 2)


@pytest.mark.parametrize("loss", ["emptied before", "emptied after", "stopped"])
def test_what_a_day_takes_over_from_a_month_outlives_redis(site, loss):
    account = make_account(make_plan("100/month"), time_zone="Asia/Kathmandu", billing_day=15)
    for units in (20, 20, 20):
        assert limiter.admit(account, cost=units)
        site.wait(DAY)
    assert limiter.admit(account, cost=6)
    periodic.run()
    if loss == "stopped":
        site.stop_redis()
    elif loss == "emptied before":
        site.redis.client.flushall()
    site.wait(RECOVERY)
    account.change_plan(make_plan("10/day", slug="daily"))
    assert limiter.admit(account)
    if loss == "emptied after":
        site.redis.client.flushall()
        site.wait(RECOVERY)
    assert_left(account, 3)


def test_a_failure_that_is_over_before_the_next_look_is_made_good(site):
    account = make_account(make_plan("10/day"))
    assert limiter.admit(account)
    periodic.run()
    site.wait(20)
    site.back_up_redis()
    site.stop_redis()
    limiter.charge(account, 6)
    site.start_redis()
    site.wait(RECOVERY)
    assert_left(account, 3)


def test_a_batch_that_reaches_redis_after_a_long_outage_is_not_billed_again(site):
    account = make_account(make_plan("10/month"))
    limiter.charge(account, 3)
    site.freeze_redis()
    site.wait(8 * DAY)
    periodic.run()
    site.wait(8 * DAY)
    periodic.run()
    site.start_redis()
    site.wait(RECOVERY)
    periodic.run()
    periods = [account.statement(moment(at)) for at in (STARTS[0], site.clock.now)]
    assert [statement.lines["cost"].used for statement in periods] == [3, 0]


@pytest.mark.parametrize("loss", ["emptied", "rolled back"])
@pytest.mark.parametrize("adapter", ["admit", "aadmit", "middleware"])
def test_a_first_call_is_refused_a_quota_that_redis_lost_unwatched(site, adapter, loss):
    accounts = [make_account(make_plan("10/day", slug=slug), slug=slug) for slug in "ab"]
    secrets = [keyed_client(account).secret for account in accounts]
    periodic.run()
    site.back_up_redis()
    assert all(limiter.admit(account, cost=10) for account in accounts)
    periodic.run()
    runtime.reset()
    if loss == "emptied":
        site.redis.client.flushall()
    else:
        site.stop_redis()
        site.start_redis()
    for account, secret in zip(accounts, secrets, strict=True):
        assert site.call(adapter, account, secret, 1) == LIMITED


def test_a_bucket_is_not_given_back_an_estimate_that_has_drained(site):
    account = make_account(make_plan({"rate": "10/hour", "burst": 10}))
    reservation = limiter.reserve(account, 7)
    site.wait(HOUR)
    assert limiter.admit(account, cost=8)
    reservation.settle(0)
    assert_left(account, 2)


@pytest.mark.parametrize("short", ["25/minute", {"rate": "25/hour", "burst": 25}])
def test_a_restored_bucket_hands_over_its_use_with_the_time_of_its_last_charge(site, short):
    account = make_account(make_plan({"rate": "25/day", "burst": 25}))
    assert limiter.admit(account, cost=25)
    site.wait(2 * HOUR)
    site.redis.client.flushall()
    site.wait(RECOVERY)
    account.change_plan(make_plan(short, slug="short"))
    assert_left(account, 25)


def test_a_month_takes_over_a_day_that_ended_in_the_outage_that_changed_the_plan(site):
    account = make_account(make_plan("10/day"))
    site.stop_redis()
    assert limiter.admit(account, cost=7)
    account.change_plan(make_plan("10/month", slug="monthly"))
    site.wait(4 * HOUR)
    site.start_redis()
    site.wait(RECOVERY)
    assert_left(account, 3)


def test_an_unused_estimate_goes_back_to_a_credit_that_was_granted_after_overage(site):
    account = make_account(make_plan("5/month"))
    limiter.charge(account, 1)
    account.credits.create(meter="cost", units=1)
    limiter.charge(account, 8)
    account.credits.create(meter="cost", units=5)
    limiter.reserve(account, 5).settle(3)
    assert_left(account, 2)


@pytest.mark.parametrize("rate", ["10/hour", {"rate": "10/day", "algorithm": "sliding_log"}])
def test_an_estimate_that_is_settled_in_an_outage_is_given_back_afterwards(site, rate):
    account = make_account(make_plan(rate))
    site.wait(20)
    reservation = limiter.reserve(account, 7)
    site.back_up_redis()
    site.stop_redis()
    site.wait(20)
    reservation.settle(2)
    site.start_redis()
    site.wait(RECOVERY)
    assert_left(account, 8)


def test_what_an_estimate_did_not_cover_is_charged_to_the_limit_that_replaced_its_own(site):
    account = make_account(make_plan("10/hour"))
    ticket = limiter.reserve(account, 2).ticket
    site.stop_redis()
    account.change_plan(make_plan("10/month", slug="monthly"))
    limiter.settle(ticket, 7)
    assert not limiter.admit(account, cost=6)


def test_use_that_two_earlier_limits_both_counted_is_taken_over_once(site):
    account = make_account(make_plan("10/day"))
    site.stop_redis()
    assert limiter.admit(account, cost=5)
    account.change_plan(make_plan("10/month", slug="monthly"))
    periodic.run()
    site.wait(28 * HOUR)  # into February
    account.change_plan(make_plan({"rate": "10/month", "burst": 10}, slug="bucket"))
    assert limiter.admit(account, cost=5)


def test_an_outage_knows_of_use_that_was_saved_but_not_yet_stored(site):
    account = make_account(make_plan({"rate": "10/month", "algorithm": "sliding_log"}))
    assert limiter.admit(account)
    site.wait(20)
    assert limiter.admit(account, cost=6)
    site.wait(20)
    site.stop_redis()
    site.wait(RECOVERY)
    assert_left(account, 3)


def test_a_process_that_is_killed_as_redis_is_emptied_loses_only_its_last_second(site):
    account = make_account(make_plan("1000/day"))
    assert limiter.admit(account)
    site.wait(20)
    site.wait(20)
    for _ in range(16 * 5):
        assert limiter.admit(account)
        site.wait(1 / 16)
    site.kill()
    site.redis.client.flushall()
    site.wait(RECOVERY)
    assert account.usage()[0].used == account.statement().lines["cost"].used >= 1 + 16 * 4


ALGORITHMS = ["fixed_window", "sliding_window", "sliding_log", "token_bucket"]


@pytest.mark.parametrize("algorithm", ALGORITHMS)
@pytest.mark.parametrize("made", ["before the loss", "before the restore", "in an outage"])
def test_a_reservation_is_restored_and_can_then_be_settled(site, made, algorithm):
    account = make_account(make_plan({"rate": "20/month", "algorithm": algorithm}))
    assert limiter.admit(account, cost=4)
    site.wait(20)
    if made == "in an outage":
        site.back_up_redis()
        site.stop_redis()
    elif made == "before the restore":
        site.redis.client.flushall()
    reservation = limiter.reserve(account, 7)
    if made == "in an outage":
        site.wait(RECOVERY)
        site.start_redis()
    elif made == "before the loss":
        site.redis.client.flushall()
    site.wait(RECOVERY)
    assert account.usage()[0].used == 4 + 7
    reservation.settle(2)
    assert_left(account, 20 - 4 - 2)


def test_a_reservation_that_is_settled_while_it_is_restored_does_not_come_back(site):
    account = make_account(make_plan("20/month"))
    reservation = limiter.reserve(account, 7)
    periodic.run()
    site.redis.client.flushall()
    reservation.settle(2)
    site.clock.advance(0.01)
    collection.collect()  # as another process does, which has yet to hear of that
    assert account.usage()[0].used == 7
    periodic.run()
    assert_left(account, 18)
    assert not Hold.objects.exists()


@pytest.mark.parametrize(("rate", "ends"), [("20/month", Site.kill), ("20/hour", Site.restart)])
def test_an_estimate_comes_back_though_its_process_ends_in_an_outage(site, rate, ends):
    account = make_account(make_plan(rate))
    reservation = limiter.reserve(account, 7)
    periodic.run()
    site.back_up_redis()
    site.stop_redis()
    reservation.settle(2)
    site.wait(1)
    ends(site)
    site.start_redis()
    site.wait(RECOVERY)
    assert_left(account, 18)


@pytest.mark.parametrize("comes_back", ["in the outage", "after it"])
def test_a_quota_counts_what_an_outage_served_under_the_short_limit_that_replaced_it(
    site, comes_back
):
    account = make_account(daily := make_plan("10/day"))
    assert limiter.admit(account, cost=2)
    periodic.run()
    site.back_up_redis()
    site.stop_redis()
    account.change_plan(make_plan("10/minute", slug="by-the-minute"))
    assert limiter.admit(account, cost=5)
    if comes_back == "after it":
        site.start_redis()
        site.wait(RECOVERY)
    account.change_plan(daily)
    assert_left(account, 3)


def test_a_month_that_is_added_in_an_outage_takes_over_from_the_day_that_stays(site):
    account = make_account(make_plan("10/day"))
    site.stop_redis()
    assert limiter.admit(account, cost=3)
    account.change_plan(make_plan("10/day", "10/month", slug="both"))
    site.wait(4 * HOUR)
    site.start_redis()
    site.wait(RECOVERY)
    assert_left(account, 7)


@pytest.mark.parametrize("waits_in", [0, 20], ids=["the process", "SQL"])
def test_a_call_that_times_out_is_held_to_a_quota_that_history_is_behind_on(site, waits_in):
    account = make_account(make_plan({"rate": "10/month", "algorithm": "sliding_log"}))
    assert limiter.admit(account)
    site.wait(20)
    site.wait(20)
    assert limiter.admit(account, cost=6)
    if waits_in:
        site.wait(waits_in)
    site.freeze_redis()
    assert_left(account, 3)


@pytest.mark.parametrize("rate", ["10/day", "10/hour"])
def test_a_call_that_times_out_and_is_refused_is_not_charged_when_redis_wakes(site, rate):
    account = make_account(make_plan(rate))
    Endpoint.objects.create(match="strict", on_outage="refuse")
    assert limiter.admit(account, cost=2)
    site.wait(20)
    site.freeze_redis()
    assert not limiter.admit(account, "strict", cost=5)
    site.wait(RECOVERY)
    site.start_redis()
    site.wait(RECOVERY)
    assert_left(account, 8)


def test_a_settlement_by_a_clock_that_is_behind_takes_no_call_off_the_quota(site):
    account = make_account(make_plan("20/month"))
    periodic.run()
    reservation = limiter.reserve(account, 7)
    site.clock.set(site.clock.now - 1)
    reservation.settle(2)
    tallies().flush()
    assert limiter.admit(account, cost=3)  # which is in no batch yet
    collection.collect()
    assert_left(account, 15)


@pytest.mark.parametrize("reserved", ["before the outage", "in it"])
def test_a_late_settlement_does_not_end_a_day_that_a_month_has_yet_to_take_over(site, reserved):
    account = make_account(make_plan("10/day"))
    if reserved == "in it":
        site.stop_redis()
    reservation = limiter.reserve(account, 5)
    if reserved == "before the outage":
        site.stop_redis()
    limiter.charge(account, 2)
    site.wait(RECOVERY)
    account.change_plan(make_plan("10/month", slug="monthly"))
    site.wait(4 * HOUR)
    reservation.settle(0)
    site.start_redis()
    site.wait(RECOVERY)
    assert_left(account, 8)


def test_what_an_outage_owes_a_quota_is_not_charged_to_the_short_limit_that_replaced_it(site):
    account = make_account(make_plan("10/day"))
    account.change_plan(make_plan("10/minute", slug="short"), at=moment(site.clock.now + HOUR))
    site.stop_redis()
    assert limiter.admit(account, cost=4)
    site.wait(2 * HOUR)
    site.start_redis()
    with mock.patch.object(collection, "collect"):
        site.wait(1)
    assert limiter.admit(account, cost=2)
    site.wait(RECOVERY)
    assert_left(account, 8)


def test_a_look_at_the_next_plan_in_an_outage_refills_no_limit(site):
    account = make_account(make_plan("10/hour"))
    account.change_plan(make_plan("25/day", slug="daily"), at=moment(site.clock.now + HOUR / 2))
    site.stop_redis()
    assert limiter.admit(account, cost=10)
    assert [limiter.admit(account).allowed for _ in range(2)] == [False, False]


@pytest.mark.parametrize("rate", ["10/hour", {"rate": "10/day", "algorithm": "sliding_log"}])
def test_an_estimate_that_timed_out_is_not_kept_when_redis_wakes(site, rate):
    account = make_account(make_plan(rate))
    site.freeze_redis()
    reservation = limiter.reserve(account, 7)
    site.wait(RECOVERY)
    site.start_redis()
    site.wait(RECOVERY)
    reservation.settle(0)
    assert_left(account, 10)


def test_a_daily_bucket_takes_over_from_a_monthly_one_in_an_outage(site):
    account = make_account(make_plan({"rate": "25/month", "burst": 25}))
    site.stop_redis()
    assert limiter.admit(account, cost=6)
    site.restart()
    account.change_plan(make_plan({"rate": "25/day", "burst": 25}, slug="daily"))
    assert_left(account, 19)


def test_opening_a_quota_does_not_date_its_first_use(site):
    account = make_account(make_plan("10/day"))
    limiter.reserve(account, 1).settle(0)
    account.change_plan(make_plan({"rate": "10/month", "algorithm": "sliding_log"}, slug="log"))
    periodic.run()
    site.wait(HOUR)
    assert limiter.admit(account, cost=7)
    site.wait(20)
    site.redis.client.flushall()
    site.wait(30 * DAY - HOUR / 2)
    assert_left(account, 3)


def test_a_spent_quota_stays_spent_while_redis_is_empty_and_sql_is_down(site):
    account = make_account(make_plan("10/month"))
    assert limiter.admit(account, cost=10)
    site.wait(RECOVERY)
    site.sql_up = False
    site.redis.client.flushall()
    for _ in range(3):
        site.wait(RECOVERY)
        assert not limiter.admit(account)
    site.sql_up = True
    site.wait(RECOVERY)
    assert not limiter.admit(account)
    assert account.statement().lines["cost"].overage == 0


@pytest.mark.parametrize(
    "algorithm", ["fixed_window", "sliding_window", "sliding_log", "token_bucket"]
)
@pytest.mark.parametrize("processes", [1, 4])
def test_a_share_gets_back_what_a_task_settles_in_another_process(site, algorithm, processes):
    account = make_account(make_plan({"rate": "1200/month", "algorithm": algorithm}))
    assert limiter.admit(account, cost=400)
    site.stop_redis()
    site.wait(RECOVERY)
    site.enter_context(mock.patch.object(Server, "processes", processes))
    for _ in range(12):
        ticket = limiter.reserve(account, 100).ticket
        with mock.patch.object(Fallback, "_locally"):  # that process's own share
            limiter.settle(ticket, 5)
        site.wait(2)
    assert_left(account, 800 // processes - 12 * 5)


@pytest.mark.parametrize("overage", [0, 2])
def test_a_log_gives_back_once_with_or_without_overage(site, overage):
    account = make_account(
        make_plan({"rate": "1000/day", "algorithm": "sliding_log", "overage": overage})
    )
    for estimate, real in ((900, 100), (50, 40)):
        limiter.reserve(account, estimate).settle(real)
        site.wait(1)
    assert [quota.used for quota in account.usage()] == [140]


@pytest.mark.parametrize("period", ["day", "month"])
def test_what_an_estimate_did_not_cover_is_billed_by_its_plan(site, period):
    account = make_account(make_plan({"rate": f"1000/{period}", "overage": None}))
    account.credits.create(meter="cost", units=200)
    limiter.charge(account, 900)
    ticket = limiter.reserve(account, 500).ticket
    site.wait(1)
    account.change_plan(make_plan("5000/month", slug="bigger"))
    site.wait(1)
    limiter.settle(ticket, 800)
    periodic.run()
    line = account.statement().lines["cost"]
    assert (line.used, line.from_credits, line.overage) == (1700, 200, 500)


@pytest.mark.parametrize("algorithm", ["sliding_window", "sliding_log"])
@pytest.mark.parametrize("failure", ["emptied", "stopped"])
def test_a_sliding_total_of_the_first_release_outlasts_a_new_call(site, algorithm, failure):
    account = make_account(make_plan({"rate": "10/day", "algorithm": algorithm}))
    periodic.run()
    site.wait(5)
    assert limiter.admit(account, cost=8)
    periodic.run()
    Quota.objects.update(spent="")
    site.wait(HOUR)
    assert limiter.admit(account)
    periodic.run()
    site.redis.client.flushall() if failure == "emptied" else site.stop_redis()
    site.wait(RECOVERY)
    assert_left(account, 1)


def test_a_months_first_use_keeps_its_window_though_a_new_billing_day_reaches_sql_first(run):
    run.begin((120, "minute", "fixed_window"), zone="Asia/Kathmandu")
    run.reserve_and_settle_images(size=2, unused=3)
    run.wait(30 * DAY)
    periodic.run()
    run.wait(4)
    run.reserve_and_settle_images(size=5, unused=0)
    run.set_billing_day(15)
    run.lose_redis_under_traffic(how="emptied", work="charge")
    run.periodic_run(1)


def test_a_call_that_timed_out_and_that_redis_then_refused_is_not_hidden_by_a_hold(run):
    costs, tokens = (
        [(120, "day", "token_bucket"), (4, "hour", "fixed_window")],
        (9, "day", "sliding_log"),
    )
    run.open_an_account(STARTS[0], [(costs, tokens)] * 2, "UTC", "day")
    run.begin_a_slow_call(2)
    run.freeze_redis(during="admit", size=3)
    run.start_redis()
    assert run.machine.site.usage(run.machine.account)[Limit("cost", "day", "token_bucket")] == 5


def test_a_short_limit_that_replaced_a_quota_in_an_outage_does_not_inherit_a_refunded_hold(run):
    costs, tokens = (
        [(10, "day", "sliding_log"), (10, "month", "sliding_log")],
        (9, "day", "sliding_log"),
    )
    run.open_an_account(STARTS[2], [(costs, tokens)] * 2, "UTC", "day")
    run.freeze_redis(during="admit", size=1)
    run.edit_period(which=1, period="hour")
    run.begin_a_slow_call(2)
    run.start_redis()
    run.end_a_slow_call(refunded=True)
    assert limiter.admit(run.machine.account, cost=9)


def test_an_estimate_from_the_instant_of_one_takeover_comes_back_after_the_next(run):
    run.begin((120, "hour", "sliding_window"), (25, "day", "sliding_window"))
    run.charge(1, retried=False)
    run.edit_period(which=1, period="month")
    run.reserve(3)
    run.wait(4)
    run.change_plan(after=0)
    run.settle(0, retried=False)
    assert limiter.reserve(run.machine.account, 24, meter="tokens")


def test_a_call_that_spans_two_outages_is_charged_once(run):
    quota = (25, "month", "token_bucket")
    run.open_an_account(STARTS[0], [([quota], (25, "day", "fixed_window"))] * 2, "UTC", "month")
    run.freeze_redis(during="middleware", size=5)
    run.begin_a_slow_call(7)
    run.grant_credit(1, lasts=DAY)
    run.start_redis()
    run.freeze_redis(during="settle", size=4)
    run.change_plan(after=0)
    run.wait(20)
    run.end_a_slow_call(refunded=False)
    run.change_plan(after=0)
    run.start_redis()
    assert run.machine.site.usage(run.machine.account)[Limit("cost", *quota[1:])] == 5 + 7


def test_a_day_keeps_its_end_through_a_new_time_zone_and_a_spell_under_another_algorithm(run):
    run.begin((25, "day", "fixed_window"), zone="Europe/Paris")
    run.wait_for_the_end_of("day", early=False)
    run.charge(12, retried=False)
    run.set_time_zone("Asia/Kathmandu")
    run.edit_algorithm(which=1, algorithm="sliding_window")
    run.charge(1, retried=False)
    run.wait_for_the_end_of("day", early=False)  # in Kathmandu
    run.edit_algorithm(which=1, algorithm="fixed_window")
    run.charge(1, retried=False)
    run.empty_redis()
    assert run.machine.site.usage(run.machine.account)[Limit("tokens", "day", "fixed_window")] == 14


def test_an_estimate_that_redis_lost_is_not_given_back_by_its_limits_heir(run):
    run.begin((25, "hour", "fixed_window"))
    run.reserve(2)
    run.empty_redis()
    run.charge(4, retried=False)
    run.edit_algorithm(which=1, algorithm="token_bucket")
    run.settle(0, retried=False)
    assert run.machine.site.usage(run.machine.account)[Limit("tokens", "hour", "token_bucket")] == 4


def test_a_shorter_heir_gives_back_nothing_that_had_drained_from_a_bucket(run):
    run.begin((120, "day", "token_bucket"), (4, "hour", "sliding_log"))
    run.reserve(120)
    run.wait(7 * HOUR)
    run.charge(1, retried=False)
    run.change_plan(after=0)
    run.settle(0, retried=False)
    assert run.machine.site.usage(run.machine.account)[Limit("tokens", "hour", "sliding_log")] == 1


def test_a_bucket_that_is_restored_under_traffic_dates_no_charge_twice(run):
    run.begin((25, "week", "leaky_bucket"))
    run.charge(6, retried=False)
    run.wait(60)
    run.lose_redis_under_traffic("emptied", "charge")
    run.edit_algorithm(1, "sliding_log")
    run.charge(1, retried=False)


def test_a_faster_bucket_takes_over_a_part_of_a_unit_as_it_is(run):
    run.begin((4, "week", "leaky_bucket"), (120, "week", "token_bucket"))
    run.charge(6, retried=False)
    run.wait(DAY)
    run.charge(1, retried=False)
    run.change_plan(0)


def test_a_short_bucket_that_took_over_drains_at_a_new_amount_only_from_its_last_call(run):
    run.begin((10, "hour", "token_bucket"))
    run.charge(1, retried=False)
    run.wait(60)
    run.charge(1, retried=False)
    run.edit_algorithm(1, "leaky_bucket")
    run.reserve(7)  # which is refused
    run.edit_amount(1, 120)
    run.reserve("one too many")


def test_a_hold_from_a_windows_first_instant_brings_back_no_earlier_algorithm(run):
    run.begin((4, "day", "fixed_window"), (10, "day", "leaky_bucket"))
    run.wait_for_the_end_of("day", early=False)
    run.reserve(4, has_ticket=False)
    run.change_plan(0)
    run.wait_for_the_end_of("day", early=True)
    run.charge(2, retried=False)
    run.empty_redis()
