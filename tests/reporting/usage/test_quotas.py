import threading
from datetime import UTC, datetime
from unittest import mock

import pytest
from django.core.cache import cache
from django.db import connection
from django.test import Client

from ratelimits import limiter, runtime
from ratelimits.engine.backends.server import Unavailable
from ratelimits.engine.store import store
from ratelimits.models import Endpoint, Hold, Limit, Override, Quota, Run
from ratelimits.models.history import moment
from ratelimits.policy.accounts import account_counters
from ratelimits.reporting import health, periodic
from ratelimits.reporting.usage import collection, quotas
from ratelimits.reporting.usage.recovery import restore
from ratelimits.reporting.usage.reports.series import near_quota
from ratelimits.reporting.usage.tallies import tallies
from tests.reporting.usage.traffic import total
from tests.support.policy import make_account, make_plan, statuses
from tests.support.servers import RedisServer, eventually
from tests.support.topologies import Cluster

pytestmark = [pytest.mark.django_db, pytest.mark.usefixtures("redis_server")]


def left(client):
    """How many more calls pass."""
    return statuses(client, 12).count(200)


def spend(client, calls):
    assert statuses(client, calls) == [200] * calls
    periodic.run()


def watching():
    """Returns the process's background job, which has seen Redis once."""
    tick = tallies().keeper.tick
    tick()

    def next_tick():
        tallies().flush()
        Run.objects.update(collected_at=0)
        tick()

    return next_tick


def snapshot(redis):
    """Returns a function that puts Redis back to now, as a restart from an old dump does."""
    dumps = [
        (key, redis.client.pttl(key), redis.client.dump(key)) for key in redis.client.keys("*")
    ]

    def roll_back():
        redis.client.flushall()
        for dump in dumps:
            redis.client.restore(*dump)

    return roll_back


def test_a_checkpoint_describes_the_quota(host, clock, customer):
    client = customer("100/minute", "10/month", {"rate": "5/day", "shadow": True})
    spend(client, 3)
    assert Quota.objects.values_list(
        "subject", "plan", "limit", "limit_id", "amount", "used", "ends_at"
    ).get() == (
        client.account.subject,
        "acme-plan",
        "10/month",
        Limit.objects.get(rate="10/month").pk,
        10,
        3,
        datetime(2031, 2, 1, tzinfo=UTC),
    )


@pytest.mark.parametrize(
    "limit",
    [
        "10/day",
        "10/month",
        {"rate": "10/day", "meter": "requests"},
        {"rate": "10/day", "per": "key"},
        {"rate": "10/day", "per": "everyone"},
        {"rate": "10/day", "algorithm": "sliding_window"},
        {"rate": "10/day", "algorithm": "sliding_log"},
        {"rate": "10/day", "algorithm": "token_bucket"},
    ],
    ids=str,
)
def test_use_comes_back_after_cache_clear_and_adds_to_what_came_since(clock, customer, limit):
    client = customer(limit)
    spend(client, 4)
    cache.clear()
    spend(client, 2)
    periodic.run()
    assert left(client) == 4


def test_an_idle_account_comes_back_on_the_real_clock(customer):
    client = customer("10/month")
    client.account.time_zone, client.account.billing_day = "Asia/Kolkata", 17
    client.account.save()
    spend(client, 4)
    cache.clear()
    periodic.run()
    assert left(client) == 6


def test_users_and_tenants_come_back_but_addresses_are_not_stored(clock, configure, admin_client):
    configure(IDENTIFY="tests.reporting.usage.traffic.tenant_by_header")
    make_plan("10/day", default_for="users")
    make_plan("10/day", slug="anonymous", default_for="anonymous")
    clients = (admin_client, Client(headers={"X-Org": "Initech"}), Client())
    for client in clients:
        spend(client, 4)
    cache.clear()
    periodic.run()
    assert [left(client) for client in clients] == [6, 6, 10]
    assert sorted(Quota.objects.values_list("name", flat=True)) == ["", "Initech Ltd"]


def test_a_meter_charged_outside_a_request_comes_back(clock, customer):
    account = customer({"rate": "1000/month", "meter": "tokens"}).account
    limiter.charge(account, 900, meter="tokens")
    periodic.run()
    cache.clear()
    periodic.run()
    assert limiter.charge(account, 1, meter="tokens").remaining == 99
    assert Quota.objects.values_list("plan", "limit").get() == ("acme-plan", "1000/month, tokens")


