"""Plain, class-based and django-ninja views through the middleware, as docs/install.md has them."""

import pytest
from asgiref.sync import async_to_sync
from django.http import JsonResponse
from django.test import AsyncClient, Client
from django.urls import path
from django.views import View

from ratelimits import limiter
from ratelimits.decorators import cost, exempt
from ratelimits.models import Endpoint
from ratelimits.testing import make_customer
from tests.support import docs
from tests.support.policy import make_plan

pytestmark = [pytest.mark.django_db, pytest.mark.usefixtures("clock")]


def run(heading):
    names = {"__name__": "example"}
    exec(docs.example("install", heading), names)
    return names


@pytest.fixture(params=["wsgi", "asgi"])
def send(request):
    def through_asgi(method, *args, **options):
        async def call():
            return await getattr(AsyncClient(), method)(*args, **options)

        return async_to_sync(call)()

    def through_wsgi(method, *args, **options):
        return getattr(Client(), method)(*args, **options)

    return through_asgi if request.param == "asgi" else through_wsgi


def statuses(send, count, url, method="get", **options):
    return [send(method, url, **options).status_code for _ in range(count)]


def function(request):
    return JsonResponse({})


async def async_function(request):
    return JsonResponse({})


class AsyncPage(View):
    async def get(self, request):
        return JsonResponse({})


@pytest.mark.parametrize("view", [function, async_function, AsyncPage.as_view()])
def test_an_undecorated_view_gets_the_plan(urls, send, view):
    urls(path("a/", view))
    headers = make_customer("2/hour").headers
    assert send("get", "/a/", headers=headers)["RateLimit-Remaining"] == "1"
    assert statuses(send, 2, "/a/", headers=headers) == [200, 429]
    assert send("get", "/a/", headers={"X-API-Key": "rl_wrong"}).status_code == 401


def test_decorators_on_a_class_and_on_its_method(urls, send):
    urls(path("search/", run("Plain and class-based views")["Search"].as_view()))
    customer = make_customer("100/hour")
    response = send("get", "/search/", headers=customer.headers)
    assert response.json() == {"account": customer.account.pk}
    assert response["RateLimit-Remaining"] == "90"
    assert statuses(send, 3, "/search/", "post", headers=customer.headers) == [200, 200, 429]
    assert send("get", "/search/", headers=customer.headers)["RateLimit-Remaining"] == "60"
    assert send("get", "/search/").json() == {"account": None}


@pytest.fixture
def ninja(urls):
    api = run("django-ninja")["api"]

    @api.get("/export")
    def export(request):
        with limiter.slot("exports", "1 concurrent"):
            return {}

    @api.post("/export")
    @cost(lambda request: request.GET["pages"])
    async def start_export(request):
        return {}

    @api.get("/health")
    @exempt
    def health(request):
        return {}

    urls(path("api/", api.urls))


@pytest.mark.usefixtures("ninja")
class TestNinja:
    def test_a_sync_operation_knows_the_key_and_its_cost(self, send):
        customer = make_customer("25/hour")
        response = send("get", "/api/orders", headers=customer.headers)
        assert response.json() == {"account": customer.account.pk}
        assert response["RateLimit-Remaining"] == "15"
        assert statuses(send, 2, "/api/orders", headers=customer.headers) == [200, 429]
        assert send("get", "/api/orders").status_code == 401

    def test_an_async_operation_gets_the_plan(self, send):
        make_plan("1/hour", default_for="anonymous")
        assert send("get", "/api/search?q=tea").json() == {"q": "tea"}
        assert send("get", "/api/search").json()["error"]["code"] == "rate_limit_exceeded"

    def test_a_decorator_refuses_and_the_plan_is_not_charged(self, send):
        headers = make_customer("100/hour").headers
        assert statuses(send, 3, "/api/search", headers=headers) == [200, 200, 429]
        assert send("get", "/api/orders", headers=headers)["RateLimit-Remaining"] == "88"

    def test_each_operation_at_a_path_has_its_own_cost_and_endpoint(self, send):
        headers = make_customer("100/hour").headers
        assert send("post", "/api/export?pages=7", headers=headers)["RateLimit-Remaining"] == "93"
        Endpoint.objects.create(match="api:start_export", scopes=["exports"])
        assert send("post", "/api/export?pages=7", headers=headers).status_code == 403
        assert send("get", "/api/export", headers=headers)["RateLimit-Remaining"] == "92"

    def test_an_exempt_operation_answers_when_the_budget_is_spent(self, send):
        make_plan("1/hour", default_for="anonymous")
        assert statuses(send, 2, "/api/search") + statuses(send, 1, "/api/health") == [
            200,
            429,
            200,
        ]

    def test_a_refusal_raised_in_an_operation_is_a_429(self, send, settings):
        settings.DEBUG = True
        with limiter.slot("exports", "1 concurrent"):
            assert send("get", "/api/export").status_code == 429
        assert send("get", "/api/export").status_code == 200
