"""The first calls after an outage, which come before any job has looked at what Redis kept."""

from unittest import mock

import pytest

from ratelimits import limiter
from ratelimits.engine.backends.server import Unavailable
from ratelimits.engine.store import store
from ratelimits.models import Run
from ratelimits.reporting import periodic
from ratelimits.reporting.usage.recovery import marks, restore
from tests.promises.machine import STARTS
from tests.promises.site import RECOVERY, Site
from tests.support.policy import keyed_client, make_account, make_plan


@pytest.mark.parametrize("starts_meanwhile", [False, True])
def test_a_spent_quota_is_spent_from_the_moment_that_redis_returns_empty(redis, starts_meanwhile):
    with Site(redis, STARTS[0]) as site:
        account = make_account(make_plan("10/month"))
        assert limiter.admit(account, cost=10)
        site.wait(RECOVERY)
        periodic.run()
        site.stop_redis()
        if starts_meanwhile:
            site.restart()
        site.wait(RECOVERY)
        assert not limiter.admit(account)
        site.start_redis()
        store()._tick()
        decision = limiter.admit(account)
        assert (decision.allowed, decision.degraded) == (False, False)


@pytest.mark.parametrize("has_failed", [False, True])
def test_it_stays_spent_for_a_new_process_while_another_restores_quotas(redis, has_failed):
    with Site(redis, STARTS[0]) as site:
        account = make_account(make_plan("10/month"))
        assert limiter.admit(account, cost=10)
        periodic.run()
        site.wait(RECOVERY)
        redis.client.flushall()
        site.restart()
        marks.check_for_loss()  # as the other one does, before its first repair
        if has_failed:
            with mock.patch.object(store(), "restore", side_effect=Unavailable("It timed out.")):
                restore.repair()
        assert not limiter.admit(account)


@pytest.mark.parametrize(("used", "served"), [(14, 0), (13, 1), (10, 2)])
def test_a_share_of_capped_overage_is_of_what_was_left(site, used, served):
    account = make_account(make_plan({"rate": "10/month", "overage": 4}))
    assert limiter.admit(account, cost=used)
    periodic.run()
    site.stop_redis()
    site.restart()
    Run.objects.update(processes=3)
    assert sum(bool(limiter.admit(account)) for _ in range(5)) == served


@pytest.mark.parametrize("used", [500, 300])
def test_the_usage_view_shows_a_whole_quota_and_not_one_share(site, used):
    account = make_account(make_plan("500/month"))
    client = keyed_client(account)
    assert limiter.admit(account, cost=used)
    periodic.run()
    site.stop_redis()
    site.restart()
    Run.objects.update(processes=3)
    limiter.admit(account, cost=1000)
    (limit,) = client.get("/limits/usage/").json()["limits"]
    assert (limit["used"], limit["remaining"]) == (used, 500 - used)
