"""`ratelimits` in TENANT_APPS. Both schemas have an account 1, a key 1 and a user 1."""

import json

import pytest

from tests.support.servers import eventually
from tests.tenants.calls import as_user_1, get, left, limit_of, lock_out

LISTED_IN = "TENANT_APPS"
SET_UP = """
from tests.support.policy import *
for name, amount in (("a", 100), ("b", 200)):
    with schema_context(name):
        tokens = {"rate": "1000/month", "meter": "tokens"}
        pages = {"rate": "5000/month", "meter": "pages"}
        plan = make_plan(f"{amount}/month", tokens, pages, default_for="users")
        print(keyed_client(make_account(plan)).secret)
"""
IMPORTS = """
import json, threading, time
from django_tenants.utils import schema_context
from ratelimits import limiter, runtime
from ratelimits.engine.store import store
from tests.support.servers import eventually
"""


@pytest.fixture(scope="module")
def wsgi(site):
    return site.gunicorn("--threads", 2)


@pytest.fixture(scope="module")
def asgi(site):
    return site.uvicorn()


@pytest.fixture(params=["wsgi", "asgi"])
def url(request):
    return request.getfixturevalue(request.param)


def test_a_key_opens_its_own_schema_under_its_own_plan(site, url):
    a, b = site.keys
    before = get(url, "a", key=a)
    assert [limit_of(get(url, "b", key=b)) for _ in range(3)] == [200] * 3
    assert [get(url, host, key=b).status_code for host in ("a", "public")] == [401, 401]
    after = get(url, "a", key=a)
    assert (limit_of(after), left(after)) == (100, left(before) - 1)


def test_users_with_one_id_share_no_budget(url):
    before = as_user_1(url, "a")
    assert limit_of(as_user_1(url, "b")) == 200
    assert left(as_user_1(url, "a")) == left(before) - 1


def test_a_decorator_counts_in_each_schema_even_one_without_tables(wsgi, asgi):
    hosts = ("public", "a", "b")
    assert [get(wsgi, host, "/once").status_code for host in hosts] == [200] * 3
    assert [get(asgi, host, "/once").status_code for host in hosts] == [429] * 3
    assert get(asgi, "public", "/api/plain").status_code == 200


def test_a_lockout_stays_in_its_schema(site, wsgi):
    lock_out(wsgi, "a")
    assert get(wsgi, "b", "/sign-in?password=right").status_code == 200

    def listed(schema):
        return site.manage("tenant_command", "ratelimits_bans", "list", f"--schema={schema}").stdout

    eventually(lambda: "ann" in listed("a"), within=30)
    assert "ann" not in listed("b")


def test_an_alert_stays_in_its_schema(site):
    code = """
from ratelimits.tasks import tick
for name, pages in (("a", 1), ("b", 5000)):
    with schema_context(name):
        AlertRule.objects.create(kind="quota", name="Quotas")
        limiter.charge(Account.objects.get(), pages, meter="pages")
tick()
for name in "ab":
    with schema_context(name):
        print(Alert.objects.filter(kind="quota").exists())
        Account.objects.get().reset(meter="pages")
"""
    assert site.shell(IMPORTS + code).split() == ["False", "True"]


def test_history_and_tickets_stay_in_their_schema(site, asgi):
    assert get(asgi, "a", "/api/async", site.keys[0]).status_code == 200
    ticket = get(asgi, "b", key=site.keys[1]).text
    charge = f"with schema_context('a'): limiter.charge({ticket!r}, 70, meter='tokens')"
    site.shell(IMPORTS + charge)
    read = """
from django.core.management import call_command
call_command("ratelimits_tick")
for name in "ab":
    with schema_context(name):
        print(max([0, *MeterUsage.objects.filter(meter="tokens").values_list("units", flat=True)]))
"""
    eventually(lambda: site.shell(IMPORTS + read).split() == ["5", "70"], within=30)


