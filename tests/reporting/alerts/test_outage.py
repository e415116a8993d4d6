"""One alert when Redis fails and one when it is back, whatever the processes do."""

from unittest.mock import Mock

import pytest
import requests
from django.db import OperationalError

from ratelimits.engine.store import store
from ratelimits.models import Alert, AlertRule
from ratelimits.models.history import now
from ratelimits.reporting.alerts import outage, states
from tests.reporting.alerts.history import run
from tests.reporting.alerts.receivers import Slack, Smtp, site_settings
from tests.support.servers import eventually
from tests.support.site import Site


class Fleet:
    """Three processes' watches on one Redis."""

    def __init__(self, redis, clock):
        self.redis, self.clock, self.server = redis, clock, store().server
        self.watches = [outage.Watch() for _ in range(3)]

    def down(self, seconds_ago=2):
        self.redis.kill()
        self.server.beat("test", False)
        self.server.down_since -= seconds_ago

    def up(self):
        self.redis.start()
        eventually(lambda: self.server.beat("test", False) or not self.server.down_since)

    def wait(self, seconds=0):
        self.clock.advance(seconds)
        for watch in self.watches:
            watch.look()


@pytest.fixture
def fleet(db, own_redis, slack, clock):
    return Fleet(own_redis, clock)


def heard(slack):
    return [message["text"].split(":")[0] for message in slack.messages]


def test_one_alert_and_one_recovery_with_no_rule(fleet, slack, mailoutbox):
    fleet.down()
    for _ in range(20):
        fleet.wait(2)
    run()
    assert heard(slack) == ["OUTAGE"]
    assert "Cause: ConnectionError" in mailoutbox[0].body
    assert "each process limits to its share" in mailoutbox[0].body
    fleet.up()
    fleet.wait(4)
    assert Alert.objects.unresolved().count() == 1
    fleet.wait(1)
    run()
    assert heard(slack) == ["OUTAGE", "Recovered"]
    assert (len(mailoutbox), Alert.objects.get().state) == (2, "resolved")


def test_a_blip_is_no_outage_and_health_costs_no_query(fleet, django_assert_num_queries):
    with django_assert_num_queries(0):
        fleet.wait()
        fleet.down(seconds_ago=-60)
        fleet.wait()
        fleet.up()
        fleet.wait()


def test_flapping_makes_four_messages(fleet, slack):
    for _ in range(6):
        fleet.down()
        fleet.wait()
        fleet.up()
        fleet.wait(60)
    assert heard(slack) == ["OUTAGE", "Recovered", "OUTAGE"]
    fleet.wait(240)
    assert heard(slack) == ["OUTAGE", "Recovered", "OUTAGE", "Recovered"]


def test_it_is_not_over_while_one_process_is_cut_off(fleet, slack):
    fleet.down()
    fleet.wait()
    fleet.up()
    for _ in range(30):
        outage.report("TimeoutError", 2)
        fleet.wait(2)
    run()
    assert heard(slack) == ["OUTAGE"]


def test_a_periodic_run_ends_an_outage_whose_witnesses_died(fleet, slack, clock):
    fleet.down()
    fleet.wait()
    clock.advance(600)
    run()
    assert heard(slack) == ["OUTAGE"]
    fleet.up()
    clock.advance(30)
    run()
    assert heard(slack) == ["OUTAGE", "Recovered"]


def test_the_watch_retries_by_itself(fleet, slack):
    slack.answers = [(500, "")] * 2
    fleet.down()
    fleet.wait()
    fleet.up()
    for _ in range(4):
        fleet.wait(15)
    assert heard(slack) == ["OUTAGE", "Recovered"]


def test_resolving_it_by_hand_does_not_bring_it_back(fleet, slack):
    fleet.down()
    fleet.wait()
    states.resolve(Alert.objects.all(), "sam", now())
    fleet.wait(3600)
    assert heard(slack) == ["OUTAGE"]


def test_a_rule_chooses_recipients_and_reminders(fleet, slack, mailoutbox):
    options = {"emails": "oncall@example.com", "send_slack": False, "remind_minutes": 10}
    AlertRule.objects.create(name="Outage", kind="outage", **options)
    fleet.down()
    fleet.wait()
    fleet.wait(600)
    assert [message.to for message in mailoutbox] == [["oncall@example.com"]] * 2
    assert not slack.calls


def test_the_thread_logs_that_sql_is_down_too(fleet, monkeypatch, caplog):
    monkeypatch.setattr(outage, "report", Mock(side_effect=OperationalError))
    fleet.down()
    fleet.watches[0]._in_background()
    assert "since SQL fails too (OperationalError)" in caplog.text


def test_two_gunicorn_workers_and_no_celery(tmp_path, own_redis):
    with (
        Smtp() as smtp,
        Slack() as slack,
        Site(tmp_path, own_redis.url, site_settings(smtp, slack) + WHO) as site,
    ):
        site.manage("loaddata", "ratelimits_starter")
        url, workers = site.gunicorn("-w", "2"), set()

        def served():
            response = requests.get(f"{url}/api/lookup/", timeout=30)
            assert response.status_code in (200, 429)
            workers.add(response.headers["X-Worker"])
            return True

        eventually(lambda: served() and len(workers) == 2, within=60, every=0)
        own_redis.kill()
        eventually(lambda: served() and smtp.messages and slack.messages, within=30, every=0.1)
        own_redis.start()
        eventually(lambda: len(smtp.messages) > 1 and len(slack.messages) > 1, within=40)

        rows = (
            "print(Alert.objects.get().state, *Delivery.objects.values_list('attempts', flat=True))"
        )
        assert site.shell(rows) == "resolved 1 1 1 1"
        assert heard(slack) == ["OUTAGE", "Recovered"]
        assert [m["Subject"].split()[1] for m in smtp.messages] == ["OUTAGE:", "Recovered:"]


WHO = """
import os
def who(get_response):
    def answer(request):
        response = get_response(request)
        response["X-Worker"] = os.getpid()
        return response
    return answer
MIDDLEWARE = ["live_settings.who", *MIDDLEWARE]
"""
