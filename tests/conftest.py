"""Each test gets empty counters and a fresh policy, on the run's own Redis if there is one."""

import os
import shutil
from datetime import UTC, datetime

import pytest
from django.db import connections
from django.utils import translation

from ratelimits import runtime
from ratelimits.scheduler import Scheduler
from ratelimits.testing import manual_clock
from tests.support.servers import NO_REDIS, REDIS_SERVER, RedisServer

pytest_plugins = ["tests.support.wheel", "tests.support.urls", "tests.support.live_site.fixtures"]

# These only store a policy and read it back, which tests/policy does on each database.
SAME_ON_ANY_DATABASE = (
    "tests/admin/policy/test_rules_and_bans.py::test_fifty_thousand_pasted_networks",
    "tests/core/",
    "tests/edge/",
    "tests/engine/",
    "tests/http/test_spray.py",
    "tests/patches/",
    "tests/replay/",
    "tests/setup/",
    "tests/test_decorators.py",
)
# CI repeats only these on PostgreSQL and MariaDB: their code has raw SQL, locks or migrations.
SQL = (
    "tests/admin/editing/test_conflicts.py",
    "tests/models/",
    "tests/reporting/alerts/sending/test_delivery.py",
    "tests/reporting/billing/test_statements.py",
    "tests/reporting/billing/test_overage.py",
    "tests/promises/test_traffic.py::test_so_is_what_its_credits_have_left",
    "tests/reporting/usage/test_batches.py",
    "tests/reporting/usage/test_history.py",
    "tests/reporting/usage/test_meters.py",
    "tests/reporting/usage/test_quotas.py",
    "tests/upgrade/",
)
# These start first, so that no worker is left alone with one at the end.
SLOWEST = (
    "tests/http/test_spray.py",
    "tests/setup/",
    "tests/test_servers.py",
    "tests/policy/test_propagation.py",
    "tests/promises/",
    "tests/engine/",
    "tests/upgrade/",
    "tests/test_end_to_end.py",
    "tests/tenants/",
    "tests/oauth/",
    "tests/gateway/",
    "tests/reporting/",
    "tests/policy/",
)


def pytest_report_header():
    return (
        f"counting on: {REDIS_SERVER or 'the in-process host; tests that need Redis are skipped'}"
    )


@pytest.hookimpl(wrapper=True)  # to mark before -m selects, and sort after pytest-django does
def pytest_collection_modifyitems(config, items):
    if not os.environ.get("TEST_POSTGRES_PORT"):  # `make test-postgres` runs these
        config.hook.pytest_deselected(items=[i for i in items if i.get_closest_marker("postgres")])
        items[:] = [item for item in items if not item.get_closest_marker("postgres")]
    for item in items:
        if _uses_test_database(item) and _may_differ_by_database(item):
            item.add_marker("database")
            if item.nodeid.startswith(SQL) or item.get_closest_marker("postgres"):
                item.add_marker("sql")
    yield
    items.sort(key=_place_in_queue)


def _uses_test_database(item):
    fixtures = {"db", "transactional_db", "live_server"}.intersection(item.fixturenames)
    return fixtures or item.get_closest_marker("django_db") or getattr(item.cls, "databases", None)


def _may_differ_by_database(item):
    if item.get_closest_marker("postgres"):
        return True
    if hasattr(item, "callspec") and item.callspec.params.get("host") == "in-process":
        return False  # its twin on Redis runs there
    return not item.nodeid.startswith(SAME_ON_ANY_DATABASE) and "page" not in item.fixturenames


def _place_in_queue(item):
    places = (place for place, path in enumerate(SLOWEST) if item.nodeid.startswith(path))
    return next(places, len(SLOWEST))


def pytest_terminal_summary(terminalreporter):
    if skipped := len(terminalreporter.stats.get("skipped", ())):
        say = terminalreporter.write_line
        say(f"\n{skipped} skipped, for the reasons listed below.", yellow=True)
        if not REDIS_SERVER:
            say("With no Redis on PATH, limits were tested on the in-process host only.")
        if os.environ.get("FAIL_ON_SKIP"):
            say("FAIL_ON_SKIP is set, so a skipped test fails the run.", red=True)


def pytest_sessionfinish(session):
    reporter = session.config.pluginmanager.get_plugin("terminalreporter")
    in_worker = hasattr(session.config, "workerinput")
    if os.environ.get("FAIL_ON_SKIP") and not in_worker and reporter.stats.get("skipped"):
        session.exitstatus = session.exitstatus or pytest.ExitCode.TESTS_FAILED


@pytest.fixture(scope="session")
def _shared_redis():
    if not REDIS_SERVER:
        yield None
        return
    with RedisServer() as server:
        yield server


@pytest.fixture
def configure(settings):
    """`configure(TIMEOUT=1)` changes RATELIMITS; `configure(url)` also moves it to that Redis."""

    def change(url=None, cache=None, **options):
        if url:
            alias = {"BACKEND": "django_redis.cache.RedisCache", "LOCATION": url, **(cache or {})}
            settings.CACHES = {"default": alias}
            options = {"CACHE": "default", **options}
        settings.RATELIMITS = {**settings.RATELIMITS, **options}

    return change


@pytest.fixture(autouse=True)
def _fresh(_shared_redis, configure, monkeypatch):
    monkeypatch.setattr(Scheduler, "paused", True)
    runtime.reset()
    if _shared_redis:
        _shared_redis.client.flushall()
        configure(_shared_redis.url, TIMEOUT=5)  # a busy machine is no outage
    yield
    runtime.reset()
    translation.deactivate()  # LocaleMiddleware leaves a request's language active


@pytest.fixture
def background(monkeypatch):
    """Let the background threads run, as in production. Without this, tests call their jobs."""
    monkeypatch.setattr(Scheduler, "paused", False)
    runtime.reset()


@pytest.fixture
def redis_server(_shared_redis):
    """The Redis that the limiter is counting on."""
    return _shared_redis or pytest.skip(NO_REDIS)


@pytest.fixture
def own_redis(configure):
    """A Redis for this test alone, to kill or freeze, with the default TIMEOUT."""
    if not REDIS_SERVER:
        pytest.skip(NO_REDIS)
    with RedisServer() as server:
        configure(server.url, TIMEOUT=0.25)
        yield server


@pytest.fixture(params=["redis", "in-process"])
def host(request, configure):
    """Run the test on both hosts."""
    if request.param == "redis":
        request.getfixturevalue("redis_server")
    else:
        configure(CACHE=None)
    return request.param


@pytest.fixture
def clock():
    """A manual clock, at noon on a Wednesday in the middle of a month."""
    with manual_clock(datetime(2031, 1, 15, 12, tzinfo=UTC)) as manual:
        yield manual


@pytest.fixture
def page():
    """A page in headless Chromium. Test code that uses the ORM beside it needs no more set-up."""
    names = ("chromium-headless-shell", "chromium", "chromium-browser")  # the lightest first
    chromium = next(filter(None, map(shutil.which, names)), None)
    if not chromium:
        pytest.skip("needs chromium on PATH")
    from playwright.sync_api import sync_playwright

    # Playwright's sync API runs an event loop in this thread, which the ORM would object to.
    with pytest.MonkeyPatch.context() as patch, sync_playwright() as playwright:
        patch.setenv("DJANGO_ALLOW_ASYNC_UNSAFE", "1")
        browser = playwright.chromium.launch(executable_path=chromium, args=["--disable-quic"])
        yield browser.new_context(viewport={"width": 1280, "height": 900}).new_page()
        browser.close()
        connections.close_all()  # beside the loop, the ORM opened one of its own