def test_each_process_hears_of_an_edit_in_a_schema(site, wsgi):
    issue = "print(APIKey.objects.issue(account=Account.objects.get(), name='brief')[1])"
    key = site.shell(f"{IMPORTS}with schema_context('b'): {issue}")
    assert get(wsgi, "b", key=key).status_code == 200
    site.shell(f"{IMPORTS}with schema_context('b'): APIKey.objects.get(name='brief').revoke()")
    eventually(lambda: get(wsgi, "b", key=key).status_code == 401, within=2, every=0.2)


def test_the_status_covers_every_schema(site):
    findings = json.loads(site.manage("ratelimits_status", "--json", check=False).stdout)
    assert {finding["name"].partition(":")[0] for finding in findings} == {"a", "b"}


def test_hundreds_of_schemas_share_one_server_and_a_thread_for_each_kind_of_job(site):
    code = """
servers, ran, threads = set(), {}, []
class Part:
    def __init__(self):
        runtime.every(0.01, self.work, may_block=True)
    def work(self):
        from django.db import connection
        ran[connection.schema_name] = threading.current_thread()
        threads.append(threading.active_count())
        time.sleep(0.001)
part = runtime.part(Part)
for number in range(300):
    with schema_context(f"s{number}"):
        servers.add(store().server), part()
eventually(lambda: len(ran) == 300, within=120)
print(len(servers), max(threads))
"""
    servers, threads = map(int, site.shell(IMPORTS + code).split())
    assert servers == 1
    assert threads < 10


def test_an_idle_schemas_jobs_rest_until_it_is_used(site):
    code = """
runs = {"a": 0, "b": 0}
def count():
    from django.db import connection
    runs[connection.schema_name] += 1
part = runtime.part(lambda: runtime.every(0.01, count))
def keep_using(name, more):
    goal = runs[name] + more
    def use():
        with schema_context(name):
            part()
        return runs[name] >= goal
    eventually(use, every=0.01)
runtime.IDLE_AFTER = 0.1
keep_using("a", 1), keep_using("b", 10)
rested = runs["a"]
keep_using("b", 5)
print(runs["a"] - rested)
keep_using("a", 3)
"""
    assert site.shell(IMPORTS + code) == "0"


def test_usage_that_is_left_on_disk_goes_to_its_own_schema(site, tmp_path, monkeypatch):
    monkeypatch.setitem(site.env, "TMPDIR", str(tmp_path))  # where the servers do not look
    stop = """
from django.db import OperationalError, connection
from ratelimits.reporting.usage.inbox import Inbox
def refuse(*query):
    raise OperationalError("The database is down.")
Inbox.push = lambda *batch: None
runtime.Scheduler.paused = True
with schema_context("a"):
    limiter.charge(Account.objects.get(), 7, meter="left")
runtime.Scheduler.paused = False
with connection.execute_wrapper(refuse):
    runtime.reset()
"""
    run = """
from ratelimits.reporting import periodic
for name in "ba":
    with schema_context(name):
        periodic.run()
        line = Account.objects.get().statement().lines.get("left")
        print(line and line.used)
"""
    site.shell(IMPORTS + stop)
    assert len(list(tmp_path.glob("ratelimits-*/*"))) == 1
    assert site.shell(IMPORTS + run).split() == ["None", "7"]


def test_a_dropped_schemas_last_usage_goes_nowhere_else(site):
    code = """
from django.db import connection, transaction
from ratelimits.reporting.usage.tallies import tallies
runtime.Scheduler.paused = True
with transaction.atomic(), schema_context("a"):
    limiter.charge(Account.objects.get(), 1, meter="other")
    tallies().flush()
    connection.cursor().execute(
        "ALTER TABLE a.ratelimits_savedbatch SET SCHEMA public; DROP SCHEMA a CASCADE;"
        "DELETE FROM public.ratelimits_savedbatch"
    )
    print(tallies().keeper.save(), SavedBatch.objects.count())
    transaction.set_rollback(True)
"""
    assert site.shell(IMPORTS + code) == "False 0"
