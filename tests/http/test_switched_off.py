"""While ENABLED is false nothing is limited, and no door opens."""

import pytest
from django.contrib.auth.models import User
from django.core.cache import caches
from django.http import JsonResponse
from django.test import Client, SimpleTestCase
from django.urls import path
from django.views.decorators.cache import cache_page
from rest_framework.authtoken.models import Token
from rest_framework.response import Response
from rest_framework.views import APIView

from ratelimits.decorators import cost
from ratelimits.models import Endpoint, Rule
from tests.site import urls
from tests.support.policy import keyed_client, make_account, make_plan, statuses

pytestmark = pytest.mark.urls(__name__)
served = []


def plain(request):
    served.append(request.user.get_username())
    return JsonResponse({})


class Api(APIView):
    def get(self, request):
        served.append(request.user.get_username())
        return Response()


@cost(lambda request: 2)
class Priced(Api):
    throttle_classes = ()


urlpatterns = [
    path("scoped/plain/", plain),
    path("scoped/drf/", Api.as_view()),
    path("scoped/cached/", cache_page(60, cache="pages")(Api.as_view())),
    path("scoped/priced/", Priced.as_view()),
    path("cached/", cache_page(60, cache="pages")(Api.as_view())),
    *urls.urlpatterns,
]


@pytest.fixture(autouse=True)
def _off(_fresh, configure):
    configure(ENABLED=False)
    served.clear()


@pytest.fixture
def ann(db):
    Endpoint.objects.create(match="/scoped/*", scopes=["reports"])
    ann = User.objects.create(username="ann")
    make_account(make_plan("1/hour")).members.add(ann)
    return ann


@pytest.mark.parametrize(
    ("view", "middleware"), [("plain", True), ("drf", True), ("priced", True), ("drf", False)]
)
def test_an_endpoints_scopes_hold(view, middleware, ann, without_middleware):
    middleware or without_middleware()
    url, acme = f"/scoped/{view}/", ann.ratelimits_membership.account
    reader, signed_in = keyed_client(acme, user=ann, scopes="reports"), Client()
    signed_in.force_login(ann)
    strangers = (Client(), Client(headers={"X-API-Key": "rl_invented"}), keyed_client(acme))
    assert [client.get(url).status_code for client in strangers] == [401, 401, 403]
    assert served == []
    assert statuses(reader, 2, url) + statuses(signed_in, 2, url) == [200] * 4
    assert served == ["ann"] * 4
    assert "private" in reader.get(url)["Cache-Control"]


@pytest.mark.parametrize("middleware", [True, False])
def test_scopes_hold_on_a_cached_page(middleware, ann, client, settings, without_middleware):
    middleware or without_middleware()
    pages = {"BACKEND": "django.core.cache.backends.locmem.LocMemCache", "LOCATION": "off"}
    settings.CACHES = {**settings.CACHES, "pages": pages}
    caches["pages"].clear()
    client.force_login(ann)
    assert (statuses(client, 2, "/scoped/cached/"), served) == ([200, 200], ["ann"])
    assert statuses(Client(), 1, "/scoped/cached/") == [401]


def test_a_user_that_only_drf_knows_needs_no_key(ann, client):
    token = Token.objects.create(user=ann)
    assert statuses(client, 1, "/scoped/drf/", HTTP_AUTHORIZATION=f"Token {token.key}") == [200]


def test_nothing_else_is_refused(ann, client):
    Rule.objects.create(name="Out", networks="127.0.0.1")
    preflight = {"Origin": "https://app.example", "Access-Control-Request-Method": "GET"}
    assert client.options("/plain/", headers=preflight).json() == {"ok": True}
    assert statuses(client, 12, "/api/private/", HTTP_AUTHORIZATION="Token x") == [401] * 12
    assert set(client.get("/plain/").headers) == {"Content-Type"}


def test_a_sites_own_test_needs_no_database(client):
    assert statuses(client, 2, "/plain/") == [200, 200]


class TestUnderDjangosRunner(SimpleTestCase):
    def test_a_sites_own_test_needs_no_database(self):
        assert statuses(self.client, 2) == [200, 200]


def test_a_plain_view_still_gets_its_key(ann):
    caller = keyed_client(ann.ratelimits_membership.account)
    assert caller.get("/plain/").wsgi_request.auth.account_id == caller.key.account_id


def test_a_revoked_key_gets_no_cached_page(ann, settings):
    pages = {"BACKEND": "django.core.cache.backends.locmem.LocMemCache", "LOCATION": "revoked"}
    settings.CACHES = {**settings.CACHES, "pages": pages}
    caller = keyed_client(ann.ratelimits_membership.account)
    assert statuses(caller, 1, "/cached/") == [200]
    caller.key.revoke()
    assert statuses(caller, 1, "/cached/") == [401]
