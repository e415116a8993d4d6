"""The outbox: at least once, not twice, and within what SMTP and Slack allow."""

import json
import socket
import sys
import threading

import pytest
from django.core import serializers
from django.db import connection

from ratelimits.models import Account, Alert, AlertRule, Delivery
from ratelimits.models.history import now
from ratelimits.reporting.alerts.channels import mail, posting
from ratelimits.reporting.alerts.channels.slack import Slack
from ratelimits.reporting.alerts.evaluation import evaluate
from ratelimits.reporting.alerts.problems import problems
from ratelimits.reporting.alerts.sending import outbox, recipients
from ratelimits.reporting.alerts.sending.delivery import deliver
from tests.reporting.alerts.history import refuse, run
from tests.reporting.alerts.receivers import TOKEN
from tests.support.servers import free_port

pytestmark = pytest.mark.usefixtures("rule")


def row(channel):
    return Delivery.objects.get(channel=channel)


@pytest.mark.parametrize(
    ("admins", "to"),
    [
        ([("Sam", "sam@example.com")], "sam@example.com"),
        (["sam@example.com"], "sam@example.com"),
        (['"Ops, Sam" <sam@example.com>'], '"Ops, Sam" <sam@example.com>'),
    ],
)
def test_admins_are_the_default(chronic, configure, settings, smtp, admins, to):
    configure(ALERT_EMAILS=[])
    settings.ADMINS = admins
    run()
    assert [message["To"] for message in smtp.messages] == [to]


def test_a_failing_channel_is_retried_with_back_off_and_the_other_is_not(
    chronic, clock, slack, smtp
):
    smtp.answers = ["451 Try later"] * 2
    attempts = []
    for seconds in (0, 11, 4, 22, 8, 600):  # it waits 11 to 15 seconds, and then twice that
        clock.advance(seconds)
        run()
        attempts.append(row("email").attempts)
    assert attempts == [1, 1, 2, 2, 3, 3]
    assert len(smtp.messages) == len(slack.calls) == 1
    assert (row("email").state, row("email").error) == ("sent", "")


def test_one_refused_address_fails_visibly_and_alone(chronic, smtp, clock, admin_client):
    AlertRule.objects.update(emails="gone@example.com, sam@example.com")
    for _ in range(2):
        run()
        clock.advance(15)
    assert set(Delivery.objects.values_list("recipients", "state", "attempts", "error")) == {
        ("gone@example.com", "failed", 1, "The mail server answered 550 No such user"),
        ("sam@example.com", "sent", 1, ""),
    }
    assert [message["To"] for message in smtp.messages] == ["sam@example.com"]
    listed = admin_client.get("/admin/ratelimits/alert/").text
    assert "Failed: gone@example.com; Sent: sam@example.com" in listed
    [problem] = problems()
    assert problem.startswith("1 alert message has failed.")
    assert "No such user" in problem


def test_a_bad_address_from_a_fixture_stops_nothing_else(chronic, slack, smtp):
    AlertRule.objects.update(emails="<@>")
    run()
    assert row("email").error
    assert len(slack.messages) == 1


def test_retries_end(chronic, clock, mail_to):
    mail_to(free_port())
    run()
    assert problems()[0].startswith(
        "1 alert message is undelivered. To ops@example.com: ConnectionRefusedError"
    )
    Delivery.objects.update(attempts=mail.Email.max_attempts - 1)
    clock.advance(15)
    deliver()
    assert row("email").state == "failed"


def test_silent_servers_do_not_hang_the_run(chronic, configure, mail_to, monkeypatch):
    monkeypatch.setattr(mail, "TIMEOUT", 0.1)
    monkeypatch.setattr(posting, "TIMEOUT", 0.1)
    with socket.create_server(("127.0.0.1", 0)) as silent:
        mail_to(port := silent.getsockname()[1])
        configure(SLACK_SECRET_URL=f"http://127.0.0.1:{port}/{TOKEN}")
        run()
    assert (row("email").state, row("slack").state) == ("waiting", "waiting")
    assert row("slack").error == "Slack could not be reached: TimeoutError"


def test_a_run_that_starts_in_mid_send_sends_nothing_twice(chronic, slack, mailoutbox, monkeypatch):
    for channel in (mail.Email, Slack):
        monkeypatch.setattr(channel, "send", lambda *a, send=channel.send: (run(), send(*a)))
    run()
    assert len(mailoutbox) == len(slack.calls) == 1


