"""Under ASGI, a client that hangs up gets no free work and leaks no slot."""

import asyncio
import contextlib
import threading

import pytest
from asgiref.sync import async_to_sync
from django.core.handlers.asgi import ASGIHandler
from django.db.models import Sum
from django.http import HttpResponse
from django.test import AsyncClient
from django.urls import path

from ratelimits.engine import io
from ratelimits.engine.backends.location import Location
from ratelimits.engine.backends.node import Node
from ratelimits.engine.slots import keeper
from ratelimits.engine.store import store
from ratelimits.models import Endpoint, Span, Traffic
from ratelimits.reporting import periodic
from tests.site import urls
from tests.support.policy import make_plan, statuses

pytestmark = [pytest.mark.django_db(transaction=True), pytest.mark.urls(__name__)]
reached, gone = threading.Event(), threading.Event()


def report(request):
    reached.set()
    gone.wait(10)
    return HttpResponse()


urlpatterns = [path("report/", report, name="report"), *urls.urlpatterns]


def call_and_hang_up(url):
    """Hang up once `reached` is set, and set `gone` once Django has been told."""
    reached.clear()
    gone.clear()
    messages = [{"type": "http.request"}]

    async def receive():
        if messages:
            return messages.pop()
        await asyncio.to_thread(reached.wait, 10)
        asyncio.get_running_loop().call_later(0.01, gone.set)
        return {"type": "http.disconnect"}

    async def send(message):
        pass

    scope = {"type": "http", "method": "GET", "path": url, "client": ("127.0.0.1", 1)}
    asyncio.run(ASGIHandler()(scope, receive, send))


def test_work_that_ran_is_charged_and_is_no_error(client):
    make_plan("100/hour", default_for="anonymous")
    Endpoint.objects.create(match="report", cost=40, charge="successes")
    call_and_hang_up("/report/")
    assert client.get("/plain/")["RateLimit-Remaining"] == "59"
    periodic.run()
    totals = Traffic.objects.filter(span=Span.DAY).aggregate(Sum("allowed"), Sum("errors"))
    assert list(totals.values()) == [2, 0]


@pytest.mark.parametrize("per", ["account", "everyone"], ids=["one script", "the second of two"])
@pytest.mark.parametrize("in_a_thread", [False, True])
def test_a_call_that_hangs_up_while_redis_decides_pays_nothing(
    client, redis_server, monkeypatch, per, in_a_thread
):
    monkeypatch.setattr(Location, "needs_thread", lambda location: in_a_thread)
    make_plan("100/hour", {"rate": "100/day", "per": per}, default_for="anonymous")
    assert statuses(client, 1, "/plain/") == [200]
    store().server.sharded, asend, sent = True, Node.asend, []

    def hang_up(node, *command):
        sent.append(command)
        if len(sent) == 1 + (per == "everyone"):
            asyncio.current_task().cancel()  # as Django does
        return asend(node, *command)

    async def call_twice():
        await AsyncClient().get("/plain/")  # which connects
        with monkeypatch.context() as patch, contextlib.suppress(asyncio.CancelledError):
            patch.setattr(Node, "asend", hang_up)
            await AsyncClient().get("/report/")

    async_to_sync(call_twice)()
    assert sent and client.get("/plain/")["RateLimit-Remaining"] == "97"


def test_a_slot_that_redis_was_giving_is_freed(client, monkeypatch):
    make_plan("1 concurrent", default_for="anonymous")
    hit = store().hit

    async def reply_never_comes(*arguments):
        await hit(*arguments)
        reached.set()
        await asyncio.Future()

    with monkeypatch.context() as patch:
        patch.setattr(store(), "hit", reply_never_comes)
        call_and_hang_up("/plain/")
    keeper().tend()
    assert statuses(client, 1, "/plain/") == [200]


def test_a_call_that_hangs_up_while_it_waits_for_its_turn_pays_nothing(client, clock, monkeypatch):
    make_plan({"rate": "6/minute", "burst": 1, "max_delay": 15}, "2/day", default_for="anonymous")
    assert statuses(client, 1, "/plain/") == [200]

    async def held(aio, seconds):
        reached.set()
        await asyncio.Future()

    with monkeypatch.context() as patch:
        patch.setattr(io, "sleep", held)
        call_and_hang_up("/plain/")
    clock.advance(10)
    began = clock.now
    assert statuses(client, 2, "/plain/") == [200, 429]
    assert clock.now == began
