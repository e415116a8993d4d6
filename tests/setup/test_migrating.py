"""The "before" and the "after" of docs/migrating.md admit the same calls."""

import pytest
from django.core.cache import cache
from django.test import Client
from django.urls import path
from django.utils.module_loading import import_string
from rest_framework.response import Response
from rest_framework.throttling import SimpleRateThrottle
from rest_framework.views import APIView

from tests.support import docs

pytestmark = [pytest.mark.django_db, pytest.mark.usefixtures("clock")]


@pytest.fixture(autouse=True)
def _empty_cache(settings, configure):
    configure(CACHE=None)
    settings.CACHES = {"default": {"BACKEND": "django.core.cache.backends.locmem.LocMemCache"}}
    cache.clear()


@pytest.fixture
def signed_in(django_user_model):
    def client(name):
        client = Client()
        client.force_login(django_user_model.objects.create_user(name))
        return client

    return client


def run(heading):
    names = {"__name__": "example"}
    for code in docs.examples("migrating", under=heading):
        exec(code, names)
    return names


class Other(APIView):
    def get(self, request):
        return Response()


@pytest.mark.parametrize("heading", ["With DRF's throttles", "With plans"])
def test_from_drf(heading, urls, signed_in, monkeypatch):
    names = run(heading)
    options = names["REST_FRAMEWORK"]  # DRF copies these onto its classes as it is imported
    throttles = [import_string(name) for name in options["DEFAULT_THROTTLE_CLASSES"]]
    monkeypatch.setattr(APIView, "throttle_classes", throttles)
    monkeypatch.setattr(SimpleRateThrottle, "THROTTLE_RATES", options.get("DEFAULT_THROTTLE_RATES"))
    views = {"photos": names["Photos"], "videos": names["Videos"], "other": Other}
    urls(*(path(name, view.as_view()) for name, view in views.items()))

    anonymous, first, second = Client(), signed_in("first"), signed_in("second")
    assert [anonymous.get("/other").status_code for _ in range(6)] == [200] * 5 + [429]
    uploads = [first.post(url).status_code for url in ("/photos", "/videos") * 2]
    assert uploads == [201, 201, 201, 429]
    assert second.post("/videos").status_code == 201
    assert [second.get("/other").status_code for _ in range(20)] == [200] * 19 + [429]


@pytest.mark.parametrize(
    ("heading", "refused"),
    [("With django-ratelimit", 403), ("With the decorator and the limiter", 429)],
)
def test_from_django_ratelimit(heading, refused, urls, signed_in, client, monkeypatch):
    monkeypatch.setattr("django_ratelimit.core._get_window", lambda value, period: 2**31)
    names = run(heading)
    urls(path("subscribe", names["subscribe"]), path("search", names["search"]))

    def subscribe(name, address):
        data = {"email": f"{name}@example.com"}
        return client.post("/subscribe", data, REMOTE_ADDR=f"192.0.2.{address}").status_code

    assert [subscribe("same", n) for n in range(3)] == [200, 200, refused]
    assert [subscribe(n, 9) for n in range(6)] == [200] * 5 + [refused]
    assert client.get("/subscribe", REMOTE_ADDR="192.0.2.9").status_code == 200
    user = signed_in("first")
    assert [user.get("/search").json()["thorough"] for _ in range(4)] == [True] * 3 + [False]
    assert signed_in("second").get("/search").json()["thorough"]
