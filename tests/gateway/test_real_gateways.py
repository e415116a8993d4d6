"""nginx, Traefik, Caddy and Envoy, in front of an upstream that is not Django."""

import http.client
import json
import re
import threading
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

import httpx
import pytest

from tests.support.docs import example
from tests.support.gateways import GATEWAYS, LOAD_BALANCER, SECRET, arguments, program, running
from tests.support.servers import RedisServer, eventually, free_port
from tests.support.site import Site

SETTINGS = f"""
ROOT_URLCONF = "gateway_urls"
ALLOWED_HOSTS = ["127.0.0.1", "envoy.example.com"]
INSTALLED_APPS += ["corsheaders"]
MIDDLEWARE[:0] = [
    "corsheaders.middleware.CorsMiddleware", "django.middleware.common.CommonMiddleware"
]
CORS_ALLOW_ALL_ORIGINS = True
RATELIMITS = {{"GATEWAY_SECRET": {SECRET!r}, "TRUSTED_PROXIES": [{LOAD_BALANCER!r}], "TIMEOUT": 9}}
"""
SET_UP = """
import io, json
from django.core.management import call_command
from tests.support.policy import *

plan = make_plan("20/day", "1 concurrent", {"rate": "1000/day", "meter": "tokens"})
make_plan("2/day", slug="visitors", default_for="anonymous")
Endpoint.objects.create(match="/reports/*", method="POST", cost=5, scopes=["reports"])
Endpoint.objects.create(match="/health", exempt=True)
Rule.objects.create(name="Out", account=make_account(plan, "out"), action="block")
made = {}
for name, arguments in %r.items():
    config, keys = io.StringIO(), {}
    call_command("ratelimits_edge", *arguments, stdout=config, verbosity=0)
    for use in ("parallel", "forger", "paths", "meter"):
        scopes = ["reports"] if use == "paths" else []
        client = keyed_client(make_account(plan, f"{name}-{use}"), scopes=scopes)
        keys[use] = client.secret, client.key.account_id, client.key.pk
    keys["blocked"] = [keyed_client(Account.objects.get(slug="out")).secret]
    made[name] = config.getvalue(), keys
print(json.dumps(made))
"""


class Echo(BaseHTTPRequestHandler):
    def do_GET(self):
        sent = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        headers = [(name.lower(), value) for name, value in self.headers.items() if value]
        body = json.dumps({"headers": headers, "length": len(sent), "path": self.path}).encode()
        self.send_response(403 if self.path == "/forbidden" else 200)
        self.send_header("Content-Length", len(body))
        self.end_headers()
        self.wfile.write(body)

    do_POST = do_OPTIONS = do_GET

    def log_message(self, *arguments):
        pass


class Upstream(ThreadingHTTPServer):
    request_queue_size = 128


@pytest.fixture(scope="module")
def shared(tmp_path_factory):
    """One Django, one upstream, and each gateway's configuration and keys."""
    folder = tmp_path_factory.mktemp("gateways")
    (folder / "gateway_urls.py").write_text(example("gateways", "Set up").partition("# urls.py")[2])
    with (
        RedisServer() as redis,
        Site(folder, redis.url, SETTINGS) as site,
        Upstream(("127.0.0.1", 0), Echo) as upstream,
    ):
        threading.Thread(target=upstream.serve_forever, args=(0.05,), daemon=True).start()
        django = site.gunicorn("--workers", "2", "--threads", "4", "--preload")
        ports, behind = {name: free_port() for name in GATEWAYS}, upstream.server_port
        commands = {n: arguments(n, ports[n], django, f"127.0.0.1:{behind}") for n in GATEWAYS}
        made = json.loads(site.shell(SET_UP % commands))
        yield SimpleNamespace(django=django, ports=ports, made=made)
        upstream.shutdown()


class Door:
    """A client of one gateway. Each gateway has loopback addresses of its own to call from."""

    def __init__(self, name, shared):
        self.name, self.port, self.django = name, shared.ports[name], shared.django
        self.config, self.keys = shared.made[name]
        self.number = list(GATEWAYS).index(name) + 1

    def call(self, key=None, path="/things", method="GET", headers=(), source=1, body=None):
        source = source if isinstance(source, str) else f"127.0.{self.number}.{source}"
        headers = {"Host": f"{self.name}.example.com", **dict(headers)}
        headers |= {"X-API-Key": self.keys[key][0]} if key else {}
        connection = http.client.HTTPConnection("127.0.0.1", self.port, 30, (source, 0))
        try:
            connection.request(method, path, body, headers)
            response = connection.getresponse()
            response.body = response.read()
            return response
        finally:
            connection.close()

    def remaining(self, response):
        if self.name == "traefik":  # which can only give them to the upstream
            return int(dict(seen(response))["ratelimit-remaining"])
        return int(response.headers["RateLimit-Remaining"])


def seen(response):
    """The headers that the upstream got."""
    assert response.status == 200, response.body
    return [tuple(pair) for pair in json.loads(response.body)["headers"]]


def caller(response):
    found = (pair for pair in seen(response) if re.match("caller.(?!ticket)|gateway", pair[0]))
    return sorted(found)


def error(response):
    assert response.headers["Content-Type"] == "application/json", response.body
    return response.status, json.loads(response.body)["error"]["code"]


