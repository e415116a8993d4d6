"""Channels as staff add and test them, a site's own kind, and where secrets must not be."""

import logging

import pytest
from django.contrib.admin.models import LogEntry
from django.contrib.auth.models import Permission
from django.core.exceptions import ValidationError
from django.core.management import call_command

from ratelimits.models import AlertChannel, Change, Delivery
from ratelimits.reporting.alerts.channels import Channel, Undelivered
from ratelimits.reporting.alerts.problems import problems
from tests.admin.pages import again, filled, send, told
from tests.reporting.alerts.history import run
from tests.reporting.alerts.receivers import TOKEN, PagerDuty, Slack, Teams, Webhook

CHANNELS = "/admin/ratelimits/alertchannel/"
HOOK = {"name": "Hook", "kind": "webhook", "url": f"https://hooks.example/{TOKEN}"}
HOOK |= {"secret": Webhook.secret, "enabled": True}


@pytest.mark.parametrize("kind", [Slack, Teams, PagerDuty, Webhook])
def test_a_test_reports_the_true_outcome(admin_client, connect, kind):
    server = connect(kind())
    server.answers = [(503, "")]
    url = f"{CHANNELS}{server.channel.pk}/test/"
    page = admin_client.post(url, follow=True).text
    assert f"Not sent to {server.kind}." in page and "answered 503." in page
    assert "Failed: " in admin_client.get(CHANNELS).text
    assert problems() == []
    assert f"Sent to {server.kind}." in admin_client.post(url, follow=True).text
    assert "admin sent this" in str(server.messages[0])
    if kind is PagerDuty:
        assert list(server.incidents.values()) == ["resolve"]


def test_an_email_channels_test_names_each_address(admin_client, smtp):
    typed = "Sam <sam@example.com>; gone@example.com"
    channel = AlertChannel.objects.create(name="Sales", kind="email", recipients=typed)
    page = admin_client.post(f"{CHANNELS}{channel.pk}/test/", follow=True).text
    assert "Sent to sam@example.com." in page
    assert "Not sent to gone@example.com. The mail server answered 550 No such user" in page


def test_a_rule_reaches_its_own_channels_and_each_address_once(chronic, rule, teams, mailoutbox):
    def email(name, to, **fields):
        return AlertChannel.objects.create(name=name, kind="email", recipients=to, **fields)

    email("Unpicked", "unpicked@example.com", is_default=True)
    rule.channels.add(email("Off", "off@example.com", enabled=False))
    rule.channels.add(email("Picked", "OPS@example.com, sam@example.com"))
    run()
    assert sorted(message.to[0] for message in mailoutbox) == ["ops@example.com", "sam@example.com"]
    assert len(teams.messages) == 1


def test_a_deleted_channels_message_goes_nowhere_else(chronic, connect, slack, clock):
    private = connect(Slack())
    private.answers = [(500, "")]
    run()
    private.channel.delete()
    clock.advance(15)
    run()
    assert Delivery.objects.get(state="failed").error == "Its channel has been deleted."
    assert (len(slack.messages), len(private.messages)) == (1, 0)


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"kind": "fax"}, "Choose one of these: email, slack"),
        ({"url": ""}, "needs this"),
        ({"url": "hooks.example/x"}, "whole URL"),
        ({"url": "file:///x"}, "whole URL"),
        ({"url": "https://hooks.example:99999/"}, "whole URL"),
        ({"url": "https://a:b@hooks.example/"}, "user name"),
        ({"url": "http://localhost/"}, "private address"),
        ({"url": "http://[::1]/"}, "private address"),
        ({"secret": "whsec_c2hvcnQ="}, "24 to 64 bytes"),
        ({"secret": "pass wörd" * 5}, "24 to 64 bytes"),
        ({"kind": "pagerduty"}, "32 letters and digits"),
        ({"kind": "email", "recipients": "sales"}, "not an email address"),
    ],
)
def test_a_channel_that_cannot_work_is_refused(db, fields, cause):
    with pytest.raises(ValidationError, match=cause):
        AlertChannel.objects.create(**HOOK | fields)


def test_secrets_are_kept_and_never_shown(admin_client, client, django_user_model, tmp_path):
    pages = [admin_client.post(f"{CHANNELS}add/", HOOK | {"name": ""})]
    pasted = {"secret": f" {Webhook.secret}\n"}
    pages += [admin_client.post(f"{CHANNELS}add/", HOOK | pasted, follow=True)]
    channel = AlertChannel.objects.get()
    url, empty = f"{CHANNELS}{channel.pk}/", {"url": "", "secret": ""}
    pages += [admin_client.post(f"{url}change/", HOOK | empty | {"name": "Renamed"}, follow=True)]
    moved = HOOK | {"url": f"https://elsewhere.example/{TOKEN}", "secret": ""}
    pages += [admin_client.post(f"{url}change/", moved)]
    assert "enter the secret again" in pages[-1].text
    pages += [admin_client.get(url + p, follow=True) for p in ("change/", "delete/", "history/")]
    viewer = django_user_model.objects.create_user("viewer", is_staff=True)
    viewer.user_permissions.set(Permission.objects.filter(codename="view_alertchannel"))
    client.force_login(viewer)
    pages += [client.get(f"{url}change/")]
    assert {page.status_code for page in pages} == {200}
    assert client.get(f"{CHANNELS}?secret__startswith=whsec_X").status_code == 400

    call_command("dumpdata", "ratelimits", "admin", all=True, output=tmp_path / "all.json")
    dump = (tmp_path / "all.json").read_text()
    assert "Renamed" in dump and Change.objects.count() == LogEntry.objects.count() == 2
    assert TOKEN not in dump + "".join(page.text for page in pages)
    call_command("loaddata", tmp_path / "all.json", verbosity=0)
    stored = AlertChannel.objects.values_list("name", "url", "secret").get()
    assert stored == ("Renamed", HOOK["url"], HOOK["secret"])