def test_without_time_zone_support(settings, clock, customer):
    settings.USE_TZ, settings.TIME_ZONE = False, "Asia/Tokyo"
    client = customer("10/day")
    spend(client, 4)
    cache.clear()
    periodic.run()
    assert left(client) == 6


def test_one_evicted_key_comes_back_when_its_account_calls(redis_server, clock, customer):
    client = customer("10/day")
    spend(client, 4)
    assert redis_server.client.delete(*redis_server.client.keys(f"*{{{client.account.subject}}}*"))
    spend(client, 1)
    assert left(client) == 5


def test_yesterdays_use_does_not_come_back(clock, customer):
    client = customer("10/day", "15/month")
    spend(client, 8)
    clock.advance(86400)
    cache.clear()
    spend(client, 1)
    assert dict(Quota.objects.values_list("limit", "used")) == {"10/day": 1, "15/month": 9}
    assert left(client) == 6


def test_a_bucket_comes_back_less_what_has_drained(clock, customer):
    client = customer({"rate": "10/day", "algorithm": "token_bucket"})
    spend(client, 8)
    clock.advance(43200)
    cache.clear()
    periodic.run()
    assert left(client) == 7


def test_a_new_plan_keeps_the_same_checkpoint(clock, customer):
    client = customer("5/day")
    spend(client, 4)
    client.account.plan = make_plan("10/day", slug="larger")
    client.account.save()
    cache.clear()
    spend(client, 1)
    assert Quota.objects.values_list("plan", "amount", "used").get() == ("larger", 10, 5)


def test_a_spell_at_zero_keeps_the_checkpoint(clock, customer):
    client, limit = customer("10/day"), Limit.objects.get()
    spend(client, 4)
    limit.rate = "0/day"
    limit.save()
    assert statuses(client, 1) == [403]
    periodic.run()
    assert Quota.objects.get().used == 4


@pytest.mark.parametrize("checkpointed", [True, False])
def test_a_rollback_is_made_good_and_counts_nothing_twice(
    redis_server, clock, customer, checkpointed
):
    client = customer("10/day")
    periodic.run()
    statuses(client, 2)
    if checkpointed:
        periodic.run()
    roll_back = snapshot(redis_server)
    spend(client, 3)
    roll_back()
    periodic.run()
    assert left(client) == 5


def test_a_restore_that_dies_is_finished_by_the_next_run(clock, customer):
    client = customer("10/day")
    spend(client, 4)
    cache.clear()
    with mock.patch.object(restore, "repair", side_effect=SystemExit), pytest.raises(SystemExit):
        periodic.run()
    periodic.run()
    assert left(client) == 6


def test_a_checkpoint_that_dies_is_made_by_the_next_run_and_adds_once(clock, customer):
    client = customer("10/day")
    spend(client, 4)
    cache.clear()
    statuses(client, 2)
    with mock.patch.object(restore, "write", side_effect=SystemExit), pytest.raises(SystemExit):
        periodic.run()
    periodic.run()
    assert (Quota.objects.get().used, left(client)) == (6, 4)


def test_a_quiet_run_touches_no_quota(redis_server, clock, customer):
    spend(customer("10/day"), 4)
    with mock.patch.object(store(), "amend") as amend:
        periodic.run()
    amend.assert_not_called()


@pytest.mark.parametrize("lose", ["before", "after", None])
def test_restoring_never_undoes_a_reset(clock, customer, lose):
    client, other = customer("10/day"), customer("10/day", slug="other")
    spend(other, 4)
    spend(client, 10)
    assert statuses(client, 1) == [429]
    if lose == "before":
        cache.clear()
    quotas.reset(account_counters(client.account.pk))
    clock.advance(1)
    if lose == "after":
        cache.clear()
    periodic.run()
    assert (left(client), left(other)) == (10, 6)


@pytest.mark.postgres  # threads cannot share the SQLite one
@pytest.mark.django_db(transaction=True)
def test_a_reset_waits_for_a_restore_under_way(customer):
    client = customer("10/month")
    spend(client, 8)
    counted, repair = account_counters(client.account.pk), restore._repair
    staff = threading.Thread(target=lambda: (quotas.reset(counted), connection.close()))

    def reset_meanwhile(*arguments):
        staff.start()
        staff.join(0.5)  # without the lock, it would be done by now
        return repair(*arguments)

    cache.clear()
    with mock.patch.object(restore, "_repair", reset_meanwhile):
        periodic.run()
    staff.join()
    assert left(client) == 10


