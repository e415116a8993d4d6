"""Keys on real requests."""

import hashlib
import logging
import secrets
from datetime import UTC, datetime, timedelta

import django
import pytest
from django.core import mail
from django.db import OperationalError, connection
from django.http import JsonResponse
from django.test import Client
from django.test.utils import CaptureQueriesContext
from django.urls import include, path
from rest_framework.authentication import SessionAuthentication
from rest_framework.authtoken.models import Token
from rest_framework.permissions import IsAuthenticated
from rest_framework.response import Response
from rest_framework.views import APIView

from ratelimits import runtime
from ratelimits.admin.insight import lookup
from ratelimits.decorators import key_required
from ratelimits.drf import HasAPIKey, HasScopes
from ratelimits.models import APIKey, Change, Endpoint, Refusal, Span, tokens
from ratelimits.policy.live import policy
from ratelimits.reporting import periodic
from ratelimits.reporting.usage.tallies import tallies
from tests.support.policy import keyed_client, make_account, make_plan, statuses

pytestmark = [pytest.mark.django_db, pytest.mark.urls(__name__)]


def describe(request):
    key = request.auth
    user = request.user.is_authenticated and request.user.get_username()
    return {"key": [isinstance(key, APIKey), key.pk, key.name, key.account_id], "user": user}


class Who(APIView):
    def get(self, request):
        if "crash" in request.GET:
            raise KeyError
        return Response(describe(request))


urlpatterns = [
    path("who/", Who.as_view(permission_classes=[HasAPIKey]), name="who"),
    path("alone/", Who.as_view(throttle_classes=[]), name="alone"),
    path("write/", Who.as_view(permission_classes=[HasScopes("reports:write")])),
    path(
        "sessions-only/",
        Who.as_view(
            authentication_classes=[SessionAuthentication],
            permission_classes=[IsAuthenticated],
            throttle_classes=[],
        ),
    ),
    path("plain-who/", key_required()(lambda request: JsonResponse(describe(request)))),
    path("", include("tests.site.urls")),
]


@pytest.fixture
def acme():
    return make_account(make_plan("100/minute"))


@pytest.fixture
def ann(django_user_model):
    return django_user_model.objects.create(username="ann")


def invented():
    return "rl_" + secrets.token_hex(36)


@pytest.mark.parametrize(
    "header",
    ["X-API-Key: {}", "X-API-Key:  {} ", "Authorization: Api-Key {}", "Authorization: bearer  {}"],
)
def test_each_way_of_sending_a_key(header, acme, client):
    name, value = header.format(keyed_client(acme).secret).split(":")
    assert client.get("/who/", headers={name: value}).status_code == 200


def test_another_bearer_token_is_left_to_others(client):
    assert statuses(client, 1, HTTP_AUTHORIZATION="Bearer eyJhbGciOi") == [200]
    response = client.get("/api/lookup/", HTTP_AUTHORIZATION="Bearer rl_nonsense")
    assert (response.status_code, response["WWW-Authenticate"]) == (401, "Api-Key")
    assert response.json()["error"]["code"] == "invalid_key"


def test_keys_outlive_a_change_of_prefix_and_of_secret_key(acme, configure, settings, client):
    old = keyed_client(acme).secret
    configure(API_KEY_PREFIX="acme_")
    settings.SECRET_KEY = "another" * 8
    assert keyed_client(acme).secret.startswith("acme_")
    assert statuses(client, 30, "/who/", HTTP_AUTHORIZATION=f"Bearer {old}") == [200] * 30


@pytest.mark.parametrize("url", ["/who/", "/plain-who/"])
def test_request_auth_is_the_key_and_request_user_its_user(url, acme, ann):
    for user, name in ((None, False), (ann, "ann")):
        client = keyed_client(acme, user=user)
        assert client.get(url).json() == {
            "key": [True, client.key.pk, "test", acme.pk],
            "user": name,
        }


def test_the_user_is_loaded_only_when_needed_and_afresh(acme, ann, django_assert_num_queries):
    client = keyed_client(acme, user=ann)
    client.get("/who/")
    with django_assert_num_queries(0):
        assert client.get("/api/private/").json() == {"user": ann.pk}
    type(ann).objects.update(username="anne")
    assert client.get("/who/").json()["user"] == "anne"


def test_a_key_opens_only_the_views_that_it_should(acme, ann, client):
    assert statuses(keyed_client(acme), 1, "/api/private/") == [403]
    assert statuses(client, 1, "/who/") == [401]
    assert statuses(keyed_client(acme, user=ann), 1, "/sessions-only/") == [403]


def test_a_superusers_key_does_not_open_the_admin(acme, admin_user):
    assert statuses(keyed_client(acme, user=admin_user), 1, "/admin/") == [302]


