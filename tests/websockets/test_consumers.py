"""A real client against uvicorn. Each plan is 10 a day, so nothing refills during a test."""

import contextlib
import json
import time

import httpx
import pytest
from websockets.exceptions import ConnectionClosed, InvalidStatus
from websockets.sync.client import connect

from tests.support.servers import RedisServer, eventually, free_port, listening
from tests.support.site import Site

SET_UP = """
import json
from django.contrib.auth.models import User
from tests.support.policy import *

plan = make_plan("10/day", {"rate": "20/day", "meter": "tokens"})
roomy = make_plan("1000/day", slug="roomy")
Limit.objects.create(endpoint=Endpoint.objects.create(match="/ws/*"), rate="2 concurrent")
Endpoint.objects.create(match="/ws/shut/", cost=4, charge="successes")
keys = {}
for use in ("costs", "slots", "revoked", "talker"):
    for kind in ("sync", "aio"):
        account = make_account(roomy if use == "slots" else plan, f"{use}-{kind}")
        keys[account.slug] = keyed_client(account, name=account.slug).secret
for name in ("strict", "chat", "unscoped", "browser", "shut", "bystander"):
    scopes = ["chat"] if name == "chat" else []
    keys[name] = keyed_client(make_account(plan, name), scopes=scopes).secret
for name in ("member", "suspended"):
    client, user = Client(), User.objects.create(username=name)
    Membership.objects.create(account=make_account(plan, name), user=user)
    client.force_login(user)
    keys[name] = client.cookies["sessionid"].value
print(json.dumps(keys))
"""
CUT_OFF = """
for key in APIKey.objects.filter(name__regex="revoked|talker"):
    key.revoke()
account = Account.objects.get(slug="suspended")
account.suspended = True
account.save()
"""
both_kinds = pytest.mark.parametrize("kind", ["sync", "aio"])


class Server:
    def __init__(self, site):
        self.site, self.port = site, free_port()
        process = site.start(
            "uvicorn", "--port", self.port, "tests.websockets.application:application"
        )
        self.keys, self.log = json.loads(site.shell(SET_UP)), process.log
        eventually(lambda: listening(self.port) or process.poll() is not None, within=60)

    def open(self, consumer, key=None, session=None, **options):
        headers = {"X-API-Key": self.keys.get(key, key)} if key else {}
        headers |= {"Cookie": f"sessionid={self.keys[session]}"} if session else {}
        url = f"ws://127.0.0.1:{self.port}/ws/{consumer}/"
        return connect(url, additional_headers=headers, proxy=None, **options)

    def get(self, key):
        url = f"http://127.0.0.1:{self.port}/plain/"
        return httpx.get(url, headers={"X-API-Key": self.keys[key]})


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder, patient = tmp_path_factory.mktemp("sockets"), 'RATELIMITS = {"TIMEOUT": 9}'
    with RedisServer() as redis, Site(folder, redis.url, patient) as site:
        server = Server(site)
        yield server
        assert "Traceback" not in server.log.read_text(), server.log.read_text()


def say(socket, text):
    socket.send(text)
    return socket.recv(20)


def error(frame):
    return json.loads(frame)["error"]


def closing(socket, within=20):
    """The codes in the frames that come before the close, and then its code and reason."""
    frames = []
    with pytest.raises(ConnectionClosed) as closed:
        while True:
            frames.append(error(socket.recv(within))["code"])
    return frames, closed.value.rcvd.code, closed.value.rcvd.reason


@both_kinds
def test_each_message_has_a_cost_and_a_refusal_says_how_long_to_wait(server, kind):
    with server.open(kind, f"costs-{kind}") as socket:  # which costs 1
        assert say(socket, "12345") == "12345"
        refused = error(say(socket, "12345"))
        assert refused["code"] == "rate_limit_exceeded"
        assert 0 < refused["retry_after"] <= 86400
        assert error(say(socket, "x" * 11))["code"] == "cost_exceeds_plan"
        assert say(socket, "123") == "123"
    assert server.get(f"costs-{kind}").headers["RateLimit-Remaining"] == "0"
    with server.open(kind, f"costs-{kind}") as socket:
        frames, code, reason = closing(socket)
    assert (frames, code, reason.split()[0]) == (["rate_limit_exceeded"], 4429, frames[0])
    assert 0 < int(reason.split()[1]) <= 86400


