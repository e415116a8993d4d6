"""Our decorators among Django's own tools, and in views that call other views."""

import asyncio

import pytest
from django.contrib.auth.decorators import login_required
from django.contrib.auth.models import Group, User
from django.core.cache import cache
from django.db import connections
from django.http import HttpResponse, JsonResponse
from django.test import Client
from django.urls import path
from django.utils.decorators import method_decorator
from django.views import View
from django.views.decorators.cache import cache_page
from rest_framework.authtoken.models import Token
from rest_framework.parsers import BaseParser
from rest_framework.response import Response
from rest_framework.views import APIView

from ratelimits import limiter
from ratelimits.decorators import cost, key_required, rate_limit
from ratelimits.drf import PlanThrottle
from ratelimits.models import Endpoint
from ratelimits.testing import make_customer

pytestmark = pytest.mark.django_db


@pytest.fixture(params=["middleware", "no middleware"])
def either_stack(request, without_middleware):
    if request.param != "middleware":
        without_middleware()


def whose(request):
    return HttpResponse(request.auth.account_id)


def client_of(customer):
    return Client(headers=customer.headers)


@pytest.mark.usefixtures("either_stack")
@pytest.mark.parametrize("stagger", [0, 0.005])
def test_views_that_a_batch_runs_at_once_are_each_charged(urls, stagger):
    @rate_limit("4/minute")
    async def item(request):
        await asyncio.sleep(0.05)
        return HttpResponse()

    async def batch(request):
        async def call(place):
            await asyncio.sleep(place * stagger)
            return (await item(request)).status_code

        return JsonResponse(sorted(await asyncio.gather(*map(call, range(6)))), safe=False)

    urls(path("batch/", batch))
    client = client_of(make_customer("100/minute"))

    assert client.get("/batch/").json() == [200] * 4 + [429] * 2
    assert client.get("/batch/").json() == [429] * 6


@method_decorator([key_required(), rate_limit("1/minute")], name="dispatch")
class AroundDispatch(View):
    async def get(self, request):
        return whose(request)


class OnDispatch(View):
    @key_required()
    @rate_limit("1/minute")
    def dispatch(self, request):
        return super().dispatch(request)

    async def get(self, request):
        return whose(request)


@pytest.mark.usefixtures("either_stack")
@pytest.mark.parametrize("view", [AroundDispatch, OnDispatch])
def test_the_dispatch_of_an_async_class_refuses_as_any_view_does(urls, view):
    urls(path("page/", view.as_view()))
    client = client_of(make_customer("100/minute"))

    assert client.get("/page/")["RateLimit-Remaining"] == "0"
    assert client.get("/page/").status_code == 429
    assert Client().get("/page/").status_code == 401


def test_a_key_is_login_enough_for_a_view_that_requires_one(urls, settings):
    *others, ours = settings.MIDDLEWARE
    settings.MIDDLEWARE = [*others, "django.contrib.auth.middleware.LoginRequiredMiddleware", ours]
    urls(path("keyed/", key_required()(whose)), path("other/", rate_limit("9/minute")(whose)))
    client = client_of(make_customer("100/minute"))

    assert client.get("/keyed/").status_code == 200
    assert Client().get("/keyed/").status_code == 401
    assert client.get("/other/").status_code == 302


def test_a_key_is_no_user_to_the_next_view_of_a_batch(urls):
    keyed, for_people = key_required()(whose), login_required(whose)

    def batch(request):
        views = (for_people, keyed, for_people)
        return JsonResponse([view(request).status_code for view in views], safe=False)

    urls(path("batch/", batch))
    client = client_of(make_customer("100/minute", user=User.objects.create_user("ann")))

    assert client.get("/batch/").json() == [302, 200, 302]


@pytest.mark.usefixtures("either_stack")
def test_a_refusal_inside_a_view_rolls_back_an_atomic_request(urls, monkeypatch):
    @rate_limit("100/minute")
    def order(request):
        Group.objects.create(name="half done")
        with limiter.slot("exports", "1 concurrent"), limiter.slot("exports", "1 concurrent"):
            return HttpResponse()

    monkeypatch.setitem(connections["default"].settings_dict, "ATOMIC_REQUESTS", True)
    urls(path("order/", order))

    assert Client().get("/order/").status_code == 429
    assert not Group.objects.exists()


def test_with_limits_off_each_key_still_gets_its_own_cached_page(urls, configure):
    urls(path("page/", key_required()(cache_page(60)(whose))))
    customers = [make_customer("100/minute") for _ in range(2)]
    configure(ENABLED=False)
    cache.clear()

    for customer in customers * 2:
        assert client_of(customer).get("/page/").text == str(customer.account.pk)


@cost(5)
class Report(APIView):
    throttle_classes = (PlanThrottle,)

    def get(self, request):
        return Response({})


def test_a_subclass_has_its_own_cost(urls):
    @cost(20)
    @rate_limit("1000/minute")
    class LongReport(Report):
        pass

    urls(path("long/", LongReport.as_view()), path("short/", Report.as_view()))
    client = client_of(make_customer("100/day"))

    assert client.get("/long/")["RateLimit-Remaining"] == "80"
    assert client.get("/short/")["RateLimit-Remaining"] == "75"


@pytest.mark.usefixtures("either_stack")
def test_a_refusal_in_a_view_is_one_whatever_the_exception_handler_makes_of_it(urls):
    class Export(Report):
        def get_exception_handler(self):
            return lambda error, context: Response({"oops": str(error)}, error.status_code)

        def get(self, request):
            with limiter.slot("exports", "1 concurrent"), limiter.slot("exports", "1 concurrent"):
                return Response({})

    urls(path("export/", Export.as_view()), path("report/", Report.as_view()))
    client = client_of(make_customer("100/day"))
    refused = client.get("/export/")

    assert (refused.status_code, list(refused.json())) == (429, ["oops"])
    assert refused["Retry-After"] == "1"
    assert client.get("/report/")["RateLimit-Remaining"] == "95"


class TextParser(BaseParser):
    media_type = "text/plain"

    def parse(self, stream, media_type, parser_context):
        return stream.read().decode()


class Echo(APIView):
    parser_classes = (TextParser,)

    def post(self, request):
        return Response([request.user.username, request.data])


@pytest.fixture(params=["a decorator", "scopes, with limits off"])
def _asks_drf_for_the_user(request, urls, configure, without_middleware):
    """Each authenticates the request once before the view does."""
    if request.param == "a decorator":
        without_middleware()
        urls(path("echo/", rate_limit("9/minute")(Echo.as_view(throttle_classes=()))))
    else:
        configure(ENABLED=False)
        Endpoint.objects.create(match="/echo/", scopes=["echo"])
        urls(path("echo/", Echo.as_view()))


@pytest.mark.usefixtures("_asks_drf_for_the_user")
def test_the_view_can_read_a_body_that_an_early_csrf_check_has_parsed():
    client = Client(enforce_csrf_checks=True, headers={"X-CSRFToken": "t" * 32})
    client.force_login(User.objects.create_user("ann"))
    client.cookies["csrftoken"] = "t" * 32

    assert client.post("/echo/", "hello", "text/plain").json() == ["ann", "hello"]


@pytest.mark.usefixtures("_asks_drf_for_the_user")
def test_a_tokens_user_is_not_taken_for_a_sessions_that_needs_a_csrf_token():
    token = Token.objects.create(user=User.objects.create_user("ann"))
    client = Client(enforce_csrf_checks=True, headers={"Authorization": f"Token {token.key}"})

    assert client.post("/echo/", "hello", "text/plain").json() == ["ann", "hello"]