@pytest.mark.parametrize("url", ["/who/", "/alone/", "/plain/"])
@pytest.mark.parametrize("middleware", [True, False])
def test_scopes_required_in_the_admin(url, middleware, acme, settings):
    if not middleware and url != "/plain/":
        settings.MIDDLEWARE = settings.MIDDLEWARE[:-1]
    Endpoint.objects.create(match=url, scopes=["read", "write"])
    clients = [keyed_client(acme, scopes=s) for s in ([], ["read"], "Write, read, more")]
    assert [client.get(url).status_code for client in clients] == [403, 403, 200]
    assert clients[0].get(url).json()["error"]["code"] == "missing_scope"


def test_dropping_the_key_does_not_get_round_a_scope(client, ann):
    Endpoint.objects.create(match="plain", scopes=["read"], exempt=True)
    assert statuses(client, 1, "/plain/") == [401]
    client.force_login(ann)
    assert statuses(client, 1, "/plain/") == [200]


def test_scopes_required_by_a_permission_class(acme):
    clients = [keyed_client(acme, scopes=scopes) for scopes in ([], ["reports:write"])]
    assert [client.get("/write/").status_code for client in clients] == [403, 200]


def test_allowed_networks(acme):
    client = keyed_client(acme, networks=["203.0.113.0/24", "2001:db8::/32", "10.0.0.0/8"])
    addresses = ("203.0.113.9", "::ffff:203.0.113.9", "2001:db8::1", "198.51.100.1", "")
    assert [client.get("/who/", REMOTE_ADDR=a).status_code for a in addresses] == [200] * 3 + [
        403
    ] * 2
    unconfigured = {"REMOTE_ADDR": "10.0.0.1", "HTTP_X_FORWARDED_FOR": "198.51.100.1"}
    assert statuses(client, 1, "/who/", **unconfigured) == [403]


def test_a_key_stops_when_it_expires(acme, clock):
    client = keyed_client(acme, expires_at=datetime.fromtimestamp(clock.now + 60, UTC))
    assert statuses(client, 1) == [200]
    clock.advance(60)
    assert client.get("/plain/").json()["error"]["message"] == "This API key has expired."


@pytest.mark.parametrize(
    ("stop", "status"), [("revoke", 401), ("delete", 401), ("suspend", 403), ("deactivate", 401)]
)
def test_what_stops_a_key_that_is_in_use(stop, status, transactional_db, acme, ann):
    client = keyed_client(acme, user=ann)
    assert statuses(client, 1) == [200]
    acme.suspended, ann.is_active = stop == "suspend", stop != "deactivate"
    {
        "revoke": client.key.revoke,
        "delete": client.key.delete,
        "suspend": acme.save,
        "deactivate": ann.save,
    }[stop]()
    assert statuses(client, 1) + statuses(client, 1, "/plain/") == [status] * 2


def test_rotation_overlaps_and_gives_no_fresh_budget():
    old = keyed_client(make_account(make_plan({"rate": "3/minute", "per": "key"})))
    successor, secret = old.key.rotate(overlap=timedelta(days=7))
    new = Client(headers={"X-API-Key": secret})
    assert statuses(old, 2) + statuses(new, 2) == [200, 200, 200, 429]
    successor.rotate(overlap=timedelta(0))
    assert statuses(new, 1) == [401]


def test_a_plain_keys_first_use_takes_one_query(db, django_assert_num_queries):
    client = keyed_client(make_account(make_plan("9/minute")))
    policy().current()
    with django_assert_num_queries(3):  # with the savepoint that spares the test's transaction
        assert client.get("/plain/").status_code == 200


def test_a_malformed_key_costs_no_sql(client, django_assert_num_queries):
    client.get("/plain/")
    with django_assert_num_queries(0):
        for text in ("rl_", "rl_" + "z" * 72, "rl_" + "é" * 5000, "rl_\x00"):
            assert statuses(client, 1, HTTP_X_API_KEY=text) == [401]


def test_invented_keys_cause_few_look_ups_and_shut_no_real_key_out(acme, client, clock):
    real = keyed_client(acme)
    client.get("/plain/")
    with CaptureQueriesContext(connection) as queries:
        for number in range(500):
            client.get(
                "/plain/", HTTP_X_API_KEY=invented(), REMOTE_ADDR=f"203.0.113.{number % 250}"
            )
    assert sum("ratelimits_apikey" in query["sql"] for query in queries) == 20 + 1  # the list
    assert statuses(real, 1, REMOTE_ADDR="203.0.113.1") == [200]


def test_a_process_holds_only_the_keys_in_use(acme):
    APIKey.objects.bulk_create(
        APIKey(account=acme, digest=tokens.digest(str(n))) for n in range(2000)
    )
    keyed_client(acme).get("/plain/")
    assert len(policy().keys) == 1


