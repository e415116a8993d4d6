"""What calls and reservations hold while they last, and once their process has been killed."""

import asyncio
from dataclasses import replace
from unittest import mock

import pytest
from asgiref.sync import async_to_sync, sync_to_async
from django.http import HttpResponse

from ratelimits import limiter, runtime
from ratelimits.engine import io
from ratelimits.engine.budget import Budget
from ratelimits.engine.protocol import PEEK
from ratelimits.engine.store import store
from ratelimits.models import Claim, Endpoint, Hold
from ratelimits.policy.accounts import account_counters
from ratelimits.reporting import periodic
from ratelimits.reporting.usage import collection
from ratelimits.reporting.usage.tallies import tallies
from tests.promises.ledger import DAY, HOUR, MINUTE
from tests.promises.machine import STARTS
from tests.promises.site import RECOVERY, SERVED, SlowCall
from tests.support.policy import keyed_client, make_account, make_plan

QUOTAS = ["fixed_window", "sliding_window", "sliding_log", "token_bucket"]


def customer(algorithm="fixed_window", quota=20, credits=80):
    """Has 100 units in all."""
    account = make_account(make_plan({"rate": f"{quota}/month", "algorithm": algorithm}))
    if credits:
        account.credits.create(meter="cost", units=credits)
    return account


def left(account):
    return limiter.charge(account, 0).remaining


def test_credits_stay_spent_however_long_a_call_lasts(site):
    account = customer()
    call = SlowCall(account, 70)
    for _ in range(6):
        site.wait(DAY / 3)
        site.run_for(MINUTE)
        assert left(account) == 30
    call.end()
    site.run_for(MINUTE)
    assert left(account) == 30
    assert account.statement().lines["cost"].from_credits == 50
    assert not (Hold.objects.exists() or Claim.objects.exists())


@pytest.mark.parametrize("adapter", ["middleware", "throttle", "decorator"])
@pytest.mark.parametrize(("status", "in_the_end"), [(200, 30), (500, 100)])
def test_a_restore_counts_a_request_that_is_under_way(site, adapter, status, in_the_end):
    account, seen = customer(quota=100, credits=0), []
    Endpoint.objects.create(match="/api/*", charge="successes")
    periodic.run()

    def view():
        site.wait(2)
        site.redis.client.flushall()
        site.wait(RECOVERY)
        seen.append(left(account))
        return HttpResponse(status=status)

    with mock.patch.multiple("tests.promises.site", HttpResponse=view, Response=view):
        keyed_client(account).get(f"/api/{adapter}/?cost=70")
    assert [*seen, left(account)] == [30, in_the_end]
    site.run_for(MINUTE)
    assert left(account) == in_the_end
    assert account.statement().lines["cost"].used == 100 - in_the_end


def test_a_quota_of_requests_is_restored_with_one_that_is_under_way(site):
    account = make_account(make_plan({"rate": "1/day", "meter": "requests"}))
    call = SlowCall(account, 0)
    site.wait(2)
    site.redis.client.flushall()
    site.wait(RECOVERY)
    assert not limiter.admit(account)
    call.end(refunded=True)
    assert limiter.admit(account)


@pytest.mark.parametrize("algorithm", QUOTAS)
@pytest.mark.parametrize("refunded", [False, True])
def test_a_call_from_an_outage_counts_once_redis_is_back(site, algorithm, refunded):
    account = customer(algorithm)
    limiter.charge(account, 1)
    periodic.run()
    site.stop_redis()
    call = SlowCall(account, 69)
    site.start_redis()
    site.wait(RECOVERY)
    assert left(account) == 30
    call.end(refunded)
    site.run_for(MINUTE)
    assert left(account) == (99 if refunded else 30)


def test_a_share_in_an_outage_leaves_out_a_call_that_another_process_has_under_way(site):
    account = customer(quota=100, credits=0)
    limiter.charge(account, 1)
    call = SlowCall(account, 69)
    site.wait(RECOVERY)
    site.stop_redis()
    site.kill()
    assert call and not limiter.admit(account, cost=31)
    assert limiter.admit(account, cost=30)


@pytest.mark.parametrize("algorithm", QUOTAS)
@pytest.mark.parametrize("hold", [SlowCall, limiter.reserve])
def test_what_a_killed_process_held_comes_back_within_two_minutes(site, algorithm, hold):
    account = customer(algorithm)
    limiter.charge(account, 5)
    held = hold(account, 70)
    site.wait(2)
    site.kill()
    assert held and left(account) == 25
    site.run_for(2 * MINUTE)
    assert left(account) == 95
    assert not (Hold.objects.exists() or Claim.objects.exists())


