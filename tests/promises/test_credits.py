"""Redis draws on credits for estimates, and a statement for final figures. They must agree."""

import contextlib
from unittest import mock

import pytest
from django.db import connection
from django.http import HttpResponse
from django.test import Client
from django.test.utils import CaptureQueriesContext
from hypothesis import given
from hypothesis import strategies as st

from ratelimits import limiter
from ratelimits.models import Endpoint
from ratelimits.reporting import periodic
from ratelimits.reporting.usage.tallies import tallies
from tests.promises.ledger import DAY, HOUR, MINUTE
from tests.promises.machine import STARTS, moment
from tests.promises.site import RECOVERY, Site, SlowCall
from tests.promises.soak import SOAK, runs
from tests.support.policy import keyed_client, make_account, make_plan

WITH_OVERAGE = ["fixed_window", "sliding_window", "sliding_log"]
QUOTAS = [*WITH_OVERAGE, "token_bucket"]


def set_rate(account, rate):
    limit = account.plan.limits.get()
    limit.rate = rate
    limit.save()


def credits_spent(account):
    """In Redis."""
    return sum(credit.used for credit in limiter.charge(account, 0).credits)


@pytest.mark.parametrize("algorithm", ["sliding_window", "sliding_log", "token_bucket"])
def test_an_estimate_that_filled_an_unused_quota_frees_the_credits_spent_behind_it(site, algorithm):
    account = make_account(make_plan({"rate": "20/day", "algorithm": algorithm}))
    account.credits.create(meter="cost", units=40)
    reservation = limiter.reserve(account, 25)
    site.wait(1)
    limiter.charge(account, 3)
    reservation.settle(0)
    assert [credit.used for credit in limiter.charge(account, 0).credits] == [0]


def test_redis_ends_up_with_the_credits_that_the_statement_leaves(site):
    account = make_account(make_plan("20/day"))
    account.credits.create(meter="cost", units=40)
    unused = limiter.reserve(account, 8)
    site.wait(1)
    limiter.charge(account, 50)
    account.credits.create(meter="cost", units=15)
    site.wait(1)
    limiter.reserve(account, 15).settle(8)
    unused.settle(0)
    periodic.run()
    assert account.statement().lines["cost"].from_credits == 38
    assert limiter.charge(account, 0).remaining == 17


def test_credits_stay_spent_while_their_usage_is_on_its_way(site):
    account = make_account(make_plan("0/day"))
    account.credits.create(meter="cost", units=40)
    limiter.reserve(account, 9).settle(5)
    tallies().flush()
    limiter.charge(account, 30)
    tallies().charges.clear()
    periodic.run()
    site.wait(20)
    periodic.run()
    periodic.run()
    assert limiter.charge(account, 0).remaining == 5


def test_credits_stay_spent_behind_use_that_only_redis_has(site):
    account = make_account(make_plan({"rate": "100/day", "algorithm": "sliding_window"}))
    limiter.charge(account, 100)
    tallies().charges.clear()  # as from before an upgrade
    account.credits.create(meter="cost", units=40)
    limiter.reserve(account, 40).settle(30)
    periodic.run()
    site.wait(7 * HOUR)
    periodic.run()
    periodic.run()
    assert limiter.charge(account, 0).remaining == 10


def test_use_that_the_statement_puts_on_credits_does_not_stay_on_the_quota_too(site):
    account = make_account(make_plan("2/day"))
    account.credits.create(meter="cost", units=40)
    first = limiter.reserve(account, 3)
    set_rate(account, "50/day")
    site.wait(1)
    second = limiter.reserve(account, 8)
    first.settle(25)
    second.settle(0)
    periodic.run()
    assert limiter.charge(account, 0).remaining == 50 + 40 - 25


