"""Alerts, deliveries and rules as staff meet them."""

import re
from datetime import timedelta

import pytest
from django.contrib.admin.models import LogEntry
from django.contrib.auth.models import Permission
from django.db import connection
from django.test.utils import CaptureQueriesContext

from ratelimits.models import Account, Alert, AlertRule, Change, Delivery
from ratelimits.models.history import now
from tests.admin.pages import filled, send, told
from tests.reporting.alerts.history import refuse, run
from tests.reporting.alerts.receivers import TOKEN

ALERTS, RULES, DELIVERIES = (f"/admin/ratelimits/{m}/" for m in ("alert", "alertrule", "delivery"))


@pytest.fixture
def alert(acme, rule, slack):
    slack.answers = [(404, "no_service")]
    refuse(acme.subject)
    run()
    return Alert.objects.get()


@pytest.fixture
def viewer(client, django_user_model):
    user = django_user_model.objects.create_user("viewer", is_staff=True)
    user.user_permissions.set(Permission.objects.filter(codename__startswith="view_"))
    client.force_login(user)
    return client


@pytest.mark.parametrize(
    ("action", "state", "hours"),
    [
        ("acknowledge", "acknowledged", None),
        ("snooze_hour", "snoozed", 1),
        ("snooze_day", "snoozed", 24),
        ("snooze_week", "snoozed", 168),
        ("resolve", "resolved", None),
    ],
)
@pytest.mark.parametrize("url", ["?state__exact=open", "{pk}/change/"])
def test_handling_an_alert(admin_client, alert, url, action, state, hours):
    form = {"action": action, "_selected_action": alert.pk}
    admin_client.post(ALERTS + url.format(pk=alert.pk), form)
    alert.refresh_from_db()
    assert (alert.state, alert.handled_by) == (state, "admin")
    assert alert.snoozed_until == (hours and now() + timedelta(hours=hours))
    assert LogEntry.objects.get().get_edited_object() == alert
    change = Change.objects.get(kind="alert")
    assert (change.author, change.edits[0]) == ("admin", ["state", "Open", state.capitalize()])


def test_a_stale_page_does_not_undo_a_colleagues_snooze(admin_client, alert):
    url = f"{ALERTS}{alert.pk}/change/"
    mine, theirs = (filled(admin_client.get(url)) for _ in range(2))
    admin_client.post(url, theirs | {"action": "snooze_week"})
    said = told(admin_client.post(url, mine | {"action": "acknowledge"}, follow=True))
    assert "Nothing was done" in said and "Open → Snoozed" in said
    assert Alert.objects.get().state == "snoozed"


def test_a_double_click_sends_one_test(admin_client, rule, mailoutbox):
    form = filled(admin_client.get(f"{RULES}{rule.pk}/change/"))
    for _ in range(2):
        admin_client.post(f"{RULES}{rule.pk}/test/", form)
    assert len(mailoutbox) == 1


def test_an_alert_leads_to_its_clients_history(admin_client, alert, acme):
    page = admin_client.get(f"{ALERTS}{alert.pk}/change/").text
    url = re.search(r'href="([^"]+)">Usage and refusals', page)[1]
    assert acme.name in admin_client.get(url).text


def test_a_resolved_alert_cannot_be_snoozed(admin_client, alert):
    for action in ("resolve", "snooze_day"):
        page = admin_client.post(f"{ALERTS}{alert.pk}/change/", {"action": action}, follow=True)
    assert "nothing changed" in page.text
    assert Alert.objects.get().state == "resolved"


def test_only_an_alert_that_is_over_can_be_deleted(admin_client, alert, clock):
    assert "/delete/" not in admin_client.get(f"{ALERTS}{alert.pk}/change/").text
    bulk = {"action": "delete_selected", "_selected_action": alert.pk}
    for url, form in ((f"{ALERTS}{alert.pk}/delete/", {}), (ALERTS, bulk)):
        page = admin_client.post(url, form | {"post": "yes"}).text
        assert "The cause of these alerts goes on" in page
        assert "have permission" not in page
    assert Alert.objects.exists()
    clock.advance(3600)
    run()
    assert "/delete/" in admin_client.get(f"{ALERTS}{alert.pk}/change/").text
    admin_client.post(f"{ALERTS}{alert.pk}/delete/", {"post": "yes"})
    assert not Alert.objects.exists()


def test_a_failed_delivery_is_shown_and_can_be_retried(admin_client, alert, slack, mailoutbox):
    assert "Failed: Slack; Sent: ops@example.com" in admin_client.get(ALERTS).text
    assert "404 no_service" in admin_client.get(f"{ALERTS}{alert.pk}/change/").text
    form = {"action": "retry", "_selected_action": [d.pk for d in Delivery.objects.all()]}
    page = admin_client.post(DELIVERIES, form, follow=True).text
    assert "Sent to Slack." in page
    assert "has failed" not in page
    assert Delivery.objects.get(channel="slack").attempts == 2
    assert len(slack.messages) == len(mailoutbox) == 1


