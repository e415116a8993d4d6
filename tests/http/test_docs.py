"""The examples in docs/limits.md, docs/meters.md and docs/logins.md, run as they stand."""

import sys
import types

import pytest
from django.core.management import call_command
from django.urls import include, path

from ratelimits import limiter
from ratelimits.conf import problems
from ratelimits.models import Plan
from tests.support.docs import example, examples, read
from tests.support.policy import keyed_client, make_plan, statuses

pytestmark = pytest.mark.django_db
OUTSIDE_VIEWS = examples("meters", under="Outside views")


@pytest.fixture
def manual(settings, monkeypatch):
    """A module that has run the examples of limits and meters, and routes their views."""
    module = types.ModuleType("manual")
    monkeypatch.setitem(sys.modules, "manual", module)
    settings.ROOT_URLCONF = "manual"  # first, since a new one empties the in-process counters
    for code in (*examples("limits"), *examples("meters", under="Meters"), *OUTSIDE_VIEWS):
        exec(code, vars(module))
    views = ("search", "orders", "contact", "health", "summarise", "translate")
    module.urlpatterns = [path(name, getattr(module, name)) for name in views]
    module.urlpatterns.append(path("", include("tests.site.urls")))
    return module


def left(manual, meter):
    return limiter.charge(manual.acme, 0, meter=meter).remaining


def test_the_plan_its_costs_and_its_override(manual):
    client = keyed_client(manual.acme)
    assert client.post("/api/report/")["RateLimit-Limit"] == "20000"
    for url in ("/search", "/orders", "/orders?size=7", "/health", "/webhooks/x"):
        client.get(url)
    assert left(manual, "cost") == 20_000 - 500 - 10 - 20 - 7
    assert [client.post("/contact").status_code for _ in range(6)] == [200] * 5 + [429]


def test_the_meters(manual):
    client = keyed_client(manual.acme)
    client.get("/summarise")
    client.get("/translate")
    manual.task(manual.queued.pop())
    assert left(manual, "tokens") == 2_000_000 - 1834 - 1200 - 500


def test_the_calls_outside_views(manual):
    assert limiter.peek("sms:42", "100/day").remaining == 99
    with limiter.slot("exports:42", "3 concurrent") as slot:
        assert slot.decision.remaining == 2


def test_identify(manual, configure, client, admin_user, monkeypatch):
    organisation = types.SimpleNamespace(pk=7, plan_slug="tiny", name="Initech")
    monkeypatch.setattr(type(admin_user), "organisation", organisation, raising=False)
    configure(IDENTIFY="manual.identify")
    make_plan("1/minute", slug="tiny")
    client.force_login(admin_user)
    assert statuses(client, 2) + statuses(client, 1, "/plain/") == [200, 429, 429]


def test_the_table_of_starter_plans_is_the_fixture():
    call_command("loaddata", "ratelimits_starter", verbosity=0)
    assert Plan.objects.count() == 5
    for plan in Plan.objects.all():
        minute, hour, day = plan.limits.all()
        assert [limit.meter for limit in (minute, hour, day)] == ["requests", "cost", "cost"]
        amounts = (minute.parsed.amount, minute.burst, hour.parsed.amount, day.parsed.amount)
        assert f"| {plan.slug} | {' | '.join(f'{n:,}' for n in amounts)} |" in read("limits")


def test_the_captcha_setting(settings):
    names = {"RATELIMITS": {}}
    exec(example("logins", "A CAPTCHA as the way through"), names)
    settings.RATELIMITS = names["RATELIMITS"]
    assert list(problems()) == []


def test_the_password_reset_limits(settings, client, monkeypatch):
    module = types.ModuleType("manual")
    module.urlpatterns = [path("", include("django.contrib.auth.urls"))]
    monkeypatch.setitem(sys.modules, "manual", module)
    settings.ROOT_URLCONF = "manual"
    exec(example("logins", "Sign-up and password reset"), {})
    got = [client.post("/password_reset/", {"email": "a@example.com"}) for _ in range(4)]
    assert [response.status_code for response in got] == [302, 302, 302, 429]


def test_the_rules(client):
    exec(example("logins", "Allow and block rules"), {})
    make_plan("0/minute", default_for="anonymous")
    assert statuses(client, 1, REMOTE_ADDR="10.1.2.3") == [200]
    for sender in ({"REMOTE_ADDR": "203.0.113.5"}, {"HTTP_USER_AGENT": "Scrapy/2.11"}):
        assert client.get("/plain/", **sender).json()["error"]["code"] == "blocked"


def test_work_with_no_request(manual):
    assert manual.answer(manual.acme) == "Hello"
    assert left(manual, "cost") == 20_000 - 3