@pytest.mark.parametrize("algorithm", QUOTAS)
def test_a_top_up_spent_behind_an_estimate_comes_back_but_not_a_call_under_way(site, algorithm):
    account = make_account(make_plan({"rate": "20/day", "algorithm": algorithm}))
    reservation = limiter.reserve(account, 20)
    account.credits.create(meter="cost", units=100)
    site.wait(1)
    assert limiter.admit(account, cost=30)
    assert limiter.admit(account, cost=7)
    tallies().events.pop()
    reservation.settle(5)
    periodic.run()
    assert limiter.charge(account, 0).remaining == 20 + 100 - 5 - 30 - 7
    assert credits_spent(account) == 5 + 30 + 7 - 20


@pytest.mark.parametrize("algorithm", WITH_OVERAGE)
def test_a_prepaid_estimate_comes_back_though_overage_has_followed_it(site, algorithm):
    account = make_account(make_plan({"rate": "0/day", "algorithm": algorithm, "overage": 10}))
    account.credits.create(meter="cost", units=8)
    reservation = limiter.reserve(account, 8)
    site.wait(1)
    limiter.charge(account, 3)
    reservation.settle(0)
    decision = limiter.charge(account, 0)
    assert (decision.remaining, decision.overage_by_meter()) == (5, {})


def test_estimates_from_before_a_top_up_come_back_on_the_next_day(site):
    account = make_account(make_plan("0/day"))
    account.credits.create(meter="cost", units=40)
    held = [limiter.reserve(account, 8)]
    account.credits.create(meter="cost", units=5, expires_at=moment(site.clock.now + 3 * DAY))
    site.wait(1)
    held.append(limiter.reserve(account, 20))
    site.wait(12 * HOUR)
    limiter.charge(account, 1)
    for reservation in held:
        reservation.settle(0)
    assert limiter.charge(account, 0).remaining == 44


def test_a_sliding_quota_that_is_always_full_wastes_no_credits(site):
    """Redis frees a slice after its last unit, and the ledger after its first."""
    account = make_account(make_plan({"rate": "100/day", "algorithm": "sliding_window"}))
    account.credits.create(meter="cost", units=1000)
    site.wait(13 * MINUTE)  # to just after the start of a slice
    for pause in (20 * MINUTE, DAY - 10 * MINUTE):
        limiter.charge(account, 50)
        site.wait(pause)
    limiter.charge(account, 100)
    periodic.run()
    assert account.statement().lines["cost"].from_credits == 0
    assert under_traffic(site, account) == credits_spent(account)


@pytest.mark.parametrize("algorithm", QUOTAS)
def test_credits_stay_spent_behind_a_slow_call_that_filled_the_quota(site, algorithm):
    account = make_account(make_plan({"rate": "50/day", "algorithm": algorithm}))
    account.credits.create(meter="cost", units=100)
    slow = SlowCall(account, 50)
    assert limiter.admit(account, cost=100)
    for _ in range(2):
        periodic.run()
        site.wait(7 * MINUTE)
        assert credits_spent(account) == 100
    slow.end()
    periodic.run()
    assert not limiter.admit(account, cost=2)


def test_credits_that_a_process_drew_just_before_it_was_killed_come_back_unasked(site):
    account = make_account(make_plan("0/day"))
    account.credits.create(meter="cost", units=1000)
    limiter.charge(account, 1)
    periodic.run()
    limiter.reserve(account, 999)
    site.kill()
    site.wait(HOUR)
    site.run_for(2 * MINUTE)
    assert limiter.admit(account, cost=999)


@pytest.mark.parametrize("earlier", [0, 1])
def test_they_come_back_within_two_minutes_of_a_refusal(site, earlier):
    account = make_account(make_plan("0/day"))
    account.credits.create(meter="cost", units=1000 + earlier)
    limiter.charge(account, earlier)
    periodic.run()
    limiter.reserve(account, 1000)
    site.kill()
    assert not limiter.admit(account, cost=1)
    site.run_for(2 * MINUTE)
    assert limiter.admit(account, cost=1000)
    periodic.run()
    assert account.statement().lines["cost"].from_credits == 1000 + earlier