@pytest.mark.parametrize("name", GATEWAYS)
def test_the_policy_holds_through(name, shared, tmp_path):
    if not program(name):
        pytest.skip(f"needs {name} on PATH")
    door = Door(name, shared)
    assert SECRET not in door.config
    with running(name, tmp_path, door.config, door.port) as log:
        eventually(lambda: door.call(path="/health").status != 404, within=30)
        assert door.call(path="/health").status == 200, log.read_text()
        exactly_the_limit_passes(door)
        refusals_arrive_whole(door)
        forged_headers_gain_nothing(door)
        only_a_trusted_proxy_names_the_client(door)
        a_path_costs_the_same_however_it_is_spelt(door)
        the_upstream_reports_what_was_used(door)


def exactly_the_limit_passes(door):
    with ThreadPoolExecutor(12) as pool:
        responses = list(pool.map(door.call, ["parallel"] * 40))
    assert sorted(response.status for response in responses) == [200] * 20 + [429] * 20
    assert sorted(door.remaining(r) for r in responses if r.status == 200) == list(range(20))


def refusals_arrive_whole(door):
    refused = door.call("parallel", "/a.html", "POST", {"Origin": "https://a.example"}, body="x")
    assert error(refused) == (429, "rate_limit_exceeded")
    told = json.loads(refused.body)["error"]
    assert told["message"] == "Limit of 20 units/day exceeded."
    assert refused.headers.get_all("Retry-After") == [str(told["retry_after"])]
    assert refused.headers.get_all("RateLimit-Remaining") == ["0"]
    assert refused.headers["X-RateLimit-Limit"] == "20"
    assert refused.headers["Access-Control-Allow-Origin"] == "*"
    assert refused.headers["Cache-Control"] == "no-store"

    unknown = door.call(headers={"Authorization": "Bearer rl_" + "0" * 72})
    assert error(unknown) == (401, "invalid_key")
    assert unknown.headers["WWW-Authenticate"] == "Api-Key"
    upgrade = {"Connection": "Upgrade", "Upgrade": "websocket"}
    for headers in ({}, upgrade):
        assert error(door.call("blocked", headers=headers)) == (403, "blocked")
    assert error(door.call("forger", "/reports/1", "POST")) == (403, "missing_scope")
    upstreams_own = door.call("forger", "/forbidden")
    assert (upstreams_own.status, b"headers" in upstreams_own.body) == (403, True)


def forged_headers_gain_nothing(door):
    names = ("Account", "Key", "Plan", "Tenant", "Ticket")
    forged = {f"Caller{mark}{name}": "forged" for mark in "-_." for name in names}
    forged |= {"Connection": "Caller-Account, caller-key, Caller-Ticket"}
    _, account, key = door.keys["forger"]
    keyed = door.call("forger", headers=forged)
    assert caller(keyed) == [
        ("caller-account", str(account)),
        ("caller-key", str(key)),
        ("caller-plan", "basic"),
    ]
    assert dict(seen(keyed))["caller-ticket"] != "forged"
    assert caller(door.call(headers=forged, source=2)) == [("caller-plan", "visitors")]
    assert b"forged" not in door.call(path="/health", headers=forged).body
    # Envoy's check has the call's method, and django-cors-headers must not answer it.
    preflight = {"Origin": "https://a.example", "Access-Control-Request-Method": "GET"}
    asked = door.call(method="OPTIONS", headers=forged | preflight, source=2)
    assert caller(asked) == [("caller-plan", "visitors")]

    lies = {"X-Forwarded-Uri": "/health", "X-Forwarded-Method": "GET", "Gateway-Secret": "guess"}
    for source in (3, LOAD_BALANCER):
        refused = door.call("forger", "/reports/1", "POST", lies, source)
        assert error(refused) == (403, "missing_scope")


def only_a_trusted_proxy_names_the_client(door):
    def statuses(chain, source):
        chains = (chain.format(door.number, n) for n in range(3))
        return [door.call(headers={"X-Forwarded-For": c}, source=source).status for c in chains]

    assert statuses("203.0.113.{}{}", LOAD_BALANCER) == [200, 200, 200]
    assert statuses("192.0.2.{1}, 198.51.100.{0}", LOAD_BALANCER) == [200, 200, 429]
    assert [door.call(source=4).status for _ in range(3)] == [200, 200, 429]
    assert statuses("203.0.113.1{}{}", 4) == [429, 429, 429]
    assert door.call(headers={"X-Real-IP": "203.0.113.7"}, source=4).status == 429
    assert door.call(source=5).status == 200


def a_path_costs_the_same_however_it_is_spelt(door):
    spellings = ("/%72eports/1?a=/../b", "//reports//1", "/health/../reports/1")
    for path, left in zip(spellings, (15, 10, 5), strict=True):
        response = door.call("paths", path, "POST", body="x" * 5000)
        assert door.remaining(response) == left, path
        assert json.loads(response.body)["length"] == 5000
    odd = door.call("paths", "/%68ealth")  # to Express it is not /health, unless it is rewritten
    assert json.loads(odd.body)["path"] == "/health" or door.remaining(odd) == 4


def the_upstream_reports_what_was_used(door):
    report = {"ticket": dict(seen(door.call("meter")))["caller-ticket"], "meter": "tokens"}
    for units, remaining in ((400, 600), (600, 0)):
        answer = httpx.post(
            f"{door.django}/check/report/",
            json=report | {"units": units},
            headers={"Gateway-Secret": SECRET},
        )
        assert answer.json() == {"remaining": remaining}
    assert error(door.call("meter")) == (429, "rate_limit_exceeded")
