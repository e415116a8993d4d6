"""The printed configuration, on a real nginx. At 1/minute, nothing refills during a test."""

import contextlib
import itertools
import shlex
import time
from datetime import timedelta

import pytest
from django.conf.urls.i18n import i18n_patterns
from django.contrib import admin
from django.core.management import call_command
from django.urls import include, path, re_path
from django.utils import timezone
from django.utils.http import parse_http_date

from ratelimits.decorators import exempt
from ratelimits.http.callers.addresses import client_address
from ratelimits.models import Ban, Endpoint, Rule
from tests.site import urls
from tests.support.docs import example
from tests.support.policy import keyed_client, make_account, make_plan
from tests.support.servers import eventually, free_port

TIGHT = ("--rate", "1/minute", "--burst", "3", "--login-rate", "1/minute", "--login-burst", "2")
ROOMY = ("--rate", "10000/second")
_addresses = (f"10.9.{n // 250}.{n % 250 + 1}" for n in itertools.count())


def allowance(nginx, path, method="GET"):
    """How many of six calls from a new address pass: under TIGHT 3, or 2 on logins."""
    return nginx.passed(6, path, method, client=next(_addresses))


def use_urls(settings, *patterns):
    settings.ROOT_URLCONF = type("URLs", (), {"urlpatterns": list(patterns)})


def ban(subject, seconds=600):
    until = timezone.now() + timedelta(seconds=seconds)
    Ban.objects.create(kind="ban", subject=f"i{subject}", label=subject, expires_at=until)


def test_a_flood_gets_our_429_and_other_addresses_pass(nginx):
    nginx.start(*TIGHT)
    assert nginx.passed(6, client="203.0.113.7") == 3
    refused = nginx.call("/page.html", "POST", client="203.0.113.7")
    assert refused.status == 429
    assert refused.json() == {
        "error": {
            "code": "rate_limit_exceeded",
            "message": "Limit of 1 requests/minute from one address exceeded.",
            "retry_after": int(refused.headers["Retry-After"]),
        }
    }
    assert refused.headers["Content-Type"] == "application/json"
    assert refused.headers["Cache-Control"] == "no-store"
    assert refused.headers["Access-Control-Expose-Headers"] == "Retry-After"
    assert nginx.call(client="203.0.113.8").body == b"upstream"


def test_a_retry_after_retry_after_is_admitted(nginx):
    nginx.start("--rate", "1/second")
    refused = eventually(lambda: (reply := nginx.call()).status == 429 and reply, every=0)
    eventually(lambda: nginx.call().status == 200, within=int(refused.headers["Retry-After"]))


def test_the_derived_ceiling_admits_the_largest_plans_burst(nginx):
    make_plan({"rate": "1/minute", "burst": 150})
    assert nginx.start().passed(300) == 300
    eventually(lambda: nginx.call().status == 429, every=0)


def test_an_ipv6_network_is_one_client_and_mapped_addresses_are_not(nginx):
    nginx.start(*TIGHT)
    assert [nginx.call(client=f"2001:db8:a::{n}").status for n in range(4)] == [200] * 3 + [429]
    assert nginx.call(client="2001:db8:a:1::1").status == 200
    assert nginx.passed(4, client="::ffff:192.0.2.1") == 3
    assert nginx.call(client="192.0.2.1").status == 429
    assert nginx.call(client="::ffff:192.0.2.2").status == 200


@pytest.mark.parametrize(
    ("trusted", "chain", "passed"),
    [
        ([], "203.0.113.{}", 3),
        (["10.0.0.0/8"], "203.0.113.{}", 3),
        (1, "203.0.113.{}", 3),
        (2, "203.0.113.{}", 5),
        (2, "198.51.100.{}, 203.0.113.7", 3),
        (["127.0.0.1", "10.0.0.0/8"], "203.0.113.{}, 10.0.0.1", 5),
        (["127.0.0.1"], "198.51.100.{}, 203.0.113.7", 3),
    ],
)
def test_only_trusted_proxies_name_the_client(nginx, configure, trusted, chain, passed):
    configure(TRUSTED_PROXIES=trusted)
    nginx.start(*TIGHT)
    assert sum(nginx.passed(1, client=chain.format(n)) for n in range(5)) == passed


