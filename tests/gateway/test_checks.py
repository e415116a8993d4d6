"""The check by itself. test_real_gateways.py has it behind each gateway."""

import json

import pytest
from django.test import Client

from ratelimits import limiter, signals
from ratelimits.models import Endpoint, Limit, Rule, Usage
from ratelimits.reporting import periodic
from ratelimits.reporting.usage.tallies import tallies
from tests.support.gateways import SECRET
from tests.support.policy import keyed_client, make_account, make_plan


@pytest.fixture
def acme(db):
    return keyed_client(make_account(make_plan("100/day")), scopes=["reports"])


def code(response):
    return response.status_code, response.json()["error"]["code"]


@pytest.mark.parametrize("at", ["/check/", "/check/envoy/a", "/check/report/"])
@pytest.mark.parametrize(("setting", "sent"), [(SECRET, "gué"), (SECRET, ""), (None, ""), ("", "")])
def test_only_the_secret_gets_an_answer(gateway, acme, configure, setting, sent, at):
    configure(GATEWAY_SECRET=setting)
    assert code(gateway(client=acme, at=at, Gateway_Secret=sent)) == (403, "not_a_gateway")
    assert acme.get("/plain/")["RateLimit-Remaining"] == "99"


@pytest.mark.parametrize("missing", ["X_Forwarded_Uri", "X_Forwarded_Method", "X_Forwarded_For"])
def test_a_check_that_lacks_a_header_says_which(gateway, missing):
    response = gateway(**{missing: ""})
    assert code(response) == (400, "bad_check")
    assert missing.replace("_", "-") in response.text


def test_a_call_is_charged_once_to_the_budget_that_views_use(gateway, acme, configure):
    configure(PATHS=["/plain/"])
    Endpoint.objects.create(match="/*", scopes=["reports"])  # which the check's own URL matches
    Endpoint.objects.create(match="/check/*", cost=50, scopes=["staff"])
    assert gateway("/static/a.css", client=acme)["RateLimit-Remaining"] == "99"
    assert acme.get("/plain/")["RateLimit-Remaining"] == "98"


def test_a_warm_check_is_one_round_trip_and_no_query(
    gateway, acme, redis_server, django_assert_num_queries
):
    gateway(client=acme)
    before = redis_server.calls()
    with django_assert_num_queries(0):
        assert gateway(client=acme).status_code == 200
    assert redis_server.calls() == before + 1


@pytest.mark.parametrize("has_middleware", [True, False])
def test_calls_reach_history_and_the_signal_once(
    gateway, clock, caplog, without_middleware, has_middleware
):
    has_middleware or without_middleware()
    client, heard = keyed_client(make_account(make_plan("3/day"))), []
    Endpoint.objects.create(match="/reports/*", cost=2)

    def hear(request, **facts):
        heard.append((request.method, request.get_full_path()))

    signals.refused.connect(hear)
    for target in ("/reports/1", "/other", "/reports/2?a=b"):
        last = gateway(target, "PUT", client, at="/check/nginx/")
    signals.refused.disconnect(hear)
    assert (last.status_code, last["Refusal-Status"]) == (403, "429")
    assert json.loads(last["Refusal-Body"])["error"]["retry_after"] == int(last["Retry-After"])
    assert heard == [("PUT", "/reports/2?a=b")]
    assert [record for record in caplog.records if record.name == "django.request"] == []

    tallies().flush()
    clock.advance(120)
    periodic.run()
    rows = Usage.objects.values_list("endpoint", "allowed", "refused", "units")
    assert {row for row in rows if row[0]} == {("/reports/*", 1, 1, 2), ("gateway", 1, 0, 1)}


@pytest.mark.parametrize(
    ("target", "cost"),
    [
        ("/api/reports/1", 10),
        ("/api/%72eports/1", 10),
        ("/api%2Freports%2f1", 10),
        ("//api///reports/1", 10),
        ("/api/./x/../reports/1", 10),
        ("/../../api/x/%2e%2E/reports/1", 10),
        ("/health/../api/reports/1", 10),
        ("/health/..;/api/reports;v=1/1", 10),
        ("/api\\reports\\1", 10),
        ("/API/Reports/1", 10),
        ("/api/getTotal", 7),
        ("/api/gettotal/", 7),
        ("/api/getTotal#/../../health/a", 7),
        ("/api/getTotal?next=/../../health/a", 7),
        ("/api/%2572eports/1", 2),  # decoded once
        ("/api/caf%C3%A9", 5),
        ("/api/%FF%00%0A", 2),
        ("/health/a", None),
        ("/health/caf%C3%A9%20%2F", None),
        ("//health//a", 1),
        ("/health%2Fa", 1),
        ("/%68ealth/a", 1),
        ("/api/reports", 10),
        ("/files/..%2Fhealth/a", 1),
        ("/HEALTH/a", 1),
    ],
)
def test_a_path_is_priced_as_an_upstream_may_read_it(gateway, acme, target, cost):
    costs = {"/api/*": 2, "/api/reports/*": 10, "/api/getTotal": 7, "/api/café": 5}
    for match, each in costs.items():
        Endpoint.objects.create(match=match, cost=each)
    Endpoint.objects.create(match="/health/*", exempt=True)
    remaining = gateway(target, client=acme).get("RateLimit-Remaining")
    assert remaining == (cost and str(100 - cost))


@pytest.mark.parametrize("at", ["/check/", "/check/envoy"])
@pytest.mark.parametrize("target", ["/reports/open%2Fa", "/reports/%6Fpen/a", "/reports"])
def test_no_spelling_gets_a_stranger_past_an_endpoints_scopes(gateway, at, target):
    Endpoint.objects.create(match="/reports/*", scopes=["reports"])
    Endpoint.objects.create(match="/reports/open/*", exempt=True)

    def ask(target):
        url = at + target if "envoy" in at else at
        return gateway(target, client=Client(RAW_URI=url), at=url)  # as gunicorn gives it

    assert ask("/reports/open/a").status_code == 200
    assert code(ask(target)) == (401, "key_required")


