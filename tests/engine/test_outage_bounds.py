"""The least that is served and the most that overshoots without Redis, as failures.md states."""

import contextlib

import pytest
from django.contrib.auth.models import User
from django.test import Client

from ratelimits import limiter
from ratelimits.engine import io
from ratelimits.engine.backends.location import Location
from ratelimits.engine.backends.server import Server
from ratelimits.engine.budget import Budget
from ratelimits.engine.counters import Counter, identify
from ratelimits.engine.store import Store, store
from ratelimits.models import Endpoint, Limit, Run
from ratelimits.reporting.usage.tallies import tallies
from tests.support.policy import keyed_client, make_account, make_plan, statuses

ALGORITHMS = ["token_bucket", "fixed_window", "sliding_window", "sliding_log"]


def meet(server, processes):
    """Have Redis tell this process that so many are live."""
    for number in range(processes):
        server.beat(f"process-{number}", True)


@pytest.fixture
def outage(own_redis, clock):
    def begin(processes):
        meet(store().server, processes)
        own_redis.kill()

    return begin


@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_each_process_admits_its_share(own_redis, clock, algorithm):
    # limit, cost, calls that one of four processes admits
    table = [(100, 1, 25), (10, 1, 3), (1, 1, 1), (100, 10, 2), (100, 60, 1), (100, 100, 1)]
    table += [(100, 101, 0), (0, 1, 0)]
    stores = [Store(Server(Location.of("default"), 5, False)) for _ in range(4)]
    for one in stores:
        meet(one.server, 4)
    own_redis.kill()
    for amount, cost, calls in table:
        rate = limiter.Rate.parse(f"{amount}/hour", algorithm=algorithm)
        budget, subjects = Budget(identify([Counter(rate)])), (f"x{amount}-{cost}",)
        for one in stores:
            made = [io.run(one.hit(False, budget, subjects, cost)) for _ in range(30)]
            assert sum(map(bool, made)) == calls, (amount, cost)
            assert all(decision.degraded for decision in made)


def test_a_process_that_starts_in_an_outage_takes_a_share_of_a_short_limit(db, own_redis, clock):
    Run.objects.update(processes=4)
    own_redis.kill()
    assert sum(bool(limiter.hit("a", "100/hour")) for _ in range(30)) == 25


def test_a_large_cost_passes_while_any_of_the_share_is_left(outage):
    outage(4)
    assert all(limiter.hit("a", "100/hour") for _ in range(24))
    assert limiter.hit("a", "100/hour", cost=60)  # 84 in all: the share, plus the cost, less one
    assert not limiter.hit("a", "100/hour")
    assert not limiter.hit("a", "100/hour", cost=60)


def test_a_bucket_refills_at_its_share_of_the_rate(outage, clock):
    outage(4)
    rate = limiter.Rate.parse("40/minute", burst=80)
    assert sum(bool(limiter.hit("a", rate)) for _ in range(80)) == 20
    clock.advance(60)
    assert sum(bool(limiter.hit("a", rate)) for _ in range(80)) == 10


def test_a_share_comes_on_top_of_what_was_spent_before(outage):
    assert all(limiter.hit("a", "100/hour") for _ in range(99))
    outage(4)
    assert sum(bool(limiter.hit("a", "100/hour")) for _ in range(100)) == 25


def test_a_process_that_never_heard_of_the_others_admits_the_whole_limit(own_redis, clock):
    own_redis.kill()
    assert sum(bool(limiter.hit("a", "100/hour")) for _ in range(120)) == 100


@pytest.mark.parametrize("calls", [5, 6], ids=["spent the last", "was refused"])
def test_a_spent_client_stays_refused_until_its_limit_frees(outage, clock, calls):
    for _ in range(calls):
        limiter.hit("a", "5/hour")
    outage(2)
    clock.advance(3000)
    assert limiter.hit("a", "5/hour").retry_after == 600
    clock.advance(600)
    assert limiter.hit("a", "5/hour")