@pytest.mark.parametrize(
    ("header", "forged"), [("X-Real-IP", "198.51.100.9"), ("Forwarded", "for=198.51.100.9")]
)
def test_the_header_that_django_reads_is_written_by_nginx(nginx, configure, header, forged):
    configure(TRUSTED_PROXIES=1, ADDRESS_HEADER=header)
    name = header.lower().replace("-", "_")
    echo = f"server {{ listen 127.0.0.1:{(port := free_port())}; return 200 $http_{name}; }}"
    nginx.serve(nginx.generate(*TIGHT, "--upstream", f"127.0.0.1:{port}") + echo)
    seen = nginx.call(**{header: forged}).body.decode()
    meta = {"REMOTE_ADDR": "10.0.0.1", f"HTTP_{name.upper()}": seen}
    assert client_address(meta).text == "127.0.0.1"


def test_nginx_reads_the_header_that_django_does(nginx, configure):
    configure(TRUSTED_PROXIES=2, ADDRESS_HEADER="X-Real-IP")
    nginx.start(*TIGHT)
    forged = (f"198.51.100.{n}" for n in range(5))
    assert sum(nginx.passed(1, client=text, X_Real_IP="203.0.113.7") for text in forged) == 3
    assert nginx.passed(1, X_Real_IP="203.0.113.8") == 1


@pytest.mark.parametrize("login_url", ["login", "/login/", "/login/?from=api"])
def test_login_paths_have_the_tighter_ceiling_for_posts(nginx, settings, login_url):
    settings.LOGIN_URL = login_url
    Endpoint.objects.create(match="report", method="POST", name_field="email")
    Endpoint.objects.create(match="/reset/*", method="POST", name_field="email")
    nginx.start(*TIGHT[:4], "--login-rate", "2/minute")
    for login in ("/admin/login/", "/login/?next=/", "/%6cogin/", "/api/report/", "/reset/a/"):
        assert (allowance(nginx, login, "POST"), allowance(nginx, login)) == (2, 3), login
    assert allowance(nginx, "/api/lookup/", "POST") == 3
    nginx.passed(2, "/login/", "POST")
    refused = nginx.call("/login/", "POST")
    assert refused.json()["error"]["retry_after"] == int(refused.headers["Retry-After"]) == 31


def test_staff_reach_the_admin_from_a_flooding_blocked_or_banned_address(nginx, settings):
    settings.LOGIN_URL = "login"
    Rule.objects.create(name="Out", networks="198.51.100.0/24", user_agents="firefox")
    ban("192.0.2.1")
    nginx.start(*TIGHT)
    for client in ("203.0.113.7", "198.51.100.1", "192.0.2.1"):
        assert nginx.passed(5, client=client) < 5
        assert nginx.passed(5, "/login/", "POST", client=client) < 5
        for page, method in (("login/", "POST"), ("", "GET"), ("ratelimits/rule/", "POST")):
            assert nginx.passed(1, f"/admin/{page}", method, client, User_Agent="Firefox") == 1


def test_exempt_paths_follow_names_rows_decorators_and_their_precedence(nginx, settings):
    hooks = [
        path("<slug:uri>/<int:args>/", urls.plain, name="hook"),  # named as nginx's own variables
        re_path(r"^(?P<host>ü|a\.b)/$", urls.plain, name="odd"),
    ]
    use_urls(
        settings,
        *urls.urlpatterns,
        path("hooks/", include((hooks, "hooks"))),
        path("limits/", include("ratelimits.urls")),
        path("pages/search/", urls.plain),
        path("pages/<path:rest>", exempt(urls.plain)),
    )
    for match in ("hooks:*", "/webhooks/*", "/ping"):
        Endpoint.objects.create(match=match, exempt=True)
    Endpoint.objects.create(match="health", method="GET", exempt=True)
    Endpoint.objects.create(match="/webhooks/replay/*")
    nginx.start(*TIGHT)
    free = ["/health/", "/hooks/a-b/7/", "/hooks/%C3%BC/", "/hooks/a.b/", "/webhooks/x/y"]
    free += ["/ping", "/ping/", "/pages/about/", "/static/site.css"]
    held = ["/health/x", "/x/health/", "/hooks/a/b/", "/hooks/aXb/", "/webhooks/replay/1"]
    held += ["/pings", "/pages/search/", "/limits/usage/"]
    assert {p: allowance(nginx, p) for p in free} == dict.fromkeys(free, 6)
    assert {p: allowance(nginx, p) for p in held} == dict.fromkeys(held, 3)
    assert (allowance(nginx, "/health/", "HEAD"), allowance(nginx, "/health/", "POST")) == (6, 3)