def under_traffic(site, account):
    """Each of four runs falls within a call of 100. Returns what those cost."""
    for _ in range(4):
        site.wait(periodic.INTERVAL)
        under_way = SlowCall(account, 100)
        periodic.run()
        under_way.end()
    return 400


def test_a_surplus_comes_back_under_traffic_to_two_quotas(site):
    account = make_account(make_plan("0/month", "100000/day"))
    account.credits.create(meter="cost", units=10_000)
    limiter.reserve(account, 40)
    site.kill()
    assert under_traffic(site, account) == credits_spent(account)


def test_a_call_that_is_refunded_leaves_no_surplus_for_others_to_lose(site):
    account = make_account(make_plan("0/month"))
    account.credits.create(meter="cost", units=10_000)
    Endpoint.objects.create(match="/api/*", charge="successes")
    limiter.charge(account, 1)

    def fails_after_a_run():
        periodic.run()
        site.clock.advance(0.01)
        return HttpResponse(status=500)

    with mock.patch("tests.promises.site.HttpResponse", fails_after_a_run):
        Client().get(
            "/api/middleware/?cost=100", headers={"X-API-Key": keyed_client(account).secret}
        )
    assert 1 + under_traffic(site, account) == credits_spent(account)


@pytest.mark.parametrize("algorithm", WITH_OVERAGE)
def test_an_estimate_whose_place_in_the_quota_was_taken_is_paid_by_a_top_up(site, algorithm):
    account = make_account(make_plan({"rate": "20/day", "algorithm": algorithm, "overage": 50}))
    reservation = limiter.reserve(account, 20)
    account.credits.create(meter="cost", units=100)
    site.wait(1)
    limiter.charge(account, 20)
    periodic.run()
    reservation.settle(20)
    periodic.run()
    line = account.statement().lines["cost"]
    assert (line.from_credits, line.overage, credits_spent(account)) == (20, 0, 20)