def test_the_test_button(admin_client, rule, slack, mailoutbox, configure):
    rule.emails = "sales@example.com"
    rule.save()
    slack.answers = [(403, "invalid_token")]
    page = admin_client.post(f"{RULES}{rule.pk}/test/", follow=True).text
    assert "Sent to sales@example.com." in page
    assert "Not sent to Slack. Slack answered 403 invalid_token." in page
    assert TOKEN not in page
    admin_client.post(f"{RULES}test/")
    assert [message.to[0] for message in mailoutbox] == ["sales@example.com", "ops@example.com"]
    assert "admin sent this" in slack.texts[0]
    assert admin_client.get(f"{RULES}test/").status_code == 405
    configure(ALERT_EMAILS=[], SLACK_SECRET_URL=None)
    assert "no recipient to send to" in admin_client.post(f"{RULES}test/", follow=True).text


def test_viewers_can_change_nothing(viewer, alert, rule, slack):
    failed = Delivery.objects.get(state="failed")
    for url, row, action in ((ALERTS, alert, "resolve"), (DELIVERIES, failed, "retry")):
        page = viewer.get(f"{url}{row.pk}/change/")
        assert page.status_code == 200
        assert 'name="action"' not in page.text
        assert viewer.post(f"{url}{row.pk}/change/", {"action": action}).status_code == 403
        viewer.post(url, {"action": action, "_selected_action": row.pk})
    for url in (RULES, f"{RULES}{rule.pk}/change/"):
        assert "Send a test" not in viewer.get(url).text
    assert viewer.post(f"{RULES}test/").status_code == 403
    assert (Alert.objects.get().state, len(slack.calls)) == ("open", 1)


def test_a_name_stays_text_on_every_page(admin_client, acme, rule, configure):
    configure(ALERT_EMAILS=["<script>@example.com"])
    Account.objects.update(name="<script>alert(1)</script>")
    refuse(acme.subject)
    run()
    for url, model in ((ALERTS, Alert), (DELIVERIES, Delivery), (RULES, AlertRule)):
        for page in (url, f"{url}{model.objects.get().pk}/change/"):
            text = admin_client.get(page).text
            assert "&lt;script&gt;" in text
            assert "<script>" not in text


def test_lists_take_a_fixed_number_of_queries(admin_client, alert, teams):
    def queries():
        with CaptureQueriesContext(connection) as made:
            for url in (ALERTS, DELIVERIES, RULES, "/admin/ratelimits/alertchannel/"):
                assert admin_client.get(url).status_code == 200
        return len(made)

    queries()
    before = queries()
    for kind in ("quota", "surge", "key"):
        AlertRule.objects.create(name=kind, kind=kind).channels.add(teams.channel)
    refuse(*(f"i192.0.2.{n}" for n in range(30)))
    run()
    queries()  # the first after an edit reloads the policy
    assert queries() == before


def test_in_a_browser(live_server, page, admin_user, alert, slack, pagerduty):
    page.goto(f"{live_server.url}/admin/ratelimits/alertchannel/add/")
    page.fill("#id_username", "admin")
    page.fill("#id_password", "password")
    page.click("[type=submit]")

    page.get_by_role("link", name="PagerDuty").click()
    for name, text in (("name", "On call"), ("secret", pagerduty.secret), ("url", pagerduty.url)):
        page.fill(f"#id_{name}", text)
    page.click("[name=_continue]")
    page.get_by_role("button", name="Send a test").click()
    page.get_by_text("Sent to On call.").wait_for()
    assert TOKEN not in page.content()

    page.goto(f"{live_server.url}{RULES}add/")
    page.fill("#id_name", "Quotas")
    page.get_by_label("On call").check()
    page.fill("#id_refusals", "")
    assert not page.is_visible("#id_quota_percent")
    page.select_option("#id_kind", "quota")
    assert not page.is_visible("#id_refusals")
    page.fill("#id_quota_percent", "90")
    page.click("[name=_continue]")
    page.get_by_role("button", name="Send a test").click()
    page.get_by_text("Sent to Slack.").wait_for()
    rule = AlertRule.objects.get(kind="quota")
    assert (rule.quota_percent, rule.refusals, rule.channels.get().name) == (90, 100, "On call")

    page.goto(f"{live_server.url}{ALERTS}{alert.pk}/change/")
    page.get_by_role("button", name="Acknowledge").click()
    page.locator("#alert-state", has_text="Acknowledged").wait_for()
    page.locator(".alert-deliveries tr", has_text="Failed").get_by_role("link").click()
    page.get_by_role("button", name="Retry now").click()
    page.locator("#delivery-state", has_text="Sent").wait_for()
    assert slack.messages[-1]["text"] == "Acme keeps being throttled"


def test_a_rule_that_reaches_nobody_is_pointed_out(rule, admin_client):
    page = f"alertrule/{rule.pk}/change/"
    assert "reaches nobody" not in told(send(admin_client, page, send_slack=None))
    assert "reaches nobody" in told(send(admin_client, page, send_email=None))
