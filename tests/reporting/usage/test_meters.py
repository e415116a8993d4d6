"""Usage of every meter and label: exact by the quarter hour, final once closed, counted once."""

import asyncio
import html
import json
import re
from collections import Counter
from datetime import UTC, datetime, timedelta
from unittest import mock
from zoneinfo import ZoneInfo

import pytest
from asgiref.sync import async_to_sync
from django.core.cache import cache
from django.http import HttpResponse, StreamingHttpResponse
from django.test import AsyncClient, RequestFactory
from django.urls import path, reverse

from ratelimits import limiter
from ratelimits.engine.backends.node import Node
from ratelimits.models import Hold, MeterTotal, Quota, Usage
from ratelimits.reporting import periodic
from ratelimits.reporting.usage import meters
from ratelimits.reporting.usage.tallies import tallies
from tests.reporting.usage.traffic import total
from tests.support import docs
from tests.support.policy import statuses

pytestmark = [pytest.mark.django_db, pytest.mark.usefixtures("clock")]
JANUARY, FEBRUARY, MARCH = (datetime(2031, month, 1, tzinfo=UTC) for month in (1, 2, 3))
TOKENS = {"rate": "1000/month", "meter": "tokens"}


def used(start=JANUARY, end=FEBRUARY, meter="tokens"):
    periodic.run()
    sums = Counter()
    for row in meters.between(start, end):
        sums[row.label] += row.units if row.meter == meter else 0
    return dict(+sums)


def left(account):
    return limiter.charge(account, 0, meter="tokens").remaining


def go_to(clock, when):
    clock.advance(when.timestamp() - clock.now)


def test_every_meter_is_in_history_whether_or_not_a_limit_names_it(host, customer):
    client = customer("100/hour")
    statuses(client, 2)
    limiter.charge(client.account, 30, meter=" Tokens ", label="large")
    limiter.charge(client.account, 4, meter="tokens", label=" large ")
    limiter.charge(client.account, 5, meter="tokens")
    limiter.charge(client.account, 7)
    periodic.run()
    assert meters.between(JANUARY, FEBRUARY, [client.account.subject]) == [
        (client.account.subject, meter, label, "acme-plan", False, units)
        for meter, label, units in [
            ("cost", "", 9),
            ("requests", "", 2),
            ("tokens", "", 5),
            ("tokens", "large", 34),
        ]
    ]
    assert meters.between(JANUARY, FEBRUARY, ["a0"]) == []
    assert total("units", Usage) == 9


def test_a_request_and_its_ticket_charge_the_caller_on_a_plan_with_no_limits(customer):
    client = customer()
    request = RequestFactory().get("/plain/", headers={"X-API-Key": client.secret})
    limiter.charge(request, 3, meter="tokens")
    limiter.charge(limiter.ticket(request), 4, meter="tokens")
    limiter.settle(limiter.reserve(request, 100, meter="tokens").ticket, 5)
    assert used() == {"": 12}
    assert {row.subject for row in meters.between(JANUARY, FEBRUARY)} == {client.account.subject}


@pytest.mark.parametrize("zone", ["UTC", "Asia/Kolkata", "Asia/Kathmandu", "America/St_Johns"])
def test_a_period_runs_from_one_local_midnight_to_another(clock, customer, zone):
    account = customer().account
    start, end = (datetime(2031, month, 17, tzinfo=ZoneInfo(zone)) for month in (2, 3))
    second = timedelta(seconds=1)
    for units, when in enumerate([start - second, start, MARCH, end - second, end]):
        go_to(clock, when)
        limiter.charge(account, 10**units, meter="tokens")
    assert used(start, end) == {"": 1110}
    assert used(start, start + timedelta(minutes=15)) == {"": 10}


def test_a_bound_off_the_quarter_hour_is_refused():
    with pytest.raises(ValueError, match="quarter hour"):
        meters.between(JANUARY + timedelta(minutes=5), FEBRUARY)