def test_a_path_cannot_climb_out_of_an_endpoint_or_its_scopes(gateway, acme):
    Endpoint.objects.create(match="/reports/*", cost=10)
    Endpoint.objects.create(match="/secret/*", scopes=["secrets"])
    Endpoint.objects.create(match="/secret/cheap", cost=1)
    assert code(gateway("/reports/..%2Fsearch", client=acme)) == (400, "ambiguous_path")
    for target in ("/secret/cheap", "/SECRET/a", "/a/../secret/a"):
        assert code(gateway(target, client=acme)) == (403, "missing_scope")
        assert code(gateway(target)) == (401, "key_required")


def test_a_preflight_passes_only_where_staff_say_that_the_service_answers_it(gateway):
    def ask(target):
        sent = {"Origin": "https://app.example", "Access_Control_Request_Method": "GET"}
        return gateway(target, "OPTIONS", **sent).status_code

    make_plan("1/hour", default_for="anonymous")
    Endpoint.objects.create(match="/reports/*", scopes=["reports"])
    assert [ask("/reports/1"), ask("/search"), ask("/search")] == [401, 200, 429]
    Endpoint.objects.create(match="/reports/*", method="OPTIONS", exempt=True)
    assert (ask("/reports/1"), gateway("/reports/1").status_code) == (200, 401)


def test_envoy_gives_the_method_and_path_in_its_own_request(gateway, acme):
    Endpoint.objects.create(match="/reports/*", method="POST", cost=10)
    client = Client(enforce_csrf_checks=True, headers={"X-API-Key": acme.secret})
    headers = {"Gateway-Secret": SECRET, "X-Forwarded-For": "203.0.113.7"}
    response = client.post("/check/envoy//reports/a%0Ab%3F", headers=headers)
    assert response["RateLimit-Remaining"] == "90"


@pytest.mark.parametrize(
    ("trusted", "chain", "blocked"),
    [
        ([], "192.0.2.1", True),
        ([], "203.0.113.7, 192.0.2.1", True),
        ([], "192.0.2.1, 10.0.0.1", False),
        (1, "192.0.2.1, 203.0.113.7", False),
        (1, "203.0.113.7, 192.0.2.1", True),
        (2, "203.0.113.7, 192.0.2.1, 10.0.0.1", True),
        (2, ", 192.0.2.1", True),
        (["10.0.0.0/8"], "203.0.113.7, 192.0.2.1, 10.0.0.2, 10.0.0.1", True),
        (["10.0.0.0/8"], "192.0.2.1, 203.0.113.7", False),
    ],
)
def test_rules_see_the_clients_address(gateway, configure, trusted, chain, blocked):
    configure(TRUSTED_PROXIES=trusted)
    Rule.objects.create(name="Out", action="block", networks="192.0.2.1")
    assert gateway(X_Forwarded_For=chain).status_code == (403 if blocked else 200)


@pytest.mark.parametrize(("trusted", "believed"), [([], 0), (1, 0), (2, 1), (["10.0.0.1"], 1)])
def test_the_sites_address_header_counts_only_from_a_trusted_proxy(
    gateway, configure, trusted, believed
):
    configure(TRUSTED_PROXIES=trusted, ADDRESS_HEADER="CF-Connecting-IP")
    make_plan("1/day", default_for="anonymous")
    claims = ({"X_Forwarded_For": "10.0.0.1", "CF_Connecting_IP": f"192.0.2.{n}"} for n in (1, 2))
    assert [gateway(**claim).status_code for claim in claims] == [200, 200 if believed else 429]


def test_limits_that_cannot_work_here_refuse_nobody(gateway):
    plan = make_plan("1 concurrent", default_for="anonymous")
    login = Endpoint.objects.create(match="/login", method="POST", name_field="email")
    Limit.objects.create(plan=plan, endpoint=login, rate="1/day", per="name")
    for _ in range(2):
        response = gateway("/login", "POST")
        assert (response.status_code, response.get("RateLimit-Policy")) == (200, None)


def by_subdomain(request):
    return limiter.Tenant(f"{request.get_host().partition('.')[0]} {request.GET['team']}", "basic")


def test_identify_sees_the_original_request(gateway, acme, configure):
    configure(IDENTIFY=f"{__name__}.by_subdomain")
    response = gateway("/a?team=%C3%A9%0A", client=acme, X_Forwarded_Host="blue.example.com")
    assert response["Caller-Tenant"] == "blue%20%C3%A9%0A"
    assert response["Caller-Account"] == str(acme.key.account_id)


def test_a_session_counts_even_where_every_view_needs_a_login(gateway, admin_client, settings):
    settings.MIDDLEWARE = [
        *settings.MIDDLEWARE,
        "django.contrib.auth.middleware.LoginRequiredMiddleware",
    ]
    make_plan("5/day", slug="members", default_for="users")
    assert gateway(client=admin_client)["Caller-Plan"] == "members"
    assert gateway()["Caller-Plan"] == ""


def test_with_limits_off_keys_and_scopes_still_hold(gateway, configure, admin_client):
    client = keyed_client(make_account(make_plan("1/day")))
    Endpoint.objects.create(match="/secret", scopes=["secrets"])
    configure(ENABLED=False)
    assert [gateway(client=client)["Caller-Key"] for _ in range(2)] == [str(client.key.pk)] * 2
    assert code(gateway("/secret", client=client)) == (403, "missing_scope")
    assert gateway("/secret", client=admin_client).status_code == 200