def test_a_reservation_with_a_ticket_outlives_its_process(site):
    account = customer()
    with_ticket, without = limiter.reserve(account, 60), limiter.reserve(account, 10)
    site.wait(2)
    ticket = with_ticket.ticket
    site.wait(1)
    site.kill()
    site.run_for(3 * MINUTE)
    assert without and left(account) == 40
    limiter.settle(ticket, 45)
    site.run_for(MINUTE)
    assert left(account) == 55


@pytest.mark.parametrize("algorithm", QUOTAS)
@pytest.mark.parametrize(("refunded", "in_the_end"), [(False, 20), (True, 90)])
def test_a_process_that_was_taken_for_killed_gets_its_holds_back(
    site, algorithm, refunded, in_the_end
):
    account = customer(algorithm)
    call = SlowCall(account, 70)
    site.wait(2)
    first_batch = tallies().keeper.unsaved.batches()[0]
    with mock.patch.object(tallies(), "_seal"):
        site.run_for(2 * MINUTE)
        assert left(account) == 100
    collection.save([first_batch])  # a repeat, as a process may save one that Redis has passed on
    site.run_for(periodic.INTERVAL)
    assert left(account) == 30
    limiter.charge(account, 10)
    call.end(refunded)
    assert left(account) == in_the_end
    site.run_for(2 * MINUTE)
    assert left(account) == in_the_end
    assert not (Hold.objects.exists() or Claim.objects.exists())


def test_so_it_does_after_a_long_outage_of_sql_and_redis(site):
    account = customer()
    call = SlowCall(account, 70)
    site.run_for(MINUTE)
    site.back_up_redis()
    site.stop_redis()
    site.sql_up = False
    site.wait(HOUR)
    site.sql_up = True
    with mock.patch.object(tallies().keeper, "save"):  # the run is another process's, and is first
        periodic.run()
    site.start_redis()
    site.wait(RECOVERY)
    assert call and left(account) == 30


def test_an_old_dump_does_not_bring_back_what_a_killed_process_held(site):
    account = customer()
    call = SlowCall(account, 70)
    site.run_for(MINUTE)
    site.back_up_redis()
    site.kill()
    site.run_for(2 * MINUTE)
    site.stop_redis()
    site.start_redis()
    site.wait(RECOVERY)
    assert call and left(account) == 100


def test_a_call_that_is_never_ended_counts_as_served(site):
    account = customer()
    call = SlowCall(account, 70)
    site.run_for(MINUTE)
    del call
    site.run_for(3 * MINUTE)
    line = account.statement().lines["cost"]
    assert (left(account), line.used, line.from_credits) == (30, 70, 50)
    assert not (Hold.objects.exists() or Claim.objects.exists())


def test_a_reservation_that_is_never_ended_is_forgotten_with_its_claim(site):
    limiter.reserve(customer(), 1)
    periodic.run()
    assert Claim.objects.exists()
    site.wait(36 * DAY)
    periodic.run()
    assert not (Hold.objects.exists() or Claim.objects.exists())


def test_a_refund_that_is_cut_short_is_made_good_by_the_next_run(site):
    account = customer(quota=100, credits=0)
    call = SlowCall(account, 70)
    site.wait(RECOVERY)
    hangs_up = mock.patch.object(io, "blocking", side_effect=asyncio.CancelledError)
    with hangs_up, pytest.raises(asyncio.CancelledError):
        call.end(refunded=True)
    periodic.run()
    assert left(account) == 100


def test_a_shadow_limit_that_it_never_paid_gets_no_refund(site):
    shadow = {"rate": "50/hour", "shadow": True, "algorithm": "fixed_window"}
    shared = {"rate": "1000/day", "per": "everyone", "meter": "requests"}
    account = make_account(make_plan(shared, "900/month", shadow))
    assert limiter.admit(account, cost=40)
    call = SlowCall(account, 30)
    site.wait(RECOVERY)
    call.end(refunded=True)
    own = Budget(replace(c, per=0) for c, who in account_counters(account.pk) if c.shadow)
    assert store().amend(own, account.subject, PEEK).readings[0].used == 40


def test_a_hold_from_an_outage_that_ends_before_redis_has_it_is_not_hidden_by_others(site):
    account = customer(quota=100, credits=0)
    other = limiter.reserve(account, 50)
    site.run_for(MINUTE)
    site.freeze_redis()
    site.wait(RECOVERY)
    reservation = limiter.reserve(account, 10)
    site.start_redis()
    store()._tick()
    reservation.settle(10)
    site.run_for(MINUTE)
    assert other and left(account) == 40