@given(
    limit=st.fixed_dictionaries(
        {
            "rate": st.sampled_from(["20/day", "0/day"]),
            "algorithm": st.sampled_from(QUOTAS),
            "overage": st.sampled_from([0, 10, None]),
        }
    ).map(lambda limit: limit if limit["algorithm"] in WITH_OVERAGE else limit | {"overage": 0}),
    steps=st.lists(
        st.tuples(
            st.sampled_from(["reserve", "settle", "charge", "slow call", "grant", "edit", "run"]),
            st.sampled_from([15, 8, 25, 1]),
        ),
        min_size=8,
        max_size=20,
    ),
)
@runs(SOAK // 3 or 25)
def test_after_any_work_one_run_leaves_the_credits_that_the_statement_does(redis, limit, steps):
    with Site(redis, STARTS[2]) as site:
        account, tickets, under_way, served = make_account(make_plan(limit)), [], [], 0
        account.credits.create(meter="cost", units=40)
        for step, units in steps:
            if step == "reserve":
                with contextlib.suppress(limiter.Refused):
                    tickets.append(limiter.reserve(account, units).ticket)
            elif step == "settle" and tickets:
                limiter.settle(tickets.pop(units % len(tickets)), units)
                served += units
            elif step == "charge":
                limiter.charge(account, units)
                served += units
            elif step == "slow call" and (call := SlowCall(account, units)):
                under_way.append(call)
                served += units
            elif step == "grant":
                account.credits.create(meter="cost", units=units)
            elif step == "edit":
                set_rate(account, f"{units}/day")
            elif step == "run":
                periodic.run()
            site.wait(1 / 8)
        for call in under_way:
            call.end()
        for ticket in tickets:
            limiter.settle(ticket, 0)
        periodic.run()
        left = sum(credit.units - credit.spent for credit in account.credits.all())
        assert limiter.charge(account, 0).credits_by_meter() == {"cost": left}
        from_credits = account.statement().lines["cost"].from_credits
        assert list(site.usage(account).values()) == [served - from_credits]


@pytest.mark.parametrize("algorithm", QUOTAS)
def test_a_prepaid_estimate_comes_back_after_the_plan_has_gained_a_quota(site, algorithm):
    account = make_account(make_plan({"rate": "0/day", "algorithm": algorithm}))
    account.credits.create(meter="cost", units=40)
    reservation = limiter.reserve(account, 25)
    set_rate(account, "15/day")
    site.wait(1)
    assert limiter.admit(account, cost=25)
    reservation.settle(0)
    assert limiter.charge(account, 0).remaining == 15 + 40 - 25


def test_credits_follow_the_statement_when_the_last_charge_was_from_before_them(site):
    account = make_account(make_plan({"rate": "0/day", "overage": 10}))
    first = limiter.reserve(account, 1)
    account.credits.create(meter="cost", units=8)
    site.wait(1)
    second = limiter.reserve(account, 3)
    site.wait(1)
    first.settle(8)
    second.settle(0)
    periodic.run()
    assert credits_spent(account) == account.statement().lines["cost"].from_credits


def test_an_open_estimate_stays_on_the_credit_that_its_ticket_knows(site):
    account = make_account(make_plan("0/day"))
    account.credits.create(meter="cost", units=40)
    ticket = limiter.reserve(account, 3).ticket
    account.credits.create(meter="cost", units=8, expires_at=moment(site.clock.now + DAY))
    site.wait(1)
    limiter.charge(account, 1)
    for _ in range(3):
        periodic.run()
        site.wait(4 * HOUR)
    assert credits_spent(account) == 4
    limiter.settle(ticket, 0)
    assert credits_spent(account) == 1


@pytest.mark.parametrize("algorithm", QUOTAS)
def test_a_run_opens_no_room_past_a_cap_while_an_estimate_fills_the_quota(site, algorithm):
    account = make_account(make_plan({"rate": "100/month", "algorithm": algorithm}))
    account.credits.create(meter="cost", units=100)
    first = limiter.reserve(account, 100)
    site.wait(1)
    limiter.charge(account, 100)
    account.credits.create(meter="cost", units=200)
    site.wait(1)
    limiter.charge(account, 50)
    periodic.run()
    assert limiter.charge(account, 0).remaining == 150
    first.settle(100)
    periodic.run()
    assert account.statement().lines["cost"].overage == 0
    assert limiter.charge(account, 0).remaining == 150


def test_a_refund_on_its_way_is_not_taken_for_a_loss_of_credits(site):
    account = make_account(make_plan("100/month"))
    account.credits.create(meter="cost", units=1000)
    site.wait(30)
    first = limiter.reserve(account, 100)
    limiter.charge(account, 300)
    periodic.run()
    account.credits.create(meter="cost", units=1000, expires_at=moment(site.clock.now + DAY))
    site.wait(1)
    limiter.charge(account, 100)
    limiter.reserve(account, 200)
    periodic.run()
    limiter.charge(account, 1)
    tallies().flush()
    first.settle(0)
    tallies().charges.clear()
    periodic.run()
    assert credits_spent(account) == 501


def test_estimates_from_either_side_of_a_raise_come_back_whole(site):
    account = make_account(make_plan("8/day"))
    account.credits.create(meter="cost", units=25)
    first = limiter.reserve(account, 25)
    set_rate(account, "25/day")
    site.wait(1)
    second = limiter.reserve(account, 25)
    first.settle(0)
    second.settle(0)
    assert limiter.charge(account, 0).remaining == 50


def test_an_expired_credit_takes_no_units_from_a_call_under_way(site):
    account = make_account(make_plan("0/day"))
    account.credits.create(meter="cost", units=40, expires_at=moment(site.clock.now + HOUR))
    account.credits.create(meter="cost", units=100)
    limiter.charge(account, 30)
    ticket = limiter.reserve(account, 5).ticket
    periodic.run()
    site.wait(DAY)
    limiter.settle(ticket, 5)
    assert limiter.admit(account, cost=20)
    tallies().events.pop()
    periodic.run()
    assert limiter.charge(account, 0).remaining == 80


def test_a_run_looks_a_limit_up_once_for_all_the_accounts_with_credits(site):
    plan = make_plan("20/day")
    for number in range(5):
        account = make_account(plan, slug=f"account-{number}")
        account.credits.create(meter="cost", units=40)
        limiter.charge(account, 1)
    with CaptureQueriesContext(connection) as queries:
        periodic.run()
    one_limit = 'WHERE "ratelimits_limit"."id" = '
    assert sum(one_limit in query["sql"] for query in queries) == 1


def test_a_refund_that_redis_cannot_find_is_made_good_by_the_next_run(site):
    account = make_account(make_plan({"rate": "0/day", "algorithm": "sliding_log", "overage": 10}))
    account.credits.create(meter="cost", units=40)
    site.wait(30)
    first = limiter.reserve(account, 3)
    set_rate(account, "25/day")
    site.wait(1)
    second = limiter.reserve(account, 25)
    first.settle(0)
    second.settle(0)
    periodic.run()
    assert limiter.charge(account, 0).remaining == 25 + 40


def test_a_run_adds_nothing_while_a_refund_hides_which_credit_has_a_charge(site):
    account = make_account(make_plan("20/month"))
    account.credits.create(meter="cost", units=40)
    limiter.charge(account, 1)
    reservation = limiter.reserve(account, 15)
    account.credits.create(meter="cost", units=8, expires_at=moment(site.clock.now + DAY))
    site.wait(1)
    limiter.charge(account, 25)
    tallies().flush()
    reservation.settle(0)
    tallies().charges.clear()
    periodic.run()
    assert limiter.charge(account, 0).remaining == 20 + 40 + 8 - 1 - 25


@pytest.mark.parametrize("quota", [0, 60])
@pytest.mark.parametrize("algorithm", QUOTAS)
def test_an_open_estimate_does_not_hide_what_an_outage_served(site, algorithm, quota):
    account = make_account(make_plan({"rate": f"{quota}/month", "algorithm": algorithm}))
    account.credits.create(meter="cost", units=200 - quota)
    site.run_for(MINUTE)
    reservation = limiter.reserve(account, 100)
    site.run_for(MINUTE)
    site.freeze_redis()
    site.wait(RECOVERY)
    assert limiter.admit(account, cost=10)
    site.start_redis()
    site.wait(RECOVERY)
    assert limiter.charge(account, 0).remaining == 90
    reservation.settle(40)
    site.run_for(MINUTE)
    assert limiter.charge(account, 0).remaining == 150


@pytest.mark.parametrize("hold", [SlowCall, limiter.reserve])
def test_a_refund_finds_its_units_on_a_top_up_that_came_after_it(site, hold):
    account, later = make_account(make_plan("0/month")), []
    account.credits.create(meter="cost", units=40)
    first = hold(account, 15)
    for days in (1, 2):
        expires_at = moment(site.clock.now + days * DAY)
        account.credits.create(meter="cost", units=8, expires_at=expires_at)
        site.wait(2)
        later.append(limiter.reserve(account, 15))
    site.wait(2)
    for reservation in reversed(later):
        reservation.settle(0)
    first.end(refunded=True) if hold is SlowCall else first.settle(0)
    assert credits_spent(account) == 0


def test_a_sliding_log_follows_the_statement_after_a_reservation_that_outlasted_an_edit(site):
    account = make_account(make_plan({"rate": "20/day", "algorithm": "sliding_log"}))
    account.credits.create(meter="cost", units=40)
    first, unused = limiter.reserve(account, 1), limiter.reserve(account, 26)
    site.wait(2)
    set_rate(account, "15/day")
    limiter.charge(account, 8)
    site.wait(2)
    first.settle(10)
    unused.settle(0)
    periodic.run()
    from_credits = account.statement().lines["cost"].from_credits
    assert credits_spent(account) == from_credits
    assert list(site.usage(account).values()) == [18 - from_credits]
