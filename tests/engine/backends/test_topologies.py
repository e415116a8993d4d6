"""A real Sentinel failover and a real three-node Cluster."""

import asyncio
import base64
import time

import pytest
from django.contrib.auth.models import User
from django.test import Client, RequestFactory

from ratelimits import limiter, runtime
from ratelimits.engine.backends.node import Node
from ratelimits.engine.store import store
from ratelimits.models import Limit
from ratelimits.reporting import health, periodic
from tests.support import policy
from tests.support.docs import example
from tests.support.live_site.rig import Rig, Traffic, get, noticed, shared_again, statuses, used
from tests.support.servers import RedisServer, eventually, free_port
from tests.support.topologies import Cluster, Sentinels

NAMED_CACHE = """
CACHES = {"default": {"BACKEND": "django.core.cache.backends.dummy.DummyCache"}}
RATELIMITS["CACHE"] = "limits"
"""


def test_a_sentinel_failover_is_followed_with_the_counts(with_redis, tmp_path):
    with Sentinels() as group:
        settings = NAMED_CACHE + example("production", "Sentinel")
        settings += (
            f"CACHES['limits']['OPTIONS']['SENTINELS'] = [('127.0.0.1', {group.sentinel.port})]"
        )
        with Rig(tmp_path, None, settings) as site:
            urls, steady, quiet = site.pair(), site.key("roomy"), site.key("roomy")
            assert statuses(urls[0], quiet, 5) == [200] * 5
            with Traffic(urls, steady) as traffic:
                group.primary.client.set("written", 1)
                eventually(lambda: group.replica.client.get("written"))
                group.primary.kill()
                assert statuses(urls[1], quiet, 3) == [200] * 3
                eventually(lambda: group.primary_port() == group.replica.port, within=30)
                shared_again(urls, steady)
                eventually(lambda: used(urls[0], quiet) == 8)

                group.sentinel.freeze()  # the primary that is known goes on serving
                assert not any(answer.degraded for answer in traffic.more(40, seconds=1.2)[4:])
            assert traffic.waited == 0


@pytest.fixture(scope="module")
def cluster(with_redis):
    with Cluster() as started:
        yield started


@pytest.fixture
def clustered(cluster, configure):
    for node in cluster.nodes:
        node.client.flushall()
        node.client.config_resetstat()
    configure(cluster.url, CLUSTER=True)
    yield cluster
    assert not any(
        "errorstat_CROSSSLOT" in node.client.info("errorstats") for node in cluster.nodes
    )


def test_one_client_takes_one_call_and_clients_spread_over_the_nodes(clustered):
    rates = ["5/minute", "100/day", limiter.Rate.parse("50/hour", algorithm="sliding_log")]
    for key in range(30):
        made = [limiter.hit(key, *rates), asyncio.run(limiter.ahit(key, *rates))]
        assert [(d.degraded, d.remaining) for d in made] == [(False, 4), (False, 3)]
    assert sum(node.calls() for node in clustered.nodes) == 60
    assert all(node.client.dbsize() for node in clustered.nodes)
    assert {clustered.owner(tag) for tag in store().server.tags} == set(clustered.nodes)


def test_limits_on_several_subjects_are_all_or_nothing(db, clustered):
    limits = [{"rate": "2/hour", "per": "ip"}, {"rate": "1000/hour", "per": "everyone"}]
    plan = policy.make_plan("5/day", "1 concurrent", *limits)
    client = policy.keyed_client(policy.make_account(plan))
    for address in ("192.0.2.1", "192.0.2.2"):
        assert policy.statuses(client, 5, REMOTE_ADDR=address) == [200] * 2 + [429] * 3
    assert policy.statuses(client, 4, REMOTE_ADDR="192.0.2.3") == [200] + [429] * 3
    other = policy.keyed_client(policy.make_account(plan, "other"))
    assert policy.statuses(other, 2, REMOTE_ADDR="192.0.2.3") == [200, 429]
    periodic.run()
    assert store().server.reason == ""


def spend_twice():
    """Sync and async, for keys all over the Cluster."""
    for key in range(30):
        made = [limiter.hit(key, "5/hour"), asyncio.run(limiter.ahit(key, "5/hour"))]
        assert [(d.degraded, d.remaining) for d in made] == [(False, 4), (False, 3)]


def test_a_cluster_that_the_settings_do_not_name_is_found_and_mapped(clustered, configure):
    configure(CLUSTER=False)
    spend_twice()
    store().server.beat("me", True)
    for node in clustered.nodes:
        node.client.config_resetstat()
    assert all(limiter.hit(key, "5/hour").remaining == 2 for key in range(30))
    assert not any("errorstat_MOVED" in node.client.info("errorstats") for node in clustered.nodes)