@pytest.mark.parametrize(
    "bad", [{"HTTP_X_API_KEY": "rl_wrong"}, {"HTTP_AUTHORIZATION": "Token wrong"}]
)
def test_failed_authentication_is_limited_but_valid_callers_go_on(bad, acme, ann, client):
    assert statuses(client, 20, **bad) == [401] * 10 + [429] * 10
    assert statuses(client, 1, REMOTE_ADDR="203.0.113.1", **bad) == [401]
    assert statuses(keyed_client(acme), 1) == [200]
    token = Token.objects.create(user=ann)
    assert statuses(client, 1, "/api/private/", HTTP_AUTHORIZATION=f"Token {token.key}") == [200]


def test_the_authenticator_alone_limits_bad_keys(settings, client):
    settings.MIDDLEWARE = settings.MIDDLEWARE[:-1]
    assert statuses(client, 12, "/alone/", HTTP_X_API_KEY="rl_wrong") == [401] * 10 + [429] * 2


def test_forbidden_requests_are_not_free():
    assert statuses(keyed_client(make_account(make_plan("2/minute"))), 3, "/write/") == [
        403,
        403,
        429,
    ]


@pytest.mark.parametrize("header", ["X-API-Key: {}", "Authorization: Bearer {}"])
def test_the_secret_is_nowhere_even_after_a_crash(
    header, acme, ann, settings, redis_server, caplog, monkeypatch
):
    settings.ADMINS = ["ops@example.com"] if django.VERSION >= (6,) else [("", "ops@example.com")]
    (handler,) = (h for h in logging.getLogger("django").handlers if hasattr(h, "include_html"))
    monkeypatch.setattr(handler, "include_html", True)  # with every frame's variables
    secret = keyed_client(acme, user=ann).secret
    name, value = header.format(secret).split(": ")
    client = Client(headers={name: value}, raise_request_exception=False)
    responses = [client.get(url) for url in ("/who/?crash", "/who/", "/write/")]
    tallies().flush()

    (report,) = mail.outbox
    redis = redis_server.client
    places = [
        report.body,
        report.alternatives[0][0],
        caplog.text,
        *(r.serialize() for r in responses),
    ]
    places += [list(model.objects.values()) for model in (APIKey, Change)]
    places += [(key, redis.dump(key)) for key in redis.keys()]  # noqa: SIM118
    assert responses[0].status_code == 500
    assert not [place for place in places if secret[3:67] in str(place)]


@pytest.mark.parametrize(
    "fields", [{"expires_at": datetime(2020, 1, 1, tzinfo=UTC)}, {"networks": "10.0.0.0/8"}]
)
def test_a_known_key_that_is_refused_shows_in_its_accounts_history(fields, acme):
    client = keyed_client(acme, **fields)
    statuses(client, 3)
    periodic.run()
    rows = Refusal.objects.filter(span=Span.DAY).values_list("subject", "key_id", "count")
    assert list(rows) == [(acme.subject, client.key.pk, 3)]


def test_guesses_shut_no_imported_key_out(acme, client, clock):
    secret = "GoodGood." + "a" * 32
    hashed = f"sha512$${hashlib.sha512(secret.encode()).hexdigest()}"
    APIKey.objects.create(
        account=acme, name="old", hint=secret[:8], imported_hash=hashed, expires_at=None
    )
    assert list(lookup.find(secret)) == [acme.subject]
    with CaptureQueriesContext(connection) as queries:
        for number in range(100):
            guess = f"Guess{number:03}." + "b" * 32
            client.get("/plain/", HTTP_X_API_KEY=guess, REMOTE_ADDR=f"203.0.113.{number}")
    assert sum("ratelimits_apikey" in query["sql"] for query in queries) == 2 * 20 + 1
    assert statuses(client, 1, HTTP_X_API_KEY=secret, REMOTE_ADDR="203.0.113.1") == [200]


def test_only_a_change_of_a_users_standing_is_recorded(acme, ann):
    keyed_client(acme, user=ann)
    for active in (True, True, False, True, True):
        ann.is_active = active
        ann.save()
    changes = Change.objects.filter(kind="user").order_by("pk").values_list("action", flat=True)
    assert list(changes) == ["deactivated", "reactivated"]


def test_no_scope_is_open_once_sql_is_back_after_a_cold_start(
    transactional_db, client, monkeypatch
):
    monkeypatch.setattr("ratelimits.policy.cache._QUICK", 60)  # however slow the machine
    Endpoint.objects.create(match="plain", scopes=["read"])
    runtime.reset()

    def broken(*arguments):
        raise OperationalError

    with connection.execute_wrapper(broken):
        client.get("/health/")
    assert statuses(client, 1, "/plain/") == [401]


def test_switched_off_it_needs_no_redis_cache(acme, admin_client, settings):
    settings.CACHES = {"default": {"BACKEND": "django.core.cache.backends.locmem.LocMemCache"}}
    settings.RATELIMITS = {"ENABLED": False}
    periodic.run()
    assert statuses(admin_client, 1, f"/admin/ratelimits/traffic/client/{acme.subject}/") == [200]
    assert statuses(keyed_client(acme), 1, HTTP_X_FORWARDED_FOR="203.0.113.7") == [200]
