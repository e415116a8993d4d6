"""Edits that a client meets only later, since it makes no call or is refused."""

from unittest import mock

import pytest
from django.contrib.auth import get_user_model
from django.test import Client

from ratelimits import limiter
from ratelimits.limiter import Tenant
from ratelimits.models import Account, Limit, Membership
from ratelimits.reporting import periodic
from ratelimits.reporting.usage import opening
from tests.promises.ledger import DAY, HOUR
from tests.promises.site import RECOVERY
from tests.support.policy import keyed_client, make_account, make_plan


def is_served(client, cost=1):
    return client.get(f"/api/middleware/?cost={cost}").status_code == 200


def wait(site, seconds):
    """The run comes before and after, and the site starts at 21:00."""
    periodic.run()
    site.wait(seconds)
    periodic.run()


def empty_redis(site):
    site.redis.client.flushall()
    site.wait(RECOVERY)


def edit(limit, **fields):
    vars(limit).update(fields)
    limit.save()


def signed_in(account=None):
    client, user = Client(), get_user_model().objects.create(username="ada")
    if account:
        Membership.objects.create(user=user, account=account)
    client.force_login(user)
    return client


def by_editing_the_limit(plan):
    edit(plan.limits.get(), rate="12/month")


def by_adding_a_limit(plan):
    Limit.objects.create(plan=plan, rate="12/month", per=plan.limits.get().per)


def by_replacing_the_limit(plan):
    old = plan.limits.get()
    by_adding_a_limit(plan)
    old.delete()


def by_moving_in_bulk(plan):
    monthly = make_plan({"rate": "12/month", "per": plan.limits.get().per}, slug="monthly")
    Account.objects.change_plan(monthly)


@pytest.mark.parametrize("per", ["account", "key"])
@pytest.mark.parametrize(
    "change", [by_editing_the_limit, by_adding_a_limit, by_replacing_the_limit, by_moving_in_bulk]
)
def test_a_month_starts_with_a_day_that_was_over_before_the_edit(site, change, per):
    plan = make_plan({"rate": "10/day", "per": per})
    client = keyed_client(make_account(plan))
    assert is_served(client, 10)
    wait(site, 60 * HOUR)
    change(plan)
    wait(site, periodic.INTERVAL)
    assert not is_served(client, 3)
    assert is_served(client, 2)


def test_what_a_refusal_took_over_the_next_morning_outlives_redis(site):
    plan = make_plan("10/day")
    client = keyed_client(make_account(plan))
    assert is_served(client, 10)
    wait(site, 12 * HOUR)
    edit(plan.limits.get(), algorithm="sliding_window")
    assert not is_served(client)
    wait(site, 2 * HOUR)
    empty_redis(site)
    assert not is_served(client)


def as_a_tenant(request):
    return Tenant("acme", "daily")


def with_a_rotated_key(account):
    first = keyed_client(account).key
    _, secret = first.rotate()
    first.delete()
    return Client(headers={"X-API-Key": secret})


@pytest.mark.parametrize(
    ("per", "make_client"),
    [
        pytest.param("account", lambda account: signed_in(), id="a user with no account"),
        pytest.param("account", None, id="a tenant"),
        pytest.param("user", signed_in, id="a member"),
        pytest.param("user", keyed_client, id="a key with no user"),
        pytest.param("key", signed_in, id="a member with no key"),
        pytest.param("key", with_a_rotated_key, id="a key whose first is deleted"),
        pytest.param("everyone", keyed_client, id="everyone"),
    ],
)
def test_each_kind_of_client_keeps_its_use(site, configure, per, make_client):
    plan = make_plan(
        {"rate": "10/day", "per": per}, slug="daily", default_for="users" if make_client else ""
    )
    if not make_client:
        configure(IDENTIFY=f"{__name__}.as_a_tenant")
    client = make_client(make_account(plan)) if make_client else Client()
    assert is_served(client, 10)
    wait(site, HOUR)
    by_editing_the_limit(plan)
    wait(site, 3 * DAY)
    assert not is_served(client, 3)
    assert is_served(client, 2)


def test_so_does_a_key_under_its_cap(site):
    client = keyed_client(make_account(make_plan({"rate": "100/week", "per": "key"})))
    cap = Limit.objects.create(key=client.key, rate="10/day")
    assert is_served(client, 10)
    wait(site, HOUR)
    edit(cap, algorithm="sliding_window")
    wait(site, 7 * HOUR)
    empty_redis(site)
    assert not is_served(client)


@pytest.mark.parametrize(("amount", "used"), [(240, 2300), (4800, 400)])
def test_a_bucket_of_a_user_with_no_account_is_restored_at_its_new_amount(site, amount, used):
    plan = make_plan({"rate": "2400/day", "burst": 2400}, default_for="users")
    client = signed_in()
    assert is_served(client, 2400)
    edit(plan.limits.get(), rate=f"{amount}/day")
    wait(site, 10 * HOUR)
    empty_redis(site)
    assert client.get("/limits/usage/").json()["limits"][0]["used"] == pytest.approx(used, abs=1)


def test_later_runs_do_not_open_an_edited_bucket_again(site):
    plan = make_plan({"rate": "3000/month", "algorithm": "token_bucket"})
    assert limiter.admit(make_account(plan), cost=2500)
    periodic.run()
    edit(plan.limits.get(), rate="100/day")
    wait(site, 2 * DAY)
    with mock.patch.object(opening, "open_in_redis") as opened:
        wait(site, DAY)
    opened.assert_not_called()