def test_use_outlives_a_restart_and_a_reset_during_it_changes_nothing(own_redis, clock, customer):
    client = customer("10/day")
    spend(client, 4)
    own_redis.kill()
    with pytest.raises(Unavailable):
        quotas.reset(account_counters(client.account.pk))
    periodic.run()
    own_redis.start()
    eventually(lambda: health.report()[0].ok)
    periodic.run()
    assert left(client) == 6


def test_a_worker_takes_no_share_of_limits_in_an_outage(clock, customer):
    spend(customer("10/day"), 1)
    cache.clear()
    with mock.patch.object(store(), "run", side_effect=AssertionError):
        periodic.run()
    assert Quota.objects.get().used == 1


def test_on_a_cluster_one_emptied_node_is_noticed(configure, clock, customer):
    with Cluster() as cluster:
        configure(cluster.url, CLUSTER=True)
        clients = [customer("10/day", slug=f"c{n}") for n in range(3)]
        for client in clients:
            spend(client, 4)
        for node in cluster.nodes:
            node.client.flushall()
            periodic.run()
            held = [
                store().command("EXISTS", f"{store().prefix}{{{c.account.subject}}}")
                for c in clients
            ]
            assert held == [1, 1, 1]
        assert [left(client) for client in clients] == [6, 6, 6]
        assert total() == 12


def test_on_a_cluster_a_ticket_ends_the_estimate_of_each_subject(configure):
    """Each subject is charged in a call of its own, and so often in another millisecond."""
    with Cluster() as cluster:
        configure(cluster.url, CLUSTER=True)
        account = make_account(make_plan("9000/day", {"rate": "5000/day", "per": "everyone"}))
        for _ in range(100):
            limiter.settle(limiter.reserve(account, 5).ticket, 1)
        periodic.run()
        assert not Hold.objects.exists()
        assert [quota.used for quota in Quota.objects.all()] == [100, 100]


def test_an_emptied_redis_is_restored_with_no_periodic_run(clock, customer):
    spent, other, tick = customer("10/month"), customer("10/month", slug="other"), watching()
    spend(spent, 7)
    assert statuses(spent, 3) + statuses(other, 4) == [200] * 7
    tallies().flush()
    cache.clear()
    tick()
    clock.advance(2)  # past any refusal that the process remembers
    assert (total(), left(spent), left(other)) == (14, 0, 6)


def test_an_older_dump_is_put_right_with_what_came_since(redis_server, clock, customer):
    client, tick = customer("12/month"), watching()
    spend(client, 2)
    roll_back = snapshot(redis_server)
    tick()
    assert statuses(client, 3) == [200] * 3
    tallies().flush()
    roll_back()
    assert statuses(client, 2) == [200] * 2
    tick()
    assert (total(), left(client)) == (7, 5)


def test_a_new_process_notices_an_older_dump(redis_server, clock, customer):
    client = customer("10/month")
    spend(client, 2)
    roll_back = snapshot(redis_server)
    spend(client, 3)
    runtime.reset()
    roll_back()
    watching()()
    assert left(client) == 5


def test_an_older_dump_does_not_undo_a_reset(redis_server, clock, customer):
    client = customer("10/month")
    spend(client, 8)
    roll_back = snapshot(redis_server)
    quotas.reset(account_counters(client.account.pk))
    spend(client, 1)
    roll_back()
    periodic.run()
    assert left(client) == 9


def test_a_batch_from_before_a_reset_is_history_but_not_quota(clock, customer):
    client = customer("10/month")
    statuses(client, 8)
    tallies().flush()
    tallies().keeper.unsaved.forget(10**6)  # as if another process had sent it
    clock.advance(1)
    quotas.reset(account_counters(client.account.pk))
    spend(client, 1)
    cache.clear()
    periodic.run()
    assert (total(), left(client)) == (9, 9)