def test_a_closed_period_never_changes_and_late_usage_is_marked_on_the_next(clock, customer):
    account = customer(TOKENS).account
    go_to(clock, FEBRUARY - timedelta(minutes=1))
    soon, slow = (limiter.reserve(account, 100, meter="tokens").ticket for _ in range(2))
    clock.advance(600)
    periodic.run()
    assert meters.complete_until() < FEBRUARY
    limiter.settle(soon, 30)
    clock.advance(600)
    assert (used(), meters.complete_until()) == ({"": 30}, FEBRUARY)
    limiter.settle(slow, 5)
    limiter.charge(account, 2, meter="tokens")
    assert used() == {"": 30}
    assert [row[-2:] for row in meters.between(FEBRUARY, MARCH)] == [(False, 2), (True, 5)]
    assert [row[-2:] for row in meters.between(JANUARY, MARCH)] == [(False, 37)]


def test_labels_past_the_bound_are_added_up(customer, monkeypatch):
    monkeypatch.setattr(meters, "MAX_LABELS", 2)
    account = customer().account
    for label in "abcda":
        limiter.charge(account, 1, meter="tokens", label=label)
        periodic.run()
    assert used() == {"a": 2, "b": 1, "(other)": 2}
    assert MeterTotal.objects.count() == 3


def test_any_text_is_a_label(customer):
    account = customer().account
    for label in ("x" * 500, "a\0b", "\ud800", "A", "a"):
        limiter.charge(account, 1, meter="tokens", label=label)
    assert used() == dict.fromkeys(["x" * 100, "ab", "?", "A", "a"], 1)


@pytest.mark.parametrize(
    ("arguments", "error"),
    [
        ({"units": -1}, "whole number"),
        ({"meter": "two words"}, "meter"),
        ({"meter": "m" * 41}, "meter"),
        ({"label": 5}, "label"),
        ({"idempotency_key": ""}, "idempotency"),
    ],
)
def test_bad_input_is_refused_and_charges_nothing(customer, arguments, error):
    account = customer(TOKENS).account
    with pytest.raises(ValueError, match=error):
        limiter.charge(account, **{"units": 1, "meter": "tokens"} | arguments)
    assert (used(), left(account)) == ({}, 1000)


@pytest.mark.parametrize("between", ["nothing", "a run", "a loss", "a repaired loss", "a day"])
def test_a_retried_charge_and_a_retried_settlement_count_once(
    redis_server, clock, customer, between
):
    account = customer(TOKENS).account
    ticket = limiter.reserve(account, 100, meter="tokens").ticket

    def task():
        limiter.charge(account, 300, meter="tokens", idempotency_key="job-1")
        limiter.settle(ticket, 40)

    task()
    if "loss" in between:
        cache.clear()
    if between == "a day":
        clock.advance(86400)
    if between in ("a run", "a repaired loss"):
        periodic.run()
    task()
    if between in ("nothing", "a run"):
        assert left(account) == 660
    assert (used(), left(account)) == ({"": 340}, 660)


def test_an_idempotency_key_belongs_to_one_caller_meter_and_label(customer):
    one, other = customer().account, customer(slug="other").account
    for account, meter, label in [
        (one, "tokens", ""),
        (other, "tokens", ""),
        (one, "tokens", "output"),
        (one, "images", ""),
    ]:
        limiter.charge(account, 1, meter=meter, label=label, idempotency_key=7)
    assert (used(), used(meter="images")) == ({"": 2, "output": 1}, {"": 1})


def test_a_retry_counts_if_the_first_try_was_killed_before_its_tally(customer):
    account = customer(TOKENS).account
    limiter.charge(account, 300, meter="tokens", idempotency_key="job-1")
    tallies().charges.clear()
    limiter.charge(account, 300, meter="tokens", idempotency_key="job-1")
    assert (used(), left(account)) == ({"": 300}, 700)


@pytest.mark.parametrize("real", [0, 40, 250])
@pytest.mark.parametrize("lost", [False, True])
def test_only_the_settled_figure_is_recorded(redis_server, customer, real, lost):
    account = customer(TOKENS).account
    limiter.charge(account, 500, meter="tokens")
    reservation = limiter.reserve(account, 100, meter="tokens", label="large")
    if lost:
        cache.clear()
    assert used() == {"": 500}
    reservation.settle(real)
    assert (used().get("large", 0), left(account)) == (real, 500 - real)


