"""Redis draws on credits for estimates, and a statement for final figures. They must agree."""

import pytest

from ratelimits import limiter
from ratelimits.reporting import periodic
from ratelimits.reporting.usage.tallies import tallies
from tests.promises.ledger import HOUR, MINUTE
from tests.support.policy import make_account, make_plan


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
    site.wait(30 * MINUTE)
    periodic.run()
    assert account.statement().lines["cost"].from_credits == 38
    assert limiter.charge(account, 0).remaining == 17


def test_credits_stay_spent_while_their_usage_is_on_its_way(site):
    account = make_account(make_plan("0/day"))
    account.credits.create(meter="cost", units=40)
    limiter.reserve(account, 9).settle(5)
    tallies().flush()
    limiter.charge(account, 30)
    tallies().charges.clear()  # as if the call had yet to end
    periodic.run()
    site.wait(14 * MINUTE)
    periodic.run()
    assert limiter.charge(account, 0).remaining == 5


def test_credits_stay_spent_behind_use_that_only_redis_has(site):
    account = make_account(make_plan({"rate": "100/day", "algorithm": "sliding_window"}))
    limiter.charge(account, 100)
    tallies().charges.clear()  # as from before an upgrade
    account.credits.create(meter="cost", units=40)
    limiter.reserve(account, 40).settle(30)
    periodic.run()
    site.wait(HOUR)
    periodic.run()
    assert limiter.charge(account, 0).remaining == 10


def test_use_that_the_statement_puts_on_credits_does_not_stay_on_the_quota_too(site):
    account = make_account(make_plan("2/day"))
    account.credits.create(meter="cost", units=40)
    first = limiter.reserve(account, 3)
    limit = account.plan.limits.get()
    limit.rate = "50/day"
    limit.save()
    site.wait(1)
    second = limiter.reserve(account, 8)
    first.settle(25)
    second.settle(0)
    for _ in range(2):
        periodic.run()
        site.wait(30)
    assert limiter.charge(account, 0).remaining == 50 + 40 - 25