def test_an_evicting_redis_is_repaired_and_named(configure, clock, customer):
    evicting = ("maxmemory 4mb", "maxmemory-policy allkeys-lru", "maxmemory-samples 64")
    with RedisServer(*evicting) as redis:
        configure(redis.url)
        client, tick = customer("10/month"), watching()
        [finding] = [finding for finding in health.report() if finding.name == "Eviction"]
        assert finding.ok and "allkeys-lru" in finding.text
        spend(client, 4)
        [key] = redis.client.keys(f"*{{{client.account.subject}}}")
        redis.client.restore(key, 0, redis.client.dump(key), replace=True, idletime=9999)
        redis.client.set("page:new", bytes(100_000))
        page = redis.client.dump("page:new")
        for number in range(500):  # the quota goes first, and then only pages
            redis.client.restore(f"page:{number}", 0, page, idletime=5000)
            if not redis.client.exists(key):
                break
        assert redis.client.delete(*redis.client.keys("page:*")) and not redis.client.exists(key)
        tick()
        assert left(client) == 6
        [finding] = [finding for finding in health.report() if finding.name == "Eviction"]
        assert not finding.ok and "allkeys-lru" in finding.text


def test_refunds_and_unspent_leases_do_not_come_back(clock, customer):
    client = customer("10/day")
    client.account.plan.counting = "leased"
    client.account.plan.save()
    Endpoint.objects.create(match="report", cost=3, charge="failures")
    assert statuses(client, 2, "/api/report/") == [200] * 2
    spend(client, 3)
    runtime.reset()
    cache.clear()
    periodic.run()
    assert left(client) == 7


@pytest.mark.parametrize("algorithm", ["sliding_window", "sliding_log"])
def test_sliding_use_comes_back_and_leaves_when_it_would_have(clock, customer, algorithm):
    client = customer({"rate": "10/day", "algorithm": algorithm})
    spend(client, 6)
    clock.advance(12 * 3600)
    spend(client, 3)
    cache.clear()
    periodic.run()
    assert left(client) == 1
    clock.advance(13 * 3600)
    assert left(client) == 6


class TestWhileRedisIsDown:
    @pytest.fixture
    def client(self, own_redis, clock, customer):
        client = customer("40/month")
        for number in range(4):
            store().server.beat(f"process-{number}", True)
        return client

    def test_a_process_serves_its_share_of_what_redis_last_said_was_left(self, client, own_redis):
        statuses(client, 28)
        own_redis.kill()
        assert left(client) == 3

    @pytest.mark.parametrize(("spent", "share"), [(28, 3), (40, 0)])
    def test_a_new_process_serves_its_share_of_what_sql_says_is_left(
        self, client, own_redis, spent, share
    ):
        periodic.run()
        spend(client, spent)
        own_redis.kill()
        runtime.reset()
        assert left(client) == share

    def test_a_share_ends_once_others_have_spent_the_quota(self, client, own_redis):
        spend(client, 4)
        own_redis.kill()
        spend(client, 1)
        Quota.objects.update(spent="", used=38)
        store()._tick()
        assert left(client) == 2

    @pytest.mark.parametrize("emptied", [False, True])
    def test_what_it_served_is_added_once_though_the_client_goes_on_calling(
        self, own_redis, clock, customer, emptied
    ):
        client = customer("12/month", "20/day")
        spend(client, 2)
        failing = mock.Mock(side_effect=Unavailable("down"))
        with mock.patch.multiple(store().server, call=failing, down_since=clock.now):
            spend(client, 3)
            limiter.charge(client.account, 1)
            limiter.reserve(client.account, 3).settle(1)
            periodic.run()
        store()._tick()
        if emptied:
            cache.clear()
        else:
            statuses(client, 2)  # which are in no batch yet
        collection.collect()
        assert left(client) == (5 if emptied else 3)

    def test_usage_reaches_sql_at_once_and_redis_on_its_return(self, client, own_redis):
        tick = watching()
        statuses(client, 30)
        own_redis.kill()
        statuses(client, 2)
        tick()
        assert (total(), Quota.objects.get().used) == (32, 32)
        own_redis.start()
        for _ in range(2):
            store()._tick()
            tick()
        assert left(client) == 8


def test_a_raise_shows_at_once_in_the_quotas_in_force(clock, customer):
    client = customer("10/month", {"rate": "10/day", "per": "key"})
    spend(client, 10)
    assert [row["share"] for row in near_quota()] == [1, 1]
    times = {"starts_at": moment(clock.now), "ends_at": moment(clock.now + 3600)}
    Override.objects.create(account=client.account, percent=200, reason="Launch", **times)
    assert sorted((q.amount, q.limit[:6]) for q in quotas.in_force(Quota.objects.all())) == [
        (20, "20/day"),
        (20, "20/mon"),
    ]
    assert near_quota() == []