def test_language_prefixes(nginx, settings):
    patterns = [path("admin/", admin.site.urls), path("health/", urls.plain, name="health")]
    use_urls(settings, *i18n_patterns(*patterns, path("hook/", urls.plain)))
    Endpoint.objects.create(match="health", exempt=True)
    Endpoint.objects.create(match="/hook/", exempt=True)
    nginx.start(*TIGHT)
    assert [allowance(nginx, p) for p in ("/fr/health/", "/de/hook/", "/api/health/")] == [6, 6, 3]
    assert allowance(nginx, "/pt-br/admin/login/", "POST") == 2


def test_a_preflight_passes_with_the_ceiling_reached(nginx):
    assert nginx.start(*TIGHT).passed(4) == 3
    assert nginx.passed(4, method="OPTIONS", Access_Control_Request_Method="GET") == 3
    assert nginx.call(method="OPTIONS").status == 429


@pytest.mark.parametrize("allowed_account", [False, True])
def test_nginx_blocks_whom_django_blocks(nginx, client, configure, allowed_account):
    configure(PATHS=["/plain/"])
    account = make_account(make_plan())
    secret = keyed_client(account).secret
    Rule.objects.create(name="Wide", networks="198.51.100.0/24 2001:db8::/32 192.0.2.64/26")
    Rule.objects.create(name="In", action="allow", networks="198.51.100.0/28 192.0.2.64/26")
    Rule.objects.create(name="Narrow", networks="198.51.100.9")
    Rule.objects.create(name="Bots", user_agents="BadBot\nscan*er/2")
    Rule.objects.create(name="Old", networks="203.0.113.0/24", expires_at=timezone.now())
    if allowed_account:
        Rule.objects.create(name="Friend", action="allow", account=account)
    Endpoint.objects.create(match="report", exempt=True)
    for subject in ("192.0.2.1", "198.51.100.1", "2001:db9::/64"):
        ban(subject)
    nginx.start(*ROOMY)

    addresses = ["198.51.100.1", "198.51.100.9", "198.51.100.200", "2001:db8::1", "192.0.2.65"]
    addresses += ["192.0.2.1", "2001:db9::5", "203.0.113.7"]
    agents = ["curl", "a BADBOT/1", "Scanner/2.0", "er/2 scan", "x" * 512 + "badbot"]
    paths = ["/plain/", "/api/lookup/", "/api/report/", "/health/"]
    seen = set()
    for address, agent, where, key in itertools.product(addresses, agents, paths, ("", secret)):
        headers = {"User-Agent": agent} | ({"X-API-Key": key} if key else {})
        django = client.get(where, headers=headers, REMOTE_ADDR=address)
        edge = nginx.call(where, client=address, **headers)
        assert edge.status == django.status_code, (address, agent, where, bool(key))
        if edge.status == 403:  # nginx gives a ban's end as a date, in the header alone
            assert edge.json()["error"] == django.json()["error"] | {"retry_after": None}
            assert ("Retry-After" in edge.headers) == ("Retry-After" in django.headers)
        seen.add(edge.status)
    assert seen == {200, 403}


def test_a_ban_says_when_it_ends(nginx):
    ban("192.0.2.1")
    ends = parse_http_date(nginx.start(*ROOMY).call(client="192.0.2.1").headers["Retry-After"])
    assert 0 <= ends - Ban.objects.get().expires_at.timestamp() < 1