def test_no_secret_reaches_changes_the_log_or_the_policy_file(admin_client, rule, caplog, capsys):
    caplog.set_level(logging.DEBUG)
    channel = AlertChannel.objects.create(**HOOK)
    rule.channels.add(channel)
    new = {"url": "https://hooks.example/n3wpath", "secret": f"whsec_{'n3wsecret' * 4}"}
    send(admin_client, f"alertchannel/{channel.pk}/change/", **new)
    assert AlertChannel.objects.values("url", "secret").get() == new
    call_command("ratelimits_policy", "export")
    channel.delete()

    changes = Change.objects.filter(kind="alertchannel").order_by("pk")
    assert [change.action for change in changes] == ["added", "changed", "deleted"]
    assert [field for field, _old, _new in changes[1].edits] == ["URL", "secret"]
    exported = capsys.readouterr().out
    assert "Hook" in exported
    kept = f"{list(Change.objects.values())}{list(LogEntry.objects.values())}{caplog.text}"
    assert TOKEN not in kept + exported and "n3w" not in kept + exported


def test_a_colleagues_new_secret_is_not_replaced_unseen(admin_client):
    url = f"{CHANNELS}{AlertChannel.objects.create(**HOOK).pk}/change/"
    mine, theirs = (filled(admin_client.get(url), secret=letter * 32) for letter in "AB")
    admin_client.post(url, theirs)
    page = admin_client.post(url, mine)
    assert "Not saved" in page.text and "A" * 32 not in page.text
    assert AlertChannel.objects.get().secret == "B" * 32
    again(admin_client, page, secret="A" * 32)
    assert AlertChannel.objects.get().secret == "A" * 32


def test_staff_are_told_what_is_lost_without_a_channel(admin_client, chronic, rule, pagerduty):
    rule.send_email = False
    rule.save()
    run()
    page = f"alertchannel/{pagerduty.channel.pk}"
    deleting = admin_client.get(f"{CHANNELS}{pagerduty.channel.pk}/delete/").text
    for said in (deleting, told(send(admin_client, f"{page}/change/", enabled=None))):
        assert "is left with nobody to tell" in said
        assert "1 alert that was sent there is not resolved yet" in said


def test_a_channel_from_a_dump_says_that_it_lacks_its_secret(chronic, webhook, tmp_path):
    call_command("dumpdata", "ratelimits.alertchannel", output=tmp_path / "channels.json")
    AlertChannel.objects.all().delete()
    call_command("loaddata", tmp_path / "channels.json", verbosity=0)
    assert problems() == ['The alert channel "webhook" is not filled in.']


def test_an_error_report_holds_no_secret(admin_client, monkeypatch, settings, mailoutbox):
    monkeypatch.setattr("ratelimits.reporting.alerts.channels.network.allowed", lambda _: 1 / 0)
    [handler] = [h for h in logging.getLogger("django").handlers if hasattr(h, "include_html")]
    monkeypatch.setattr(handler, "include_html", True)
    settings.ADMINS, admin_client.raise_request_exception = [("Sam", "sam@example.com")], False
    assert admin_client.post(f"{CHANNELS}add/", HOOK).status_code == 500
    report = mailoutbox[0].body + mailoutbox[0].alternatives[0][0]
    assert "ZeroDivisionError" in report and TOKEN not in report


class Sms(Channel):
    label = "SMS"
    fields = {"recipients": "Phone numbers.", "secret": "The gateway's token."}
    in_order = False
    sent = []

    def send(self, delivery, to):
        if to.recipient == "+1":
            raise Undelivered(f"No credit on {to.secret}", permanent=True)
        if to.recipient == "+2":
            raise KeyError(to.secret)
        self.sent.append((to.recipient, to.secret, delivery.title))


def test_a_sites_own_channel(chronic, rule, configure, admin_client, caplog, monkeypatch):
    monkeypatch.setattr(Sms, "sent", [])
    configure(ALERT_CHANNELS={"sms": f"{__name__}.Sms"})
    assert "?kind=sms" in admin_client.get(f"{CHANNELS}add/").text
    assert "Phone numbers." in admin_client.get(f"{CHANNELS}add/?kind=sms").text
    form = {"kind": "sms", "name": "Phones", "recipients": "+1, +2\n+3", "secret": TOKEN}
    admin_client.post(f"{CHANNELS}add/", form | {"enabled": True})
    rule.channels.set(AlertChannel.objects.all())
    run()
    assert Sms.sent == [("+3", TOKEN, "Acme keeps being throttled")]
    assert set(Delivery.objects.exclude(state="sent").values_list("state", "error")) == {
        ("failed", "No credit on …"),
        ("waiting", "The channel's code raised KeyError."),
    }
    assert TOKEN not in caplog.text
    configure(ALERT_CHANNELS=None)
    assert 'The alert channel "Phones" is of a kind that is not installed.' in problems()
