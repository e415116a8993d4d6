"""A call that is under way when its plan changes is billed as if it had ended at once."""

import pytest

from ratelimits import limiter
from ratelimits.reporting import periodic
from tests.promises.ledger import HOUR
from tests.promises.site import RECOVERY, SlowCall
from tests.support.policy import make_account, make_plan

WINDOWS = [("day", "fixed_window"), ("month", "fixed_window"), ("month", "sliding_window")]


def upgrade(site, period, algorithm, pays_by, before, begin, after, new="900/month"):
    """From 10 in the period. Returns the account, and what `begin` did."""
    old = {"rate": f"10/{period}", "algorithm": algorithm}
    old["overage"] = 0 if algorithm == "token_bucket" else 100
    account = make_account(make_plan(old))
    if pays_by == "from_credits":
        account.credits.create(meter="cost", units=100)
    assert limiter.admit(account, cost=before)
    site.wait(1)
    under_way = begin(account)
    site.wait(RECOVERY)
    account.change_plan(make_plan(old | {"rate": new}, slug="new"))
    site.wait(1)
    assert limiter.admit(account, cost=after)
    site.run_for(periodic.INTERVAL)
    return account, under_way


def billed(site, account):
    site.run_for(periodic.INTERVAL)
    line = account.statement().lines["cost"]
    return {name: n for name in ("from_credits", "overage") if (n := getattr(line, name))}


@pytest.mark.parametrize(
    ("period", "algorithm", "pays_by"),
    [
        *((*quota, pays_by) for quota in WINDOWS for pays_by in ("from_credits", "overage")),
        ("month", "token_bucket", "from_credits"),
    ],
)
@pytest.mark.parametrize(("before", "due"), [(3, 0), (6, 2), (12, 8)])
def test_slow_calls_pay_for_what_was_past_the_old_quota(
    site, period, algorithm, pays_by, before, due
):
    def begin(account):
        return [SlowCall(account, 3), SlowCall(account, 3)]

    account, calls = upgrade(site, period, algorithm, pays_by, before, begin, after=12)
    for call in calls:
        call.end()
    assert billed(site, account) == ({pays_by: due} if due else {})


@pytest.mark.parametrize("pays_by", ["from_credits", "overage"])
@pytest.mark.parametrize("period", ["day", "month"])
@pytest.mark.parametrize(("figure", "due"), [(7, 0), (9, 2)])
def test_so_does_a_reservation_that_took_more_than_its_estimate(site, period, pays_by, figure, due):
    def begin(account):
        return limiter.reserve(account, 2).ticket

    account, ticket = upgrade(site, period, "fixed_window", pays_by, 3, begin, after=12)
    limiter.settle(ticket, figure)
    assert billed(site, account) == ({pays_by: due} if due else {})


@pytest.mark.parametrize("pays_by", ["from_credits", "overage"])
@pytest.mark.parametrize("period", ["day", "month"])
def test_a_slow_call_uses_up_its_part_of_the_new_quota(site, period, pays_by):
    def begin(account):
        return SlowCall(account, 4)

    account, call = upgrade(site, period, "fixed_window", pays_by, 8, begin, 12, new="20/month")
    call.end()
    assert billed(site, account) == {pays_by: 2 + 2}


@pytest.mark.parametrize("algorithm", ["fixed_window", "sliding_log", "token_bucket"])
@pytest.mark.parametrize(("new", "after", "due"), [("5/month", 1, 1), ("40/month", 12, 0)])
def test_so_it_does_where_it_was_the_only_use(site, algorithm, new, after, due):
    def begin(account):
        return SlowCall(account, 8)

    account, call = upgrade(site, "day", algorithm, "from_credits", 0, begin, after, new)
    call.end()
    assert billed(site, account) == ({"from_credits": due} if due else {})


