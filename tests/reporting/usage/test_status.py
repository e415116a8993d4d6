import io
import json
from unittest import mock

import pytest
from django.core.management import CommandError, call_command
from django.db import OperationalError

from ratelimits.models import AlertRule, Limit, Plan, Run
from ratelimits.reporting import health, periodic
from ratelimits.reporting.alerts import evaluation as alerts
from ratelimits.reporting.alerts.sending import delivery
from ratelimits.testing import reload_policy
from tests.support.policy import make_account, statuses

pytestmark = pytest.mark.django_db


@pytest.fixture
def healthy(configure):
    configure(ALERT_EMAILS=["ops@example.com"])
    call_command("loaddata", "ratelimits_starter", verbosity=0)
    call_command("ratelimits_tick", verbosity=0)


def failing():
    return {finding.name: finding.text for finding in health.report() if not finding.ok}


def test_a_healthy_site(host, healthy):
    call_command("ratelimits_status", stdout=(out := io.StringIO()))
    lines = [line.split()[:2] for line in out.getvalue().splitlines()]
    assert lines == [["ok", name] for name in ("Redis", "Policy", "Periodic", "Alerts")]


def test_a_new_site_is_told_what_it_lacks():
    with pytest.raises(CommandError, match="Unhealthy: Policy, Periodic run, Alerts") as failure:
        call_command("ratelimits_status", "--json", stdout=(out := io.StringIO()))
    texts = " ".join(found["text"] for found in json.loads(out.getvalue()) if not found["ok"])
    assert failure.value.returncode == 1
    for advice in ("ratelimits_starter", "ratelimits_tick", "No alert rule", "ALERT_EMAILS"):
        assert advice in texts


def test_plans_that_apply_to_nobody(healthy):
    Plan.objects.update(default_for=None)
    assert list(failing()) == ["Policy"]
    make_account(Plan.objects.get(slug="pro"))
    assert failing() == {}


def test_a_late_run(clock, healthy):
    clock.advance(health.LATE_AFTER)
    assert failing() == {}
    clock.advance(60)
    assert "6 minutes ago" in failing()["Periodic run"]


def test_alerts_with_no_rule(healthy):
    AlertRule.objects.all().delete()
    assert list(failing()) == ["Alerts"]


def test_an_unconfigured_proxy(healthy, client):
    statuses(client, 1, REMOTE_ADDR="10.0.0.5", HTTP_X_FORWARDED_FOR="203.0.113.7")
    assert '["10.0.0.5"]' in failing()["Proxy"]


@pytest.mark.parametrize("fault", ["killed", "full"])
def test_redis_failing(own_redis, healthy, fault):
    own_redis.kill() if fault == "killed" else own_redis.client.config_set("maxmemory", 1)
    assert list(failing()) == ["Redis"]


def test_sql_failing(healthy):
    with mock.patch.object(Run, "last_finished", side_effect=OperationalError("gone away")):
        assert failing() == {"Database": "OperationalError: gone away"}


def test_limits_turned_off_make_no_redis_call(redis_server, healthy, configure):
    configure(ENABLED=False)
    before = redis_server.calls("get")
    periodic.run()
    assert "ENABLED" in failing()["Policy"]
    assert redis_server.calls("get") == before


@pytest.fixture
def steps(monkeypatch):
    called = []
    monkeypatch.setattr(alerts, "evaluate", lambda: called.append("evaluate"))
    monkeypatch.setattr(delivery, "deliver", lambda: called.append("deliver"))
    return called


def test_alerts_run_while_redis_is_down(own_redis, steps):
    own_redis.kill()
    periodic.run()
    assert steps == ["evaluate", "deliver"]
    assert Run.last_finished()


def test_alerts_run_when_history_fails_but_the_run_does_not_count(steps):
    broken = mock.patch(
        "ratelimits.reporting.usage.rollup.store_batches", side_effect=OperationalError
    )
    with broken, pytest.raises(OperationalError):
        periodic.run()
    assert (steps, Run.last_finished()) == (["evaluate", "deliver"], None)


def test_the_command_says_when_it_cannot_see_other_processes(configure):
    configure(CACHE=None)
    call_command("ratelimits_tick", stderr=(err := io.StringIO()))
    assert "out of reach" in err.getvalue()


def test_a_row_that_cannot_be_enforced_is_named(customer):
    customer("5/day")
    Limit.objects.update(rate="5 pre day")
    reload_policy()
    assert [f.name for f in health.report() if "5 pre day" in f.text and not f.ok] == ["Policy"]
