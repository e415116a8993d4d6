"""Edits that a client meets only later, since it makes no call or is refused."""

from unittest import mock

import pytest
from django.contrib.auth import get_user_model
from django.test import Client

from ratelimits import limiter
from ratelimits.limiter import Tenant
from ratelimits.models import Account, Alert, AlertRule, Limit, Membership
from ratelimits.reporting import periodic
from ratelimits.reporting.usage import opening
from tests.promises.ledger import DAY, HOUR
from tests.promises.site import RECOVERY, is_served
from tests.support.policy import keyed_client, make_account, make_plan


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
    return Tenant("acme", request.headers.get("Plan", "daily"))


def tenant_on(plan):
    return Client(headers={"Plan": plan})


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


def test_an_added_limit_opens_no_empty_month_that_a_new_billing_day_must_wait_for(site):
    plan = make_plan("300/month")
    account = make_account(plan)
    assert limiter.admit(account, cost=10)
    wait(site, 32 * DAY)  # to 9 April
    Limit.objects.create(plan=plan, rate="100000/year")
    wait(site, DAY)
    edit(account, billing_day=20)
    assert limiter.admit(account, cost=150)
    wait(site, 11 * DAY)
    assert limiter.admit(account, cost=300)


def test_an_edit_on_another_meter_leaves_the_latest_day_to_take_over(site):
    plan = make_plan("10/day", {"rate": "50/day", "meter": "tokens"})
    account = make_account(plan)
    assert limiter.admit(account, cost=10)
    limiter.charge(account, 1, meter="tokens")
    wait(site, 60 * HOUR)
    for meter in ("tokens", "cost"):
        edit(plan.limits.get(meter=meter), rate="12/month")
        wait(site, periodic.INTERVAL)
    assert not limiter.admit(account, cost=3)


def test_a_month_takes_over_when_it_comes_out_of_shadow(site):
    plan = make_plan("10/day")
    account = make_account(plan)
    assert limiter.admit(account, cost=10)
    wait(site, 60 * HOUR)
    month = Limit.objects.create(plan=plan, rate="12/month", shadow=True)
    wait(site, periodic.INTERVAL)
    edit(month, shadow=False)
    wait(site, periodic.INTERVAL)
    assert not limiter.admit(account, cost=3)


@pytest.mark.parametrize("change", ["deleted", "cut", "a limit is added"])
def test_a_tenants_bucket_is_never_slowed_to_another_plans_rate(site, configure, change):
    """It is on "pro", and its key's account is on a small plan that is also the default."""

    def plan(slug, amount, **fields):
        limit = {"rate": f"{amount}/day", "burst": amount, "per": per}
        return make_plan(limit, slug=slug, **fields)

    per = "key" if change == "a limit is added" else "account"
    configure(IDENTIFY=f"{__name__}.as_a_tenant")
    pro, client = plan("pro", 2400), keyed_client(make_account(plan("s", 24, default_for="users")))
    client.defaults["HTTP_PLAN"] = "pro"
    assert is_served(client, 2400)
    wait(site, periodic.INTERVAL)
    if change == "a limit is added":
        Limit.objects.create(plan=pro, rate="1000000/month")
    else:
        client.defaults["HTTP_PLAN"] = plan("new-pro", 2400).slug
        pro.delete() if change == "deleted" else edit(pro.limits.get(), rate="24/day")
    wait(site, 25 * HOUR)
    wait(site, periodic.INTERVAL)
    assert is_served(client, 1000)


@pytest.mark.parametrize("rate", ["1000/minute", "1000/month"])
def test_no_alert_is_about_a_plan_that_a_tenant_has_left(site, configure, rate):
    configure(IDENTIFY=f"{__name__}.as_a_tenant")
    free, _ = make_plan("10/day", slug="free"), make_plan(rate, slug="pro")
    AlertRule.objects.create(name="Quotas", kind="quota")
    assert is_served(tenant_on("free"), 5)
    wait(site, 60)
    assert is_served(tenant_on("pro"), 500)
    wait(site, 30)
    edit(free.limits.get(), rate="100/week")
    wait(site, 30)
    assert not Alert.objects.exists()


@pytest.mark.parametrize("algorithm", ["fixed_window", "sliding_window", "token_bucket"])
def test_what_a_month_took_from_a_days_earlier_algorithm_outlives_redis(site, algorithm):
    plan = make_plan({"rate": "100/day", "algorithm": "sliding_window"})
    account = make_account(plan)
    assert limiter.admit(account, cost=10)
    wait(site, 5 * HOUR)  # past midnight, so a fixed day has none of it
    edit(plan.limits.get(), algorithm="fixed_window")
    wait(site, HOUR)
    edit(plan.limits.get(), rate="12/month", algorithm=algorithm)
    wait(site, periodic.INTERVAL)
    assert not limiter.admit(account, cost=3)
    empty_redis(site)
    assert not limiter.admit(account, cost=3)
    assert limiter.admit(account, cost=2)
