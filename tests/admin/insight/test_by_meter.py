"""Every meter and label, on the dashboard, the support page and in their exports."""

import pytest

from ratelimits import limiter
from ratelimits.engine.rates import MINUTE
from ratelimits.reporting import periodic
from tests.admin.insight.pages import DASHBOARD, link, part, rows, sheet, support
from tests.admin.pages import staff
from tests.support.policy import keyed_client, make_account, statuses


@pytest.fixture
def metered(acme):
    """No limit names these meters."""
    statuses(keyed_client(acme), 2)
    for units, label in ((1200, "large"), (300, "=<small>"), (5, "")):
        limiter.charge(acme, units, meter="tokens", label=label)
    limiter.charge(acme, 7, meter="images")
    limiter.charge(make_account(acme.plan, "beta"), 100, meter="tokens", label="large")
    periodic.run()


def test_the_support_page_has_the_clients_own(admin_client, acme, metered):
    page = admin_client.get(support(acme.subject))

    tokens = ["tokens 1,505", "large 1,200", "=<small> 300", "(no label) 5"]
    assert rows(page, "by-meter") == ["cost 2", "images 7", "requests 2", *tokens]
    heading, *lines = sheet(admin_client.get(link(page, "Export meters as CSV")))
    assert heading == ["start_utc", "client", "plan", "meter", "label", "units"]
    assert sorted(line[4:] for line in lines if line[3] == "tokens") == [
        ["", "5"],
        ["'=<small>", "300"],
        ["large", "1200"],
    ]


@pytest.mark.parametrize("period", ["hour", "day", "month"])
def test_the_dashboard_has_the_sites(admin_client, metered, period):
    page = admin_client.get(DASHBOARD, {"period": period})

    assert rows(page, "by-meter")[3:5] == ["tokens 1,605", "large 1,300"]
    lines = sheet(admin_client.get(link(page, "Export meters as CSV")))
    large = [(r[2], r[-1]) for r in lines if r[-2] == "large"]
    assert sorted(large) == [("Acme", "1200"), ("Beta", "100")]
    assert staff("view_traffic").get(link(page, "Export meters as CSV")).status_code == 403


def test_labels_that_do_not_fit_still_add_up(admin_client, acme, clock):
    for units in range(1, 14):
        limiter.charge(acme, units, meter="tokens", label=f"model-{units}")
    clock.advance(5 * MINUTE)
    periodic.run()

    page = admin_client.get(DASHBOARD, {"period": "hour"})

    total, busiest, *_, rest = rows(page, "by-meter")
    assert (total, busiest, rest) == ("tokens 91", "model-13 13", "(all other labels) 6")
    assert "By the quarter hour: Jan 15, 11:00 \u2013 12:14." in part(page, "by-meter")