def test_slots_are_shared_out_and_those_held_before_are_not_counted(outage):
    with contextlib.ExitStack() as held:
        for _ in range(5):
            held.enter_context(limiter.slot("a", "5 concurrent"))
        outage(4)
        held.enter_context(limiter.slot("a", "5 concurrent"))
        with limiter.slot("a", "5 concurrent"), pytest.raises(limiter.Refused):
            held.enter_context(limiter.slot("a", "5 concurrent"))
        assert held.enter_context(limiter.slot("a", "5 concurrent")).decision.degraded


def log_in(password, name="ada", path="/login/"):
    return Client().post(path, {"username": name, "password": password}).status_code


@pytest.mark.parametrize("on_outage", ["local", "allow", "refuse"])
def test_logins_get_their_share_whatever_on_outage_says(db, configure, outage, on_outage):
    configure(ON_OUTAGE=on_outage)
    User.objects.create_user("ada", password="right")
    outage(2)
    assert [log_in("right") for _ in range(8)] == [302] * 8
    assert [log_in("wrong") for _ in range(5)] == [200] * 3 + [429] * 2  # 5 for each name


def test_a_lockout_outlasts_redis(db, outage):
    User.objects.create_user("ada", password="right")
    assert [log_in("wrong") for _ in range(5)] == [200] * 5
    outage(2)
    assert log_in("right") == 429


@pytest.mark.parametrize("path", ["/plain/", "/api/lookup/"])
@pytest.mark.parametrize("site", ["local", "allow", "refuse"])
@pytest.mark.parametrize("own", ["", "local", "allow", "refuse"])
def test_on_outage_of_the_site_and_of_an_endpoint(db, configure, path, site, own, no_redis):
    configure(no_redis, ON_OUTAGE=site)
    Endpoint.objects.create(match=path, on_outage=own)
    client = keyed_client(make_account(make_plan("2/hour")))
    expected = {"local": [200, 200, 429], "allow": [200] * 3, "refuse": [503] * 3}
    assert statuses(client, 3, path) == expected[own or site]


def test_refuse_says_when_to_retry_and_spares_the_admin(db, configure, no_redis):
    configure(no_redis, ON_OUTAGE="refuse")
    plan = make_plan("100/hour", default_for="anonymous")
    make_plan("100/hour", slug="users", default_for="users")
    Endpoint.objects.create(match="/health/", exempt=True)
    User.objects.create_superuser("ada", password="right")
    client = Client()

    refused = client.get("/plain/")
    assert (refused.status_code, refused["Retry-After"]) == (503, "1")
    assert refused.json()["error"]["code"] == "unavailable"
    assert client.get("/health/").status_code == 200
    assert client.get("/admin/login/").status_code == 200
    assert client.post("/admin/login/", {"username": "ada", "password": "right"}).status_code == 302
    for page in ("", "ratelimits/plan/", f"ratelimits/plan/{plan.pk}/change/"):
        assert client.get(f"/admin/{page}").status_code == 200


def test_refuse_leaves_a_shadow_limit_harmless(db, configure, no_redis):
    configure(no_redis, ON_OUTAGE="refuse")
    client = keyed_client(make_account(make_plan({"rate": "1/hour", "shadow": True})))
    assert statuses(client, 3) == [200] * 3


def test_what_allow_served_is_charged_to_quotas_less_refunds(db, configure, own_redis, clock):
    configure(ON_OUTAGE="allow")
    plan = make_plan("100/day")
    Limit.objects.create(plan=plan, rate="1000/hour")
    Endpoint.objects.create(match="lookup", cost=10)
    Endpoint.objects.create(match="report", cost=7, charge="failures")
    client = keyed_client(make_account(plan))
    own_redis.kill()
    assert statuses(client, 3) + statuses(client, 2, "/api/report/") == [200] * 5
    own_redis.start()
    for _ in range(2):
        store()._tick()
    tallies().flush()
    tallies().keeper.tick()
    assert client.get("/plain/")["RateLimit-Remaining"] == "69"


def test_freeing_a_slot_in_an_outage_does_not_open_a_quota(outage):
    assert limiter.hit("a", "10/day", cost=8)
    with limiter.slot("a", "5 concurrent"):
        outage(1)
    assert [bool(limiter.hit("a", "10/day")) for _ in range(3)] == [True, True, False]