@both_kinds
def test_open_sockets_hold_slots_and_their_messages_take_none(server, kind):
    def gets_in():
        with server.open(kind, f"slots-{kind}") as socket, contextlib.suppress(ConnectionClosed):
            return say(socket, "a") == "a"

    with server.open(kind, f"slots-{kind}") as first, server.open(kind, f"slots-{kind}") as second:
        assert (say(first, "a"), say(second, "b")) == ("a", "b")
        with server.open(kind, f"slots-{kind}") as third:
            assert closing(third)[:2] == (["rate_limit_exceeded"], 4429)
        second.close_socket()  # with no closing handshake
        eventually(gets_in)


@pytest.mark.parametrize(
    ("consumer", "key", "code", "status"),
    [
        ("sync", "rl_" + "0" * 72, "invalid_key", 4401),
        ("chat", None, "key_required", 4401),
        ("chat", "unscoped", "missing_scope", 4403),
    ],
)
def test_a_refused_handshake_says_why(server, consumer, key, code, status):
    with server.open(consumer, key) as socket:
        assert closing(socket) == ([code], status, code)


def test_a_browser_sends_its_key_as_a_subprotocol(server):
    offered = ["api-key", server.keys["browser"]]
    with server.open("aio", subprotocols=offered) as socket:
        assert (socket.subprotocol, say(socket, "12")) == ("api-key", "12")
    with server.open("strict", subprotocols=[*offered, "chat.v2"]) as socket:
        assert (socket.subprotocol, say(socket, "a")) == ("chat.v2", "a")
    assert server.get("browser").status_code == 429


def test_a_consumer_may_ask_for_close_codes_only(server):
    with server.open("strict", "strict") as socket:
        assert say(socket, "a") == "a"
        socket.send("b")
        assert closing(socket)[:2] == ([], 4429)


def test_a_signed_in_user_spends_their_accounts_budget(server):
    with server.open("aio", session="member") as socket:
        assert say(socket, "123456789") == "123456789"
        assert error(say(socket, "1"))["code"] == "rate_limit_exceeded"


def test_a_handshake_that_the_consumer_rejects_is_a_failed_call(server):
    with pytest.raises(InvalidStatus), server.open("shut", "shut"):
        pass
    calls = iter(range(9, 0, -1))
    eventually(lambda: int(server.get("shut").headers["RateLimit-Remaining"]) == next(calls))


def test_the_manuals_consumer_charges_a_meter(server):
    with server.open("chat", "chat") as socket:
        assert say(socket, "a").startswith("Hello, account ")
        assert say(socket, "b").startswith("Hello")
        assert "20 tokens/day" in error(say(socket, "c"))["message"]


def test_revoking_a_key_or_suspending_an_account_closes_its_sockets(server):
    with contextlib.ExitStack() as stack:
        keys = [(k, f"{use}-{k}") for use in ("revoked", "talker") for k in ("sync", "aio")]
        sockets = [stack.enter_context(server.open(*each)) for each in keys]
        member = stack.enter_context(server.open("aio", session="suspended"))
        bystander = stack.enter_context(server.open("aio", "bystander"))
        assert [say(socket, "a") for socket in (*sockets, member)] == ["a"] * 5
        server.site.shell(CUT_OFF)
        promised = time.monotonic() + 3
        eventually(lambda: server.get("talker-aio").status_code == 401, within=2, every=0.2)
        eventually(lambda: server.get("talker-sync").status_code == 401, within=2, every=0.2)
        for talker in sockets[2:]:
            with contextlib.suppress(ConnectionClosed):
                talker.send("")  # it would be echoed, which `closing` cannot read
        for socket in sockets:
            left = max(promised - time.monotonic(), 0.1)
            assert closing(socket, left) == (["invalid_key"], 4401, "invalid_key")
        assert closing(member, left) == (["blocked"], 4403, "blocked")
        assert say(bystander, "a") == "a"


def test_a_process_that_served_only_sockets_keeps_its_usage_when_stopped(own_redis, tmp_path):
    with Site(tmp_path, own_redis.url, 'RATELIMITS = {"TIMEOUT": 9}') as site:
        alone = Server(site)
        with alone.open("aio", "slots-aio") as socket:
            socket.send("123")
            assert socket.recv(20) == "123"
            site.processes[0].terminate()
            assert site.processes[0].wait(60) == 0
        site.manage("ratelimits_tick")
        days = "Usage.objects.filter(span=Span.DAY, endpoint='/ws/*')"
        assert site.shell(f"print(sum(row.units for row in {days}))") == "4"
