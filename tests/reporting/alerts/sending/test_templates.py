"""A site's own wording."""

import pytest

from ratelimits.models import Account, AlertRule
from tests.reporting.alerts.history import refuse, run, spend

pytestmark = pytest.mark.usefixtures("rule")


@pytest.fixture
def override(settings, tmp_path):
    def write(**templates):
        (folder := tmp_path / "ratelimits" / "alerts").mkdir(parents=True)
        for name, text in templates.items():
            (folder / f"{name}.txt").write_text(text)
        settings.TEMPLATES = [settings.TEMPLATES[0] | {"DIRS": [tmp_path]}]

    return write


def test_one_kinds_template_words_every_channel(chronic, override, mailoutbox, slack, pagerduty):
    Account.objects.update(name="R&D <West>")
    override(chronic="Call {{ alert.figures.client }}\n\n{{ alert.figures.refusals }} refusals\n")
    run()
    assert mailoutbox[0].body.startswith("Call R&D <West>\n\n100 refusals\n\nhttps://")
    assert slack.messages[0]["text"] == "Call R&amp;D &lt;West&gt;"
    assert pagerduty.messages[0]["payload"]["summary"] == "Call R&D <West>"


def test_a_digests_template(acme, override, mailoutbox):
    override(digest="{{ count }} at once")
    refuse(acme.subject, "i192.0.2.1")
    run()
    assert mailoutbox[0].subject == "[Django] 2 at once"


@pytest.mark.parametrize("text", ["{% if %}", "{% url 'nowhere' %}", " \n"])
def test_a_broken_template_loses_no_alert(chronic, override, mailoutbox, caplog, text):
    override(alert=text)
    run()
    assert mailoutbox[0].body.startswith("Acme keeps being throttled\n\nClient: Acme\n")
    assert ("alert template failed" in caplog.text) == bool(text.strip())


def test_a_contact_is_not_told_the_rules_name(acme, mailoutbox):
    Account.objects.update(contact_email="it@acme.example")
    AlertRule.objects.create(name="Upsell these", kind="quota", tell_contact=True)
    AlertRule.objects.create(name="Other", kind="quota", quota_percent=95)
    spend(acme, 90)
    run()
    staff, contact = mailoutbox
    assert staff.subject.endswith("(Upsell these)")
    assert contact.subject == "Acme has used 90% of the quota of 100/day"
    assert "Upsell" not in contact.body
