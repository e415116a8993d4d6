"""A process that starts while SQL is down takes the last policy from Redis."""

import contextlib
from datetime import timedelta

import pytest
from django.db import OperationalError, connection
from django.http import HttpResponse
from django.urls import path
from django.utils import timezone

from ratelimits import runtime
from ratelimits.decorators import exempt
from ratelimits.models import Ban, Endpoint, Plan, Rule
from ratelimits.policy import live
from tests.site import urls
from tests.support.policy import make_account, make_plan, statuses

pytestmark = pytest.mark.django_db(transaction=True)


def sql_down(only=""):
    def fail(run, sql, *rest):
        if only in sql:
            raise OperationalError("SQL is down.")
        return run(sql, *rest)

    return connection.execute_wrapper(fail)


def started_with_sql_down(only=""):
    runtime.reset()
    return sql_down(only)


@pytest.fixture
def serving(redis_server):
    """A process that has served, and whose background job has run."""
    make_plan("2/hour", default_for="anonymous")
    Endpoint.objects.create(match="/plain/", scopes="reports:read")
    until = timezone.now() + timedelta(hours=1)
    Rule.objects.create(name="Scraper", networks="192.0.2.1", expires_at=until)
    Ban.objects.create(kind="ban", subject="i192.0.2.2", label="x", expires_at=until)
    process = live.Listener()
    process.policy.current()
    process.listen()
    return process


def test_scopes_blocks_bans_and_limits_hold(serving, client):
    with started_with_sql_down():
        assert statuses(client, 1, "/plain/") == [401]
        assert statuses(client, 1, REMOTE_ADDR="192.0.2.1") == [403]
        assert statuses(client, 1, REMOTE_ADDR="192.0.2.2") == [403]
        assert statuses(client, 3) == [200, 200, 429]


def test_the_copy_follows_edits_and_a_flush(serving, client, redis_server):
    Rule.objects.create(name="New", networks="192.0.2.3")
    serving.listen()
    redis_server.client.flushall()
    serving.listen()
    with started_with_sql_down():
        assert statuses(client, 1, REMOTE_ADDR="192.0.2.3") == [403]


@pytest.mark.parametrize("meanwhile", [contextlib.nullcontext, sql_down])
def test_the_copy_follows_a_rollback(serving, client, redis_server, meanwhile):
    redis = redis_server.client
    dump = {key: redis.dump(key) for key in redis.keys("*policy*")}
    Rule.objects.create(name="New", networks="192.0.2.3")
    serving.listen()
    redis.flushall()
    for key, value in dump.items():
        redis.restore(key, 60_000, value)
    with meanwhile():
        serving.listen()
    with started_with_sql_down():
        assert statuses(client, 1, REMOTE_ADDR="192.0.2.3") == [403]


def test_a_process_that_missed_an_edit_leaves_the_copy_alone(serving, client):
    other = live.Listener()
    other.policy.current()
    Rule.objects.create(name="New", networks="192.0.2.3")
    other.listen()
    with sql_down():
        serving.listen()
    with started_with_sql_down():
        assert statuses(client, 1, REMOTE_ADDR="192.0.2.3") == [403]


def test_a_process_that_missed_an_edit_brings_back_no_discarded_copy(serving, client):
    serving._catch_up("default")  # a later look than the one that the copy is from
    Rule.objects.create(name="New", networks="192.0.2.3")
    with sql_down():
        serving.listen()
    with started_with_sql_down():
        assert statuses(client, 1, REMOTE_ADDR="192.0.2.3") == [503]


def test_with_no_copy_that_has_the_last_edit_it_is_503(
    serving, client, configure, settings, monkeypatch
):
    monkeypatch.setattr("ratelimits.policy.cache._QUICK", 60)  # however slow the machine
    patterns = [path("up/", exempt(lambda request: HttpResponse())), *urls.urlpatterns]
    settings.ROOT_URLCONF = type("URLs", (), {"urlpatterns": patterns})
    Rule.objects.create(name="New", networks="192.0.2.3")
    configure(PATHS=["/api/"])
    with started_with_sql_down():
        assert statuses(client, 1, REMOTE_ADDR="192.0.2.3") == [503]
        assert statuses(client, 1, "/plain/") == [503]  # outside PATHS, but it has a scope
        assert statuses(client, 1, "/up/") + statuses(client, 1, "/admin/") == [200, 302]
    assert statuses(client, 1, REMOTE_ADDR="192.0.2.3") == [403]


def test_a_suspension_holds_for_a_signed_in_member(serving, client, django_user_model):
    user = django_user_model.objects.create(username="ann")
    make_account(Plan.objects.get(), suspended=True).members.add(user)
    client.force_login(user)
    with started_with_sql_down(only="ratelimits_"):  # as when users come from tokens or elsewhere
        assert statuses(client, 1) == [503]
    runtime.reset()
    assert statuses(client, 1) == [403]