@pytest.mark.parametrize(("hangs_up", "in_the_end"), [(False, 98), (True, 99)])
def test_a_call_that_waits_for_its_turn_is_under_way(site, hangs_up, in_the_end):
    paced = {"rate": "3/minute", "algorithm": "leaky_bucket", "max_delay": 30, "meter": "requests"}
    account, seen = make_account(make_plan("100/month", paced)), []
    assert site.call("admit", account, "", 1) == SERVED

    @sync_to_async
    def sleep(aio, seconds):
        site.wait(2)
        site.redis.client.flushall()
        site.wait(RECOVERY)
        seen.append(left(account))
        if hangs_up:
            raise asyncio.CancelledError

    async def call():
        await asyncio.gather(limiter.aadmit(account), return_exceptions=True)

    with mock.patch.object(io, "sleep", sleep):
        async_to_sync(call)()
    site.run_for(MINUTE)
    assert [*seen, left(account)] == [98, in_the_end]
    assert not Hold.objects.exists()


@pytest.mark.parametrize("is_new", [False, True])
def test_a_process_with_no_thread_has_hours_to_report_its_last_call(site, is_new):
    account = customer()
    limiter.charge(account, 1)
    site.run_for(MINUTE)
    with mock.patch.object(runtime, "stalls", return_value=True):
        site.kill() if is_new else site.wait(10)
        limiter.charge(account, 69)
    site.kill()  # or so it seems to the others, until its next request
    site.wait(5 * HOUR)
    site.run_for(2 * MINUTE)
    assert left(account) == 30


@pytest.mark.parametrize("hold", [SlowCall, limiter.reserve])
def test_a_refund_reaches_the_limit_that_has_replaced_its_own(site, hold):
    account = make_account(make_plan({"rate": "24/day", "algorithm": "sliding_log"}))
    held = hold(account, 3)
    site.wait(RECOVERY)
    account.change_plan(make_plan({"rate": "24/day", "algorithm": "token_bucket"}, slug="bucket"))
    limiter.charge(account, 1)
    site.wait(3 * HOUR)
    limiter.charge(account, 7)
    held.end(refunded=True) if hold is SlowCall else held.settle(0)
    assert left(account) >= 24 - 7


def test_a_call_from_an_outage_is_refunded_at_once_when_redis_is_back(site):
    account = customer(quota=100, credits=0)
    site.stop_redis()
    call = SlowCall(account, 70)
    site.start_redis()
    site.wait(RECOVERY)
    call.end(refunded=True)
    assert left(account) == 100


def test_a_new_plans_quota_is_not_restored_with_a_hold_that_has_just_ended(site):
    account = make_account(make_plan("100/minute", "100/month"))
    periodic.run()
    call = SlowCall(account, 70)
    site.wait(RECOVERY)
    call.end(refunded=True)
    on_its_way = tallies().charges.copy()
    tallies().charges.clear()
    account.change_plan(make_plan({"rate": "100/year", "algorithm": "token_bucket"}, slug="new"))
    site.redis.client.flushall()
    site.clock.advance(0.01)
    periodic.run()
    site.wait(1)
    tallies().charges.extend(on_its_way)
    site.wait(RECOVERY)
    assert left(account) == 100


@pytest.mark.parametrize("stops", [False, True])
def test_one_pause_of_a_process_delays_nothing_later(site, stops):
    account = customer()
    with mock.patch.object(runtime, "stalls", return_value=True):
        limiter.charge(account, 1)
        site.wait(1)
        if stops:
            runtime.reset()
    site.wait(1)
    call = SlowCall(account, 60)
    site.wait(RECOVERY)
    limiter.charge(account, 9)
    site.kill()
    site.run_for(2 * MINUTE)
    assert call and left(account) == 99


def test_refunds_made_before_its_holds_are_back_leave_no_units_behind(site):
    account = customer("sliding_window", credits=0)
    limiter.charge(account, 1)
    first = limiter.reserve(account, 8)
    site.run_for(periodic.INTERVAL)
    with mock.patch.object(tallies(), "_seal"):
        site.run_for(2 * MINUTE)
    site.wait(1.5)
    second = limiter.reserve(account, 3)
    first.settle(4)
    second.settle(0)
    site.run_for(MINUTE)
    assert left(account) == 20 - 1 - 4


def test_a_call_from_one_outage_is_refunded_in_the_next(run):
    rate = (10, "day", "fixed_window")
    run.open_an_account(STARTS[2], [([rate], rate)] * 2, "UTC", "month")
    run.stop_redis("as it was")
    run.begin_a_slow_call(10)
    run.start_redis()
    run.stop_redis("as it was")
    run.stop_or_start_sql()
    run.end_a_slow_call(refunded=True)
    run.start_redis()
    assert limiter.admit(run.machine.account, cost=10)