def test_the_rest_of_a_reservation_has_the_room_that_has_freed_since(site):
    def begin(account):
        site.wait(20 * HOUR)
        return limiter.reserve(account, 1).ticket

    account, ticket = upgrade(site, "day", "sliding_log", "overage", 8, begin, 1, new="100/day")
    site.wait(10 * HOUR)
    limiter.settle(ticket, 9)
    assert billed(site, account) == {}


@pytest.mark.parametrize("algorithm", ["sliding_window", "sliding_log"])
def test_what_a_short_window_withheld_is_not_billed_under_the_next_algorithm(site, algorithm):
    plan = make_plan({"rate": "240/day", "algorithm": "fixed_window", "overage": 100})
    account = make_account(plan)
    assert limiter.admit(account)
    account.time_zone = "Asia/Tokyo"
    account.save()
    site.wait(4 * HOUR)
    assert limiter.admit(account)
    assert account.usage()[0].amount == 150  # 15 hours
    limit = plan.limits.get()
    limit.algorithm = algorithm
    limit.save()
    site.wait(1)
    assert limiter.admit(account, cost=230)
    assert billed(site, account) == {}


@pytest.mark.parametrize("algorithm", ["fixed_window", "sliding_window", "sliding_log"])
def test_overage_uses_up_nothing_of_a_larger_plan(site, algorithm):
    account, _ = upgrade(site, "month", algorithm, "overage", 15, str, after=10, new="20/month")
    assert billed(site, account) == {"overage": 5}


def test_nor_does_todays_overage_when_a_day_replaces_the_month(site):
    account, _ = upgrade(site, "month", "fixed_window", "overage", 15, str, after=10, new="20/day")
    assert billed(site, account) == {"overage": 5}


def on_plans(site, *limits):
    """An account on the first of these, and a function that moves it to another and calls."""
    terms = [{"rate": rate, "algorithm": algorithm, "overage": None} for rate, algorithm in limits]
    plans = [make_plan(each, slug=f"plan-{n}") for n, each in enumerate(terms)]
    account = make_account(plans[0])

    def move(to, cost=0):
        site.wait(RECOVERY)
        account.change_plan(plans[to])
        site.wait(1)
        assert not cost or limiter.admit(account, cost=cost)
        site.run_for(periodic.INTERVAL)

    return account, move


@pytest.mark.parametrize(("before", "after", "due"), [(40, 5, {}), (5, 40, {"overage": 2})])
def test_a_slow_call_keeps_its_terms_when_a_fixed_window_takes_over(site, before, after, due):
    limits = (f"{before}/month", "sliding_window"), (f"{after}/month", "fixed_window")
    account, move = on_plans(site, *limits)
    call = SlowCall(account, 7)
    move(1)
    call.end()
    assert billed(site, account) == due


def test_it_pushes_out_only_the_units_that_each_later_plan_had_no_room_for(site):
    account, move = on_plans(site, *((r, "fixed_window") for r in ("10/day", "10/month", "5/day")))
    call = SlowCall(account, 6)
    move(1, cost=3)  # 9 of 10
    move(2, cost=1)  # 10 of 5
    call.end()
    assert billed(site, account) == {"overage": 1}


def test_two_slow_calls_on_two_plans_are_each_billed_by_their_own(site):
    account, move = on_plans(
        site, *((r, "fixed_window") for r in ("5/day", "20/month", "30/month"))
    )
    first = SlowCall(account, 5)
    move(1)
    second = SlowCall(account, 8)
    move(2, cost=1)
    second.end()
    site.run_for(periodic.INTERVAL)
    first.end()
    assert billed(site, account) == {}


def test_a_slow_call_outlasts_a_new_billing_day_and_a_new_amount(site):
    account, move = on_plans(site, ("5/day", "fixed_window"), ("20/day", "fixed_window"))
    call = SlowCall(account, 7)
    site.wait(RECOVERY)
    account.billing_day = 2
    account.save()
    move(1)
    later = SlowCall(account, 1)
    site.run_for(periodic.INTERVAL)
    call.end()
    later.end()
    assert billed(site, account) == {"overage": 2}
