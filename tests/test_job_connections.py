"""The SQL connections of background jobs, as a real PostgreSQL sees them."""

import psycopg
import pytest

from tests.support.live_site.rig import Traffic, noticed, on_postgres
from tests.support.postgres import SITE_SETTINGS
from tests.support.servers import eventually
from tests.support.site import Site

JOB = """
import psycopg
from django.db import Error, connection
from ratelimits import runtime
from tests.support.servers import eventually

pids, errors, runs, queries = [], [], [], ["SELECT pg_backend_pid()"]
def job():
    try:
        for query in list(queries):
            with connection.cursor() as cursor:
                cursor.execute(query)
                pids.append(cursor.fetchone()[0])
    except Error as error:
        errors.append(error)
    runs.append(1)
def more_runs(count):
    goal = len(runs) + count
    eventually(lambda: len(runs) >= goal, within=30)
def ask(query, *values):
    with connection.cursor() as cursor:
        cursor.execute(query, values)
        return cursor.fetchone()[0]
def is_open(pid):
    return ask("SELECT count(*) FROM pg_stat_activity WHERE pid = %s", pid)
runtime.every(0.01, job, may_block=True)
"""


@pytest.fixture
def run_job(postgres, tmp_path):
    """Run code beside a job that notes its backend's pid, many times a second."""

    def run(code, settings=""):
        settings = SITE_SETTINGS.format(port=postgres.port) + settings
        return Site(tmp_path, settings=settings, migrated=False).shell(JOB + code)

    return run


@pytest.mark.parametrize("worker", ["sync", "gevent"])
def test_a_worker_opens_few_connections_while_redis_is_down(own_redis, postgres, tmp_path, worker):
    def opened():
        return database.execute("SELECT sum(sessions) FROM pg_stat_database").fetchone()[0]

    def held():
        query = "SELECT count(*) - 1 FROM pg_stat_activity WHERE backend_type = 'client backend'"
        return database.execute(query).fetchone()[0]

    with (
        on_postgres(tmp_path, own_redis.url, postgres.port) as site,
        psycopg.connect(postgres.url, autocommit=True) as database,
    ):
        urls = [site.gunicorn("-k", worker)]
        with Traffic(urls, site.key("roomy")) as traffic:
            own_redis.kill()
            noticed(urls)
            traffic.more(seconds=4)
            before = opened()
            traffic.more(seconds=6)
            assert opened() - before < 6
            eventually(lambda: held() == 1)
        site.processes[0].terminate()
        assert site.processes[0].wait(60) == 0
        assert "Traceback" not in site.processes[0].log.read_text()


def test_a_job_keeps_its_connection_until_it_stops_using_it(run_job):
    code = """
more_runs(20)
print(len(set(pids[1:])))
queries.clear()
eventually(lambda: not is_open(pids[-1]), within=30)
"""
    assert run_job(code) == "1"


def test_jobs_share_one_connection_and_one_that_hangs_holds_up_no_other(run_job):
    code = """
more_runs(5)
other = []
runtime.every(0.01, lambda: other.append(ask("SELECT pg_backend_pid()")), may_block=True)
eventually(lambda: set(other) & set(pids))
ask("SELECT pg_advisory_lock(1)")
queries.append("SELECT pg_advisory_xact_lock(1)")
eventually(lambda: ask("SELECT count(*) FROM pg_locks WHERE NOT granted"))
goal = len(other) + 5
eventually(lambda: len(other) >= goal)
ask("SELECT pg_advisory_unlock(1)")
"""
    run_job(code)


def test_a_connection_that_the_server_has_ended_fails_no_run(run_job):
    code = """
more_runs(5)
query = queries.pop()
more_runs(2)
ended = pids[-1]
assert ask("SELECT pg_terminate_backend(%s, 10000)", ended)
queries.append(query)
more_runs(3)
print(errors, pids[-1] != ended)
"""
    assert run_job(code) == "[] True"


def test_a_connection_that_has_failed_is_not_used_again(run_job):
    """After a failover it may be alive, and on a server that takes no writes."""
    code = """
more_runs(5)
queries.append("SELECT 1 / 0")
more_runs(2)
pids.clear()
more_runs(5)
assert len(pids) == len(set(pids)) > 3
"""
    run_job(code)


def test_a_connection_is_closed_when_the_runtime_stops(run_job):
    run_job("more_runs(5); runtime.reset(); eventually(lambda: not is_open(pids[-1]), within=2)")


@pytest.mark.parametrize(
    ("first", "more_settings"),
    [
        ("", "DATABASES['default']['AUTOCOMMIT'] = False"),  # it would hold a transaction open
        ("from django.test.utils import *; setup_test_environment()", ""),  # it drops its database
    ],
    ids=["no autocommit", "a test run"],
)
def test_where_keeping_one_does_harm_each_run_has_its_own(run_job, first, more_settings):
    code = "more_runs(2); pids.clear(); more_runs(5); assert len(pids) == len(set(pids)) >= 4"
    run_job(f"{first}\n{code}", more_settings)


def test_a_fork_leaves_the_parents_connection_alone(run_job):
    code = """
import os
more_runs(5)
kept = pids[-1]
if not (child := os.fork()):
    runtime.every(0.01, job, may_block=True)
    more_runs(5)
    shared = pids[-1] == kept
    runtime.reset()
    os._exit(shared)
status = os.waitpid(child, 0)[1]
more_runs(5)
print(status, errors, pids[-1] == kept)
"""
    assert run_job(code) == "0 [] True"
