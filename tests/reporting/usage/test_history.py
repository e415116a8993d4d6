from datetime import UTC, datetime, timedelta

import pytest
from django.http import HttpResponse
from django.test import Client
from django.urls import path

from ratelimits.limiter import Tenant
from ratelimits.models import Change, Endpoint, Limit, Quota, Refusal, Sender, Span, Traffic, Usage
from ratelimits.policy.callers import Caller
from ratelimits.reporting import periodic
from ratelimits.reporting.usage import retention, slices, sums
from ratelimits.reporting.usage.batches import OVERLOADED
from ratelimits.reporting.usage.reports.names import names
from ratelimits.reporting.usage.tallies import tallies
from tests.reporting.usage.traffic import REFUSED, tally, total
from tests.support import docs
from tests.support.policy import keyed_client, make_plan, statuses

pytestmark = pytest.mark.django_db
urlpatterns = [path("broken/", lambda request: HttpResponse(status=502))]
NOON = datetime(2031, 1, 15, 12, tzinfo=UTC)


def test_every_span_agrees_with_what_was_served(host, clock, customer):
    client = customer("3/minute")
    served = []
    for step in (0, 61, 3600, 86400 - 3661):
        clock.advance(step)
        served += statuses(client, 5)
        periodic.run()

    assert (served.count(200), served.count(429)) == (12, 8)
    for span, count in zip(Span, (4, 3, 2), strict=True):
        assert Traffic.objects.filter(span=span).count() == count
        for model in (Traffic, Usage):
            assert (total("allowed", model, span), total("refused", model, span)) == (12, 8)
        assert total("count", Refusal, span) == 8


def test_use_is_kept_by_key_endpoint_and_hour(clock, customer):
    first = customer("1000/hour")
    second = keyed_client(first.account, expires_at=None)
    report = Endpoint.objects.create(match="report", cost=50)
    statuses(first, 2)
    statuses(first, 1, "/api/report/")
    clock.advance(3600)
    statuses(second, 3, "/api/report/")
    periodic.run()

    hours = Usage.objects.filter(span=Span.HOUR, subject=first.account.subject, plan="acme-plan")
    assert set(hours.values_list("start", "key_id", "endpoint", "allowed", "units")) == {
        (NOON, first.key.pk, "lookup", 2, 2),
        (NOON, first.key.pk, str(report), 1, 50),
        (NOON + timedelta(hours=1), second.key.pk, str(report), 3, 150),
    }


def test_a_key_says_when_it_was_last_used(clock, customer):
    client = customer("1/hour")
    unused = keyed_client(client.account).key
    statuses(client, 1)
    clock.advance(75)
    assert statuses(client, 1) == [429]
    periodic.run()
    clock.set(NOON)  # a batch that comes late does not move it back
    statuses(client, 1)
    periodic.run()

    client.key.refresh_from_db()
    unused.refresh_from_db()
    assert (client.key.last_used_at, unused.last_used_at) == (NOON + timedelta(seconds=75), None)


def test_a_refusal_keeps_the_value_that_its_limit_had(clock, customer):
    client, limit = customer("2/hour"), Limit.objects.get()
    statuses(client, 3)
    limit.rate = "3/hour"
    limit.save()
    statuses(client, 3)
    periodic.run()

    rows = Refusal.objects.filter(span=Span.MINUTE, code=REFUSED, limit_id=limit.pk)
    assert dict(rows.values_list("limit", "count")) == {"2/hour": 1, "3/hour": 2}


def test_shadow_and_shed_are_not_counted_as_refused(clock, customer):
    statuses(customer({"rate": "1/hour", "shadow": True}), 3)
    tally("u7", OVERLOADED, times=4)
    periodic.run()

    assert [total(field) for field in ("allowed", "refused", "shed")] == [3, 0, 4]
    assert total("refused", Usage) == 0
    by_code = Refusal.objects.filter(span=Span.DAY).values_list("code", "count")
    assert dict(by_code) == {"shadow": 2, "overloaded": 4}


@pytest.mark.urls(__name__)
def test_errors_and_response_time_are_kept(customer):
    client = customer("10/hour")
    assert statuses(client, 2, "/broken/") + statuses(client, 1, "/none/") == [502, 502, 404]
    periodic.run()
    assert (total("allowed"), total("errors")) == (3, 2)
    assert total("seconds") > 0


def test_refusals_cost_the_request_no_sql_and_no_send(
    redis_server, customer, django_assert_num_queries
):
    client = customer("1/hour")
    statuses(client, 2)
    before = redis_server.calls("rpush")
    with django_assert_num_queries(0):
        assert set(statuses(client, 50)) == {429}
    assert redis_server.calls("rpush") == before
    periodic.run()
    assert (redis_server.calls("rpush"), total("refused")) == (before + 1, 51)