def test_a_user_who_may_not_list_the_slots_follows_redirects(db, clustered, configure):
    for node in clustered.nodes:
        node.client.execute_command("ACL SETUSER blind on >secret ~* +@all -cluster")
    configure(clustered.url.replace("//", "//blind:secret@"), TIMEOUT=0.5)
    spend_twice()
    assert health.report()[0].ok

    frozen, server = clustered.nodes[1], store().server
    keys = {clustered.owner(f"x{key}"): key for key in range(30)}
    frozen.freeze()
    try:
        degraded = {node for node, key in keys.items() if limiter.hit(key, "5/hour").degraded}
        server.beat("me", True)
    finally:
        frozen.thaw()
    assert (degraded, bool(server.down_since)) == ({frozen}, True)
    eventually(lambda: server.beat("me", True) or not server.down_since)
    assert not limiter.hit(keys[frozen], "5/hour").degraded


@pytest.mark.parametrize("named", [False, True])
def test_one_address_that_serves_every_slot(db, with_redis, configure, named):
    """As a proxy in front of a Cluster does: it lists no nodes, and refuses to mix slots."""
    with RedisServer("cluster-enabled yes", f"cluster-port {free_port()}") as proxy:
        proxy.client.execute_command("CLUSTER ADDSLOTSRANGE 0 16383")
        eventually(lambda: b"state:ok" in proxy.client.execute_command("CLUSTER", "INFO"))
        proxy.client.execute_command("ACL SETUSER default -cluster")
        configure(proxy.url, CLUSTER=named)
        plan = policy.make_plan("5/day", {"rate": "2/hour", "per": "everyone"})
        client = policy.keyed_client(policy.make_account(plan))
        assert policy.statuses(client, 1) == [200]
        runtime.reset()  # a count kept in this process would be lost
        assert policy.statuses(client, 2) == [200, 429]
        periodic.run()
        assert health.report()[0].ok
        assert store().server.reason == ""


def test_moving_the_slot_that_probes_a_node_is_no_outage(clustered):
    server = store().server
    server.beat("me", True)
    probe = clustered.nodes[1].client.keys("*:live")[0]
    with clustered.moving(probe):
        server.beat("me", True)
        assert server.down_since is None


def test_a_slot_moves_and_a_node_dies_under_steady_requests(clustered, tmp_path):
    settings = NAMED_CACHE + example("production", "Cluster") + "RATELIMITS['TIMEOUT'] = 1\n"
    settings += f"CACHES['limits']['LOCATION'] = {[node.url for node in clustered.nodes]}"
    with Rig(tmp_path, None, settings) as site:
        urls, steady = site.pair(), site.key("roomy")
        subject = f"a{steady.account_id}"
        with Traffic(urls, steady) as traffic:
            with clustered.moving(subject) as owner:
                traffic.more()
            traffic.more()
        assert not any(answer.degraded for answer in traffic.answers)
        assert used(urls[0], steady) == len(traffic.answers)
        assert owner.client.exists(f"rl:{{{subject}}}")

        keys = [site.key("roomy") for _ in range(30)]
        on_it = {key: clustered.owner(f"a{key.account_id}") is owner for key in keys}
        lost, spared = max(keys, key=on_it.get), min(keys, key=on_it.get)
        with Traffic(urls, steady):
            owner.kill()
            noticed(urls)
            for url in urls:
                assert [get(url, key)[:2] for key in (lost, spared)] == [(200, True), (200, False)]
            owner.start()
            clustered.wait()
            shared_again(urls, lost)
            eventually(lambda: used(urls[0], lost) == 2)


def test_each_subject_is_refunded_at_the_time_that_it_was_charged(db, clustered, monkeypatch):
    send = Node.send
    monkeypatch.setattr(Node, "send", lambda *arguments: time.sleep(0.002) or send(*arguments))
    User.objects.create_user("ann", password="right")
    basic = {"HTTP_AUTHORIZATION": "Basic " + base64.b64encode(b"ann:right").decode()}
    assert policy.statuses(Client(), 12, "/api/private/", **basic) == [200] * 12

    exact = {"rate": "10/hour", "algorithm": "sliding_log", "meter": "tokens"}
    account = policy.make_account(policy.make_plan(exact, exact | {"per": "everyone"}))
    for _ in range(3):
        limiter.settle(limiter.reserve(account, 7, "tokens").ticket, 1)
    assert limiter.reserve(account, 7, "tokens").decision.remaining == 0


def test_a_ticket_is_settled_on_limits_with_other_subjects(db, clustered):
    per_key = {"rate": "10/hour", "meter": "tokens", "per": "key"}
    plan = policy.make_plan(per_key, per_key | {"per": "everyone"})
    account = policy.make_account(plan)
    request = RequestFactory().get(
        "/api/", headers={"X-API-Key": policy.keyed_client(account).secret}
    )
    ticket = limiter.reserve(request, 7, "tokens").ticket
    Limit.objects.create(plan=plan, rate="20/day", meter="tokens")
    limiter.settle(ticket, 1)
    assert limiter.reserve(request, 9, "tokens").decision.remaining == 0
