"""A process keeps its policy current at a cost that follows the edits, and not the size."""

from datetime import UTC, datetime, timedelta

import pytest
from django.db import OperationalError, connection, transaction
from django.test.utils import CaptureQueriesContext
from django.utils import timezone

from ratelimits.engine.store import store
from ratelimits.models import APIKey, Ban, Endpoint, Limit, Rule, tokens
from ratelimits.policy import callers, live
from ratelimits.policy.cache import SQLUnavailable, directory
from ratelimits.policy.cache.directory import Directory
from tests.support.policy import keyed_client, make_account, make_plan

pytestmark = pytest.mark.django_db(transaction=True)


def tables_read(queries):
    selects = (query["sql"] for query in queries if query["sql"].startswith("SELECT"))
    return [sql.split(" FROM ")[1].split()[0].strip('"`') for sql in selects]


@pytest.fixture
def other(redis_server):
    """Another process, which is serving."""
    make_plan("5/hour", default_for="anonymous")
    Endpoint.objects.create(match="/reports/*")
    for number in range(3):
        Rule.objects.create(name=f"r{number}", networks=f"198.51.100.{number}")
    process = live.Listener()
    process.policy.current()
    process.listen()
    return process


def hear(process):
    """The tables that its background job reads. A request then needs to read nothing."""
    with CaptureQueriesContext(connection) as queries:
        process.listen()
    assert process.policy.ready()
    return tables_read(queries)


def ban(subject="i192.0.2.1"):
    until = timezone.now() + timedelta(hours=1)
    return Ban.objects.create(kind="ban", subject=subject, label="x", expires_at=until)


def test_an_edit_of_a_limit_spares_the_rules_and_endpoints(other):
    rules, endpoints = other.policy.snapshot.rules, other.policy.snapshot.endpoints
    limit = Limit.objects.get()
    limit.rate = "9/hour"
    limit.save()
    assert hear(other) == ["ratelimits_change", "ratelimits_limit"]
    snapshot = other.policy.snapshot
    assert [x.rate.amount for x in snapshot.limits(snapshot.defaults["anonymous"], None)] == [9]
    assert other.policy.snapshot.rules is rules
    assert snapshot.endpoints is endpoints


def test_a_ban_spares_everything_else(other):
    snapshot = other.policy.snapshot
    compiled, row = other.policy.snapshot.rules.compiled, ban()
    assert hear(other) == ["ratelimits_change", "ratelimits_ban"]
    assert list(other.policy.snapshot.rules.bans) == ["i192.0.2.1"]
    assert other.policy.snapshot.rules.compiled is compiled
    assert other.policy.snapshot is snapshot  # and so are the routes that were made from it
    row.delete()
    hear(other)
    assert not other.policy.snapshot.rules.bans


def test_an_edit_of_a_rule_compiles_that_rule_alone(other):
    before, rule = other.policy.snapshot.rules.compiled, Rule.objects.get(name="r1")
    rule.networks = "203.0.113.0/24"
    rule.save()
    assert hear(other) == ["ratelimits_change", "ratelimits_rule"]
    after = other.policy.snapshot.rules.compiled
    assert [a is b for a, b in zip(before, after, strict=True)] == [True, False, True]
    assert after[1].row.networks == "203.0.113.0/24"


def test_the_editing_process_has_its_edit_before_any_request_asks(other):
    live.policy().current()
    ban()
    assert live.policy().ready()
    assert live.policy().snapshot.rules.bans


def test_a_transaction_reads_only_what_it_edited_and_keeps_that_to_itself(other):
    shared = live.policy()
    endpoints = shared.current().endpoints
    with transaction.atomic():
        ban()
        with transaction.atomic():
            ban("i192.0.2.2")
        with CaptureQueriesContext(connection) as queries:
            assert live.policy().current().endpoints is endpoints
        assert tables_read(queries) == ["ratelimits_ban"]
        assert (len(live.policy().snapshot.rules.bans), len(shared.snapshot.rules.bans)) == (2, 0)


def test_an_expired_rule_gives_way_to_a_wider_one(client, clock):
    make_plan("50/hour", default_for="anonymous")
    Rule.objects.create(name="wide", networks="192.0.2.0/24")
    until = datetime.fromtimestamp(clock.now + 60, UTC)
    Rule.objects.create(name="one", networks="192.0.2.1", action="allow", expires_at=until)
    assert client.get("/plain/", REMOTE_ADDR="192.0.2.1").status_code == 200
    clock.advance(60)
    assert client.get("/plain/", REMOTE_ADDR="192.0.2.1").status_code == 403