def test_a_spray_of_addresses_writes_few_rows_and_keeps_totals(clock):
    for run in range(3):
        for batch in range(4):
            for n in range(1000):
                tally(f"i10.{run}.{batch}.{n}", REFUSED if n % 2 else "")
            if run == 2:  # it comes when every slice is full
                tally("i203.0.113.7", REFUSED, times=5)
            tallies().flush()
        periodic.run()

    for span in Span:
        for model in (Usage, Refusal):
            assert model.objects.filter(span=span).count() == slices.MAX_ADDRESSES[span] + 1
        assert (total("allowed", Usage, span), total("refused", Usage, span)) == (6000, 6020)
        assert total("units", Usage, span) == 6000
        assert total("count", Refusal, span) == 6020
        assert total("count", Refusal, span, subject="i203.0.113.7") == 20


def test_accounts_are_never_folded(clock):
    for n in range(300):
        tally(f"a{n}")
        tally(f"i10.0.0.{n}", REFUSED)
    periodic.run()
    assert Usage.objects.filter(span=Span.MINUTE, subject__startswith="a").count() == 300
    assert total("refused", Usage, subject="") == 300 - sums.MAX_ADDRESSES


def test_odd_names_and_absurd_costs_do_not_hold_up_history():
    for tenant in (Tenant("x", None, "a\0b\ud800" + "c" * 500), Tenant("X", None, "Upper")):
        tally(Caller("i1").as_tenant(tenant))
    tally("a1", units=10**20)
    periodic.run()
    assert total() == 3
    assert names(["tx", "tX"]) == {"tx": "ab?" + "c" * 197, "tX": "Upper"}


def test_without_time_zone_support(settings, clock):
    settings.USE_TZ, settings.TIME_ZONE = False, "America/New_York"
    make_plan("2/day", default_for="anonymous")
    assert statuses(Client(), 3) == [200, 200, 429]
    periodic.run()
    assert Traffic.objects.get(span=Span.MINUTE).start.isoformat() == "2031-01-15T07:00:00"
    assert total("refused", Usage, subject="i127.0.0.1") == 1


def test_rows_go_when_the_docs_say(clock, customer):
    statuses(customer("1/day"), 2)
    periodic.run()
    days = {}
    for model in (Traffic, Usage, Refusal):
        row = docs.read("history").split(f"| `{model.__name__}` |")[-1].split("\n")[0]
        stated = [int(cell.split()[0]) for cell in row.split("|")[-4:-1]]
        days |= {(model, span): kept for span, kept in zip(Span, stated, strict=True)}

    for kept in sorted(set(days.values())):
        for age in (kept, kept + 1):
            clock.set(NOON + timedelta(days=age))
            periodic.run()
            left = {(m, span) for m, span in days if m.objects.filter(span=span).exists()}
            assert left == {where for where in days if days[where] >= age}
    assert not Quota.objects.exists() and not Sender.objects.exists()


def test_only_the_changes_that_clients_cause_are_pruned(clock):
    for kind, days in (("ban", 34), ("ban", 36), ("apikey", 900)):
        Change.objects.create(kind=kind, summary=days, at=NOON - timedelta(days=days))
    retention.prune()
    assert [change.summary for change in Change.objects.all()] == ["34", "900"]


def test_a_long_backlog_is_pruned_over_several_runs(clock, monkeypatch):
    monkeypatch.setattr(retention, "AT_ONCE", 2)
    for minute in range(5):
        Usage.objects.create(span=Span.MINUTE, start=NOON - timedelta(days=9, minutes=minute))
    retention.prune()
    assert Usage.objects.count() == 2
    retention.prune()
    assert Usage.objects.count() == 0


def test_names_take_a_fixed_number_of_queries(customer, admin_user, django_assert_max_num_queries):
    client = customer()
    for name in ("Old name", "New name"):
        tally(Caller("i1").as_tenant(Tenant(7, None, name)))
        periodic.run()
    expected = {
        client.account.subject: "Acme",
        f"u{admin_user.pk}": "admin",
        f"k{client.key.pk}": "Acme, key test",
        "t7": "New name",
        "t8": "Tenant 8",
        "i203.0.113.7": "203.0.113.7",
        "": "Other addresses",
        "*": "Everyone",
        "u~digest": "User ~digest",
    } | {f"a{n}": f"Account {n}" for n in range(90_000, 90_100)}
    with django_assert_max_num_queries(6):
        assert names(expected) == expected


def test_the_example_query(clock, customer):
    client = customer("100/day")
    statuses(client, 3)
    statuses(client, 1, "/api/report/")
    periodic.run()
    scope = {"account": client.account}
    exec(docs.example("history", "Reading it"), scope)
    assert list(scope["by_endpoint"]) == [("lookup", 3), ("report", 1)]