def test_the_admin_exports_each_meter_and_label_as_text(customer, admin_client):
    account = customer().account
    limiter.charge(account, 30, meter="tokens", label="=large")
    periodic.run()
    for page in (
        reverse("admin:ratelimits_traffic_changelist"),
        reverse("admin:ratelimits_client", args=[account.subject]),
    ):
        [link] = re.findall(r'href="([^"]*)">Export meters', admin_client.get(page).text)
        header, row = admin_client.get(html.unescape(link)).text.splitlines()
        assert header.endswith('"plan","meter","label","units"')
        assert '"Acme"' in row and row.endswith('"acme-plan","tokens","\'=large",30')


def reserving(request):
    reservation = limiter.reserve(request, 400, meter="tokens")

    def chunks():
        yield str(limiter.charge(request, 0, meter="tokens").remaining)
        if "settle" in request.GET:
            reservation.settle(30)

    if "raise" in request.GET:
        raise OSError("The model is down.")
    if "again" in request.GET:
        limiter.reserve(request, 700, meter="tokens")
    if "stream" in request.GET:
        return StreamingHttpResponse(chunks())
    return HttpResponse(reservation.ticket if "task" in request.GET else "")


async def waiting(request):
    await limiter.areserve(request, 400, meter="tokens")
    raise asyncio.CancelledError  # as when the client hangs up


urlpatterns = [path("reserving/", reserving), path("waiting/", waiting)]


@pytest.mark.urls(__name__)
class TestAnUnsettledReservation:
    @pytest.mark.parametrize(("query", "status"), [("", 200), ("raise", 500), ("again", 429)])
    def test_comes_back_when_its_request_ends(self, customer, query, status):
        client = customer(TOKENS)
        client.raise_request_exception = False
        assert client.get(f"/reserving/?{query}").status_code == status
        assert (left(client.account), used()) == (1000, {})

    def test_comes_back_when_the_client_hangs_up(self, customer):
        client = customer(TOKENS)
        with pytest.raises(asyncio.CancelledError):
            async_to_sync(AsyncClient().get)("/waiting/", headers={"X-API-Key": client.secret})
        assert left(client.account) == 1000

    def test_comes_back_when_the_client_hangs_up_before_redis_has_answered(
        self, customer, redis_server
    ):
        account, send = customer(TOKENS).account, Node.asend

        def hang_up(node, command, replies):
            asyncio.current_task().cancel()
            return send(node, command, replies)

        async def view():
            await limiter.acharge(account, 0, meter="tokens")
            with mock.patch.object(Node, "asend", hang_up), pytest.raises(asyncio.CancelledError):
                await limiter.areserve(account, 400, meter="tokens")

        async_to_sync(view)()
        assert left(account) == 1000

    @pytest.mark.parametrize(("query", "after"), [("stream", 1000), ("stream&settle", 970)])
    def test_is_held_until_a_stream_ends(self, customer, query, after):
        client = customer(TOKENS)
        assert client.get(f"/reserving/?{query}").getvalue() == b"600"
        assert left(client.account) == after

    def test_is_held_for_a_task(self, customer):
        client = customer(TOKENS)
        ticket = client.get("/reserving/?task").text
        assert left(client.account) == 600
        limiter.settle(ticket, 50)
        assert (left(client.account), used()) == (950, {"": 50})

    def test_comes_back_after_its_block_and_can_still_be_settled(self, customer):
        account = customer(TOKENS).account
        with limiter.reserve(account, 400, meter="tokens") as reservation:
            assert left(account) == 600
        assert left(account) == 1000
        reservation.settle(30)
        assert (left(account), used()) == (970, {"": 30})


def test_a_reservation_of_the_first_release_is_in_its_quota_already(redis_server, customer):
    account = customer(TOKENS).account
    limiter.charge(account, 100, meter="tokens")
    ticket = json.loads(limiter.reserve(account, 300, meter="tokens").ticket)
    periodic.run()
    Quota.objects.update(spent="", used=400)  # a bare total, with the estimate
    Hold.objects.all().delete()
    limiter.settle(json.dumps({"on": ticket["on"], "paid": ticket["paid"]}), 50)
    cache.clear()
    assert (used()[""], left(account)) == (150, 850)


def test_the_documented_query(customer, capsys):
    account = customer().account
    limiter.charge(account, 30, meter="tokens", label="large")
    periodic.run()
    scope = {"account": account}
    exec(docs.example("history", "Reading meters"), scope)
    assert (capsys.readouterr().out, scope["final"]) == ("tokens large acme-plan 30 False\n", False)
