"""A Redis rebuilt from SQL has what the lost one had, after edits and with credits or overage."""

from datetime import timedelta

import pytest
from django.core.cache import cache

from ratelimits import limiter, runtime
from ratelimits.engine import io
from ratelimits.engine.budget import Budget
from ratelimits.engine.counters import Counter, Credit, identify
from ratelimits.engine.store import store
from ratelimits.limiter.meters import Payer
from ratelimits.models import Run
from ratelimits.policy.accounts import account_counters
from ratelimits.reporting import periodic
from ratelimits.reporting.usage import quotas
from tests.support.policy import make_plan, statuses

pytestmark = [pytest.mark.django_db, pytest.mark.usefixtures("redis_server")]
DAY = 86400


def lose_redis():
    periodic.run()
    cache.clear()
    periodic.run()


def left(client):
    return statuses(client, 32).count(200)


@pytest.mark.parametrize("runs", [True, False], ids=["runs in between", "one run"])
@pytest.mark.parametrize(
    ("plans", "expected"),
    [
        ([["30/day"], ["30/month"]], 30 - 6),
        ([["30/day"], ["30/week", "30/month"]], 30 - 6),
        ([["30/day", "30/month"], ["30/month"]], 30 - 6),
        ([["30/month"], ["30/day"], ["30/month"]], 30 - 9),
        ([["30/month"], ["30/day", "30/week"], ["30/month"]], 30 - 9),
        ([["30/day"], [{"rate": "30/week", "algorithm": "sliding_window"}]], 30 - 6),
        ([["30/day"], [{"rate": "30/day", "algorithm": "sliding_log"}]], 30 - 6),
    ],
    ids=str,
)
@pytest.mark.parametrize("lost", [True, False], ids=["lost", "kept"])
def test_use_follows_a_change_of_plan(clock, customer, plans, expected, runs, lost):
    client = customer()
    for number, limits in enumerate(plans):
        client.account.change_plan(make_plan(*limits, slug=f"plan-{number}"))
        assert statuses(client, 3) == [200] * 3
        clock.advance(1)
        if runs:
            periodic.run()
    lose_redis() if lost else periodic.run()
    assert left(client) == expected


def test_the_short_window_after_a_new_billing_day_stays_short(clock, customer):
    client = customer("31/month")
    statuses(client, 1)
    client.account.billing_day = 11
    client.account.save()
    statuses(client, 1)
    periodic.run()
    clock.advance(17 * DAY)  # to 1 February, ten days before the new edge
    assert statuses(client, 2) == [200] * 2
    lose_redis()
    assert left(client) == 10 - 2


class TestCreditsAndOverage:
    @pytest.fixture
    def quota(self, clock):
        credits = (Credit(1, 40), Credit(2, 30, clock.now + DAY))
        rate = limiter.Rate.parse("100/month")
        [counter] = identify([Counter(rate, meter="tokens", overage=20, credits=credits)])
        return counter

    def charge(self, quota, units):
        return limiter.charge(Payer([(quota, "a1")], "a1").dump(), units, meter="tokens")

    def used(self, quota):
        """Of the quota, of the credit that expires, and of the other."""
        seen = io.run(store().peek(False, Budget([quota]), ("a1",)))
        return [reading.used for reading in (*seen.readings, *seen.credits)]

    @pytest.mark.parametrize(
        ("charges", "used"),
        [([60], [60, 0, 0]), ([60, 60], [100, 20, 0]), ([90, 50, 40], [110, 30, 40])],
    )
    def test_each_unit_stays_where_it_was_paid(self, quota, charges, used):
        for units in charges:
            self.charge(quota, units)
            periodic.run()
        assert self.used(quota) == used
        lose_redis()
        assert self.used(quota) == used

    def test_a_spent_credit_stays_spent_in_later_periods(self, clock, quota):
        self.charge(quota, 155)
        periodic.run()
        clock.advance(timedelta(days=70).total_seconds())
        self.charge(quota, 105)
        lose_redis()
        assert self.used(quota)[::2] == [100, 30]

    def test_an_outage_shares_what_is_left_and_then_pays_from_credits(self, own_redis, quota):
        self.charge(quota, 150)
        periodic.run()
        Run.objects.update(processes=2)
        own_redis.kill()
        runtime.reset()
        ticket, served = Payer([(quota, "a1")], "a1").dump(), 0
        with pytest.raises(limiter.Refused):
            while served < 100:
                limiter.reserve(ticket, 1, meter="tokens").settle(1)
                served += 1
        assert served == (20 + 20) // 2
        own_redis.start()
        store()._tick()
        periodic.run()
        assert self.used(quota) == [100, 30, 40]


def test_a_replaced_quota_gives_its_old_use_to_no_other_when_both_are_restored(clock, customer):
    client = customer("30/month")
    statuses(client, 9)
    clock.advance(8 * DAY)
    statuses(client, 1)
    client.account.change_plan(make_plan({"rate": "30/week", "algorithm": "sliding_log"}, slug="b"))
    statuses(client, 1)
    before = limiter.charge(client.account, 0).remaining
    lose_redis()
    assert before <= left(client) <= 29


def test_a_reset_also_forgets_the_quota_that_was_replaced(clock, customer):
    client = customer("30/day")
    statuses(client, 6)
    client.account.change_plan(make_plan("30/month", slug="monthly"))
    quotas.reset(account_counters(client.account.pk))
    statuses(client, 1)
    lose_redis()
    assert left(client) == 29


def test_a_new_algorithm_is_not_charged_for_what_would_have_drained(clock, customer):
    client = customer("30/day")
    statuses(client, 10)
    clock.advance(DAY / 3)
    client.account.change_plan(make_plan({"rate": "30/day", "algorithm": "token_bucket"}, slug="b"))
    statuses(client, 1)
    periodic.run()
    assert left(client) == 29