def test_a_crash_in_mid_send_loses_nothing(chronic, clock, mailoutbox, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(SystemExit):
        patch.setattr(mail.Email, "send", lambda *_: sys.exit())
        run()
    assert deliver() == 0
    clock.advance(300)
    assert deliver() == len(mailoutbox) == 1


def test_a_crash_before_queueing_loses_nothing(chronic, mailoutbox, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(SystemExit):
        patch.setattr(recipients, "of_rule", lambda _: sys.exit())
        run()
    run()
    assert Alert.objects.count() == len(mailoutbox) == 1


if connection.vendor != "sqlite":  # threads cannot write to one in-memory database

    @pytest.mark.django_db(transaction=True)
    def test_runs_at_once_open_and_send_once(chronic, slack, mailoutbox):
        start, failures = threading.Barrier(6), []

        def work():
            try:
                start.wait()
                run()
            except Exception as error:
                failures.append(error)
            connection.close()

        threads = [threading.Thread(target=work) for _ in range(6)]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
        assert not failures
        assert Alert.objects.count() == len(mailoutbox) == len(slack.calls) == 1


@pytest.mark.parametrize(
    ("answer", "state", "error"),
    [
        ((400, "invalid_payload"), "failed", "400 invalid_payload"),
        ((403, "action_prohibited"), "failed", "403 action_prohibited"),
        ((404, "no_service"), "failed", "404 no_service"),
        ((410, "channel_is_archived"), "failed", "410 channel_is_archived"),
        ((404, f"Cannot POST /services/T0/B0/{TOKEN}"), "failed", "404"),
        ((302, "", {"Location": "/"}), "failed", "302"),
        ((429, "rate_limited", {"Retry-After": "soon"}), "waiting", "429 rate_limited"),
        ((500, "rollup_error"), "waiting", "500 rollup_error"),
        ((503, "<html>"), "waiting", "503"),
    ],
)
def test_slacks_errors(chronic, slack, clock, answer, state, error):
    slack.answers = [answer]
    run()
    assert (row("slack").state, row("slack").error) == (state, f"Slack answered {error}.")
    clock.advance(15)
    run()
    assert len(slack.messages) == (state == "waiting")


def test_retry_after_holds_back_every_slack_message(chronic, slack, clock):
    slack.answers = [(429, "rate_limited", {"Retry-After": "120"})]
    run()
    clock.advance(119)
    refuse("i192.0.2.1")
    run()
    assert len(slack.calls) == 1
    clock.advance(1)
    run()
    assert [message["text"].split()[0] for message in slack.messages] == ["Acme", "192.0.2.1"]


def test_slack_gets_a_message_a_second(db, slack, monkeypatch):
    monkeypatch.setattr(Slack, "pace", 1.0)
    for _ in range(2):
        deliver(outbox.queue_test(recipients.of_rule(None), "sam", now()))
    assert slack.calls[1] - slack.calls[0] >= 0.99


@pytest.mark.parametrize(
    "url", ["http://127.0.0.1:{port}/", "http://127.0.0.1:{port}/\x01", "http://[/"]
)
def test_the_webhook_is_in_no_row_or_log(chronic, configure, caplog, url):
    configure(SLACK_SECRET_URL=url.format(port=free_port()) + TOKEN)
    run()
    assert row("slack").error.startswith("Slack could not be reached")
    assert "not delivered by slack" in caplog.text
    rows = serializers.serialize("json", [*Delivery.objects.all(), *Alert.objects.all()])
    assert TOKEN not in rows + caplog.text + "".join(problems())


@pytest.mark.parametrize(
    ("name", "shown"),
    [
        ("<!channel> <http://x.example|go> & co", None),
        ("<b>*Café*</b> =cmd()", None),
        ("Acme\r\nBcc: x@example.com\u2028Plan: None", "Acme Bcc: x@example.com Plan: None"),
        ("=?utf-8?q?a=0ABcc:_x@example.com?=", None),
    ],
)
def test_a_name_stays_text(chronic, slack, smtp, name, shown):
    Account.objects.update(name=name)
    run()
    [email], [message], shown = smtp.messages, slack.messages, shown or name
    assert (email["Bcc"], email.get_content_type()) == (None, "text/plain")
    assert (
        email["Subject"].strip() == f"[Django] {shown.replace('=?', '= ?')} keeps being throttled"
    )
    assert f"Client: {shown}" in email.get_content().splitlines()
    *named, link = message["blocks"]
    assert {block["text"]["type"] for block in named} == {"plain_text"}
    assert not set("<>") & set(json.dumps([message["text"], named]))
    assert link["text"]["text"].startswith("<https://api.example.com/admin/")


@pytest.mark.parametrize("character", "&😀")
def test_long_names_fit_slacks_sizes(acme, slack, character):
    Account.objects.bulk_create(
        Account(slug=f"c{n}", name=character * 200, plan=acme.plan) for n in range(80)
    )
    first, *others = (account.subject for account in Account.objects.exclude(pk=acme.pk))
    for subjects in ([first], others):
        refuse(*subjects, endpoint=character * 220)
        run()
    assert len(slack.messages) == 2
    for text in slack.texts:
        assert "&" not in text.replace("&amp;", "")
        assert text.endswith("|Open in the admin>")


def test_problems_are_said_plainly(acme, rule, configure, clock):
    assert problems() == []
    refuse(acme.subject)
    evaluate()
    assert problems() == []
    clock.advance(301)
    assert problems() == ["1 alert message is undelivered."]
    deliver()
    configure(ALERT_EMAILS=[])
    default, of_rule = problems()
    assert "no default recipient" in default
    assert of_rule == 'The alert rule "Chronic" has no recipient.'
    AlertRule.objects.update(enabled=False)
    assert problems()[0].startswith("No alert rule is enabled")


def test_the_log_says_that_nobody_is_told(chronic, configure, caplog):
    configure(ALERT_EMAILS=[])
    run()
    assert "Acme keeps being throttled" in caplog.text
    assert "no default recipient" in caplog.text


def test_messages_that_failed_together_are_retried_apart(chronic, mail_to, configure):
    configure(ALERT_EMAILS=[f"ops{n}@example.com" for n in range(4)])
    mail_to(free_port())
    run()
    waits = {(each.due_at - now()).total_seconds() for each in Delivery.objects.all()}
    assert len(waits) > 1
    assert all(11 < wait <= 15 for wait in waits)
