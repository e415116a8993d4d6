"""Deliveries as version 0.1.0 stored them."""

from django.db import connection
from django.db.migrations.executor import MigrationExecutor

from ratelimits.models import Alert, Delivery
from ratelimits.reporting.alerts.sending.delivery import deliver


def test_a_waiting_email_reaches_each_of_its_addresses(transactional_db, mailoutbox, slack):
    executor = MigrationExecutor(connection)
    [newest] = executor.loader.graph.leaf_nodes("ratelimits")
    path = executor.loader.graph.forwards_plan(newest)
    before = path[[name.endswith("_alert_channels") for _, name in path].index(True) - 1]
    old = executor.migrate([before]).apps
    try:
        alert = old.get_model("ratelimits", "Alert").objects.create(title="Acme")
        for channel, recipients, state in (
            ("email", "a@example.com\nb@example.com", "waiting"),
            ("email", "c@example.com\nd@example.com", "sent"),
            ("slack", "", "waiting"),
        ):
            fields = {"channel": channel, "recipients": recipients, "state": state}
            alert.deliveries.create(title="Acme", body="Throttled", **fields)
    finally:
        MigrationExecutor(connection).migrate([newest])

    assert deliver() == 3
    assert sorted(message.to for message in mailoutbox) == [["a@example.com"], ["b@example.com"]]
    assert slack.texts == ["Acme\nThrottled"]
    assert Alert.objects.get().deliveries.count() == Delivery.objects.count() == 4
