"""A call that is under way when its plan changes is billed as if it had ended at once."""

import pytest

from ratelimits import limiter
from ratelimits.reporting import periodic
from tests.promises.ledger import HOUR
from tests.promises.site import RECOVERY, SlowCall
from tests.support.policy import make_account, make_plan


def upgrade(site, period, algorithm, pays_by, before, begin, after, new="900/month"):
    """From 10 in the period. Returns the account, and what `begin` did."""
    old = {"rate": f"10/{period}", "algorithm": algorithm, "overage": 100}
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


@pytest.mark.parametrize("pays_by", ["from_credits", "overage"])
@pytest.mark.parametrize(
    ("period", "algorithm"),
    [
        ("day", "fixed_window"),
        ("month", "fixed_window"),
        ("month", "sliding_window"),
        ("month", "token_bucket"),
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

    account, call = upgrade(site, "day", algorithm, "overage", 0, begin, after, new)
    call.end()
    assert billed(site, account) == ({"overage": due} if due else {})


def test_the_rest_of_a_reservation_has_the_room_that_has_freed_since(site):
    def begin(account):
        site.wait(20 * HOUR)
        return limiter.reserve(account, 1).ticket

    account, ticket = upgrade(site, "day", "sliding_log", "overage", 8, begin, 1, new="100/day")
    site.wait(10 * HOUR)
    limiter.settle(ticket, 9)
    assert billed(site, account) == {}


@pytest.mark.parametrize("algorithm", ["sliding_window", "token_bucket"])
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