def test_an_allowed_network_has_no_ceiling_even_when_everyone_else_is_blocked(nginx):
    Rule.objects.create(name="All", networks="0.0.0.0/0 ::/0")
    Rule.objects.create(name="Office", action="allow", networks="203.0.113.0/24")
    nginx.start(*TIGHT)
    assert nginx.passed(6, client="203.0.113.7") == 6
    assert nginx.passed(6, "/admin/login/", "POST", client="203.0.113.7") == 6
    assert [nginx.call(client=c).status for c in ("192.0.2.1", "2001:db8::1")] == [403, 403]


def test_rules_and_bans_end_with_no_reload(nginx):
    ends = timezone.now() + timedelta(hours=1)
    Rule.objects.create(name="A", networks="192.0.2.1", user_agents="bot", expires_at=ends)
    Rule.objects.create(name="B", action="allow", networks="192.0.2.2", expires_at=ends)
    Ban.objects.create(kind="ban", subject="i192.0.2.3", expires_at=ends)
    config, stamp = nginx.generate(*TIGHT), str(int(ends.timestamp()))
    assert config.count(stamp) == 4

    def outcomes():
        passed = [nginx.passed(4, client=f"192.0.2.{n}") for n in (1, 2, 3)]
        return [*passed, nginx.passed(4, client="192.0.2.4", User_Agent="bot")]

    nginx.serve(config)
    assert outcomes() == [0, 4, 0, 0]
    nginx.stop()
    nginx.serve(config.replace(stamp, str(int(time.time()))))  # as if the hour had passed
    assert outcomes() == [3, 3, 3, 3]


def test_users_text_stays_text(nginx):
    agents = ['a"; } server { #', "$host ${x}", "back\\slash\\", "it's (.+)[", "tab\\t", "é"]
    Rule.objects.create(
        name='x";\n}', reason="}\n", user_agents="\n".join([*agents, "雪", "y" * 5000])
    )
    for match in ('/a"; }/*', "/b\\n{1}.(x)", "/c d\ne#'"):
        Endpoint.objects.create(match=match, exempt=True)
    nginx.start(*TIGHT)
    assert [nginx.call(User_Agent=f"<{agent}>").status for agent in agents] == [403] * 6
    assert nginx.call(User_Agent="it's abc[").status == 200
    for where in ("/a%22;%20%7D/1", "/b%5Cn%7B1%7D.(x)", "/c%20d%0Ae%23'"):
        assert allowance(nginx, where) == 6, where
    assert allowance(nginx, "/b%5CnXx") == 3


def problem(request, refusal):
    return {"title": 'It\'s "$uri" \\n\n é', "status": refusal.status}


def test_the_sites_own_refusal_body(nginx, configure):
    configure(REFUSAL_BODY=f"{__name__}.problem")
    nginx.start(*TIGHT).passed(3)
    assert nginx.call().json() == {"title": 'It\'s "$uri" \\n\n é', "status": 429}


def test_two_sites_on_one_nginx(nginx):
    first = nginx.generate(*TIGHT, "--server-name", "a.test")
    nginx.serve(first + nginx.generate(*TIGHT, "--server-name", "b.test", "--name", "b"))
    assert [nginx.passed(4, Host=host) for host in ("a.test", "b.test")] == [3, 3]


@pytest.mark.parametrize("heading", ["A whole site", "A server that you already have"])
def test_the_docs(nginx, heading):
    call_command("loaddata", "ratelimits_starter", verbosity=0)
    Rule.objects.create(name="Out", networks="192.0.2.1")
    for line in example("edge", heading, "sh").splitlines():
        *command, _, file = shlex.split(line)[2:]
        with (nginx.folder / file).open("w") as out, contextlib.redirect_stdout(out):
            call_command(*command)
    whole = nginx.folder / "site.conf"
    config = whole.read_text() if whole.exists() else example("edge", heading, "nginx")
    config = config.replace("listen 8080", f"listen 127.0.0.1:{nginx.port}")
    nginx.serve(config.replace("127.0.0.1:8000", f"127.0.0.1:{nginx.upstream}"))
    assert nginx.call().body == b"upstream"
    assert nginx.call(client="192.0.2.1").status == 403
    eventually(lambda: nginx.call("/admin/login/", "POST").status == 429, every=0)