def test_idle_keys_are_not_read_again_and_a_key_in_use_never_waits(later, monkeypatch):
    monkeypatch.setattr(directory, "MAX_IDLE", 5)
    read = []

    def reader(using, names):
        read.extend(names)
        return [(name, callers.Caller(f"a{name}")) for name in names]

    keys = Directory(reader)
    keys.load("default", range(1000))
    read.clear()
    for _ in range(60):
        later(5)
        assert keys.get(999)
        for batch in keys.due():
            keys.load("default", batch)
    assert len(set(read) - {999}) == 5
    assert keys.get(500) is None  # so its next call reads it, with any edit that sent no signal
    later(60)
    list(keys.due())
    assert len(keys) == 6


def test_an_edit_forgets_only_the_keys_that_it_touches():
    plan = make_plan("5/hour")
    acme, zenith = make_account(plan), make_account(plan, "zenith")
    clients = [keyed_client(account) for account in (acme, acme, zenith)]

    def known():
        return [tokens.digest(client.secret) in live.policy().keys for client in clients]

    for client in clients:
        client.get("/plain/")
    clients[0].key.revoke()
    assert known() == [False, True, True]
    zenith.save()
    assert known() == [False, True, False]


@pytest.mark.parametrize("listening", [True, False])
def test_edits_past_signals_take_under_a_minute(later, listening):
    account = make_account(make_plan("100/hour"))
    kept, revoked = keyed_client(account), keyed_client(account)
    assert [client.get("/plain/").status_code for client in (kept, revoked)] == [200, 200]
    live.listener().listen()
    Limit.objects.update(rate="0/hour")
    APIKey.objects.filter(pk=revoked.key.pk).update(revoked_at=revoked.key.created_at)
    assert kept.get("/plain/").status_code == 200
    for _ in range(59):
        later(1)
        if listening:
            live.listener().listen()
    assert [client.get("/plain/").status_code for client in (kept, revoked)] == [403, 401]


def listen_for(process, seconds, later):
    for _ in range(2 * seconds):
        later(0.5)
        process.listen()


@pytest.mark.parametrize(
    ("idle", "redis", "promised"),
    [(0, "down", 2), (60, "down", 2), (0, "just back", 2), (0, "up", 10), (60, "up", 10)],
)
def test_a_revocation_that_redis_never_heard_of_arrives_in_time(
    own_redis, later, monkeypatch, idle, redis, promised
):
    client = keyed_client(make_account(make_plan("100/hour")))
    process, digest = live.Listener(), tokens.digest(client.secret)
    process.policy.current()
    process.listen()
    assert process.policy.find_key(client.secret, "i1") and process.policy.keys.get(digest)
    listen_for(process, idle + 1, later)
    if redis != "up":
        own_redis.kill()
        listen_for(process, 1, later)
    if redis == "just back":
        own_redis.start()
        store().server.beat("test", False)
        listen_for(process, 1, later)
    assert process.policy.keys.get(digest)
    monkeypatch.setattr(live.listener(), "_publish_version", lambda: None)
    client.key.revoke()
    listen_for(process, promised, later)
    known = process.policy.keys.last_known(digest, 0)
    assert known is None or known.key.expires == 0  # so not even a failure of SQL lets it in


def test_an_edit_that_is_rolled_back_after_a_change_of_settings_is_not_kept(configure):
    with transaction.atomic():
        make_plan("5/hour")
        configure(TIMEOUT=1)  # as a site's test may do
        assert live.policy().current().plans
        transaction.set_rollback(True)
    assert not live.policy().current().plans


def broken(*arguments):
    raise OperationalError("SQL is down.")


def test_a_key_revoked_while_a_process_was_idle_does_not_return(redis_server, later, monkeypatch):
    client = keyed_client(make_account(make_plan("100/hour")))
    idle, digest = live.Listener(), tokens.digest(client.secret)
    idle.policy.current()
    assert idle.policy.find_key(client.secret, "i1")
    idle.listen()
    later(3600)
    client.key.revoke()
    idle.listen()
    monkeypatch.setattr(idle.policy.keys, "_read", broken)
    with pytest.raises(SQLUnavailable):
        idle.policy.find(idle.policy.keys, digest)


def test_a_key_revoked_while_it_was_being_read_is_not_kept():
    digest = tokens.digest(keyed_client(make_account(make_plan("100/hour"))).secret)

    def overtaken(using, names):
        rows = list(callers.read_keys(using, names))
        keys.drop("k1")
        return rows

    keys = Directory(overtaken)
    assert digest in keys.load("default", [digest])
    assert keys.last_known(digest, 1) is None
