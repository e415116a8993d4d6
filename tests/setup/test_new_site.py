"""The README and the tutorial, followed word for word in an empty project, on the wheel."""

import re
import zipfile

import httpx
import pytest

from tests.support import docs
from tests.support.project import DRF_SETTINGS, REDIS_URL, SETTINGS, START, TRY, Project
from tests.support.servers import eventually
from tests.support.shell import need

UNUSUAL_SETTINGS = """
INSTALLED_APPS += ["people", "rest_framework"]
AUTH_USER_MODEL = "people.Person"
PASSWORD_HASHERS = ["django.contrib.auth.hashers.MD5PasswordHasher"]
DATABASES["default"]["ATOMIC_REQUESTS"] = True
MIDDLEWARE.insert(2, "django.middleware.locale.LocaleMiddleware")
REST_FRAMEWORK = {
    "DEFAULT_AUTHENTICATION_CLASSES": ("rest_framework_simplejwt.authentication.JWTAuthentication",)
}
"""
PERSON = """
import uuid
from django.contrib.auth.models import AbstractBaseUser, BaseUserManager, PermissionsMixin
from django.db import models

class Person(AbstractBaseUser, PermissionsMixin):
    id = models.UUIDField(primary_key=True, default=uuid.uuid4)
    email = models.EmailField(unique=True)
    is_staff = models.BooleanField(default=False)
    objects = BaseUserManager()
    USERNAME_FIELD = "email"
"""
UNUSUAL_URLS = """
from django.conf.urls.i18n import i18n_patterns
from django.http import HttpResponse
from rest_framework.decorators import api_view
from rest_framework.response import Response
from rest_framework_simplejwt.views import TokenObtainPairView

@api_view()
def me(request):
    return Response(str(request.user))

urlpatterns += i18n_patterns(
    path("api/me/", me),
    path("api/token/", TokenObtainPairView.as_view()),
    path("api/plain/", lambda request: HttpResponse()),
)
"""
MAKE_PERSON = """
from django.contrib.auth.hashers import make_password
Person.objects.create(email="owner@example.com", password=make_password("right"), is_staff=True,
                      is_superuser=True)
"""


@pytest.fixture(scope="module")
def installed(tmp_path_factory, wheel):
    folder = tmp_path_factory.mktemp("installed")
    with zipfile.ZipFile(wheel) as archive:
        archive.extractall(folder)
    return folder


@pytest.fixture
def shell(tmp_path, installed):
    with Project(tmp_path, PYTHONPATH=installed) as shell:
        where = "python -c 'import ratelimits; print(ratelimits.__file__)'"
        assert str(installed) in shell.run(where)
        yield shell


def test_the_first_429_takes_ten_lines_of_settings(shell, redis_server):
    assert len(SETTINGS.splitlines()) <= 10
    shell.create(redis_server.url)
    port = str(shell.serve())
    output = shell.run(TRY.replace("8000", port))
    assert output.startswith("200 200 200 200 200 429 ")
    assert "HTTP/1.1 200 OK" in output
    assert "RateLimit-Remaining: 49\n" in output
    assert redis_server.calls() > 0
    outside_the_api = shell.run(f"curl -sI http://127.0.0.1:{port}/about/")
    assert "404 Not Found" in outside_the_api
    assert "RateLimit" not in outside_the_api


def test_the_readme_keeps_what_a_site_has_set():
    site = {
        "INSTALLED_APPS": [],
        "MIDDLEWARE": [],
        "CACHES": {"default": {"BACKEND": "own"}},
        "REST_FRAMEWORK": {"DEFAULT_THROTTLE_CLASSES": ("own",), "PAGE_SIZE": 5},
    }
    exec(SETTINGS + DRF_SETTINGS, site)
    assert site["CACHES"]["default"] == {"BACKEND": "own"}
    assert site["REST_FRAMEWORK"] == {
        "DEFAULT_AUTHENTICATION_CLASSES": [
            "ratelimits.drf.APIKeyAuthentication",
            "rest_framework.authentication.SessionAuthentication",
            "rest_framework.authentication.BasicAuthentication",
        ],
        "DEFAULT_THROTTLE_CLASSES": ["ratelimits.drf.PlanThrottle", "own"],
        "PAGE_SIZE": 5,
    }


def test_the_manual_has_the_readmes_set_up():
    assert docs.example("tutorial", "Limit the API") == SETTINGS
    assert docs.example("tutorial", "Limit the API", "sh") == START
    assert docs.example("install", "Django REST framework") == DRF_SETTINGS


def test_the_tutorial_leads_from_the_install_to_an_alert(shell, redis_server):
    _, start_project = docs.example("tutorial", "Install", "sh").splitlines()  # the wheel is in
    shell.run(start_project)
    shell.append("mine/urls.py", docs.example("tutorial", "Install"))
    settings = docs.example("tutorial", "Limit the API").replace(REDIS_URL, redis_server.url)
    shell.append("mine/settings.py", settings, 'RATELIMITS["TIMEOUT"] = 5')
    port = str(shell.serve())
    shell.append("mine/settings.py", docs.example("tutorial", "Get an alert"))

    steps = ("Reach a limit", "Give a customer a key", "Get an alert")
    typed = "".join(docs.example("tutorial", step, "sh") for step in steps)
    output = shell.run(typed.replace("8000", port))
    *shown, email = (docs.example("tutorial", step, "text") for step in steps)
    assert [line for line in "".join(shown).splitlines() if line not in output] == []
    # A busy machine may need longer than the tutorial's pause, and so another run.
    tick = typed.splitlines()[-1]
    eventually(lambda: email in output or email in shell.run(tick), within=30)


def test_with_a_custom_user_atomic_requests_languages_and_jwt(shell, redis_server):
    shell.create(redis_server.url, UNUSUAL_SETTINGS)
    shell.append("mine/urls.py", docs.example("publishing", "Usage and plans"))
    shell.append("mine/urls.py", UNUSUAL_URLS)
    shell.append("people/models.py", PERSON)
    shell.append("make_person.py", MAKE_PERSON)
    shell.run("python manage.py makemigrations people")
    port = shell.serve()
    key = shell.run(
        'python manage.py shell -v 0 -c "$(cat make_person.py)"\n'
        "python manage.py ratelimits_key issue acme --plan pro --user owner@example.com 2>/dev/null"
    ).strip()

    with httpx.Client(base_url=f"http://127.0.0.1:{port}", trust_env=False, timeout=30) as client:
        login = {"email": "owner@example.com", "password": "right"}
        token = client.post("/de/api/token/", json=login).json()["access"]
        for bearer in (key, token):
            response = client.get("/de/api/me/", headers={"Authorization": f"Bearer {bearer}"})
            assert response.json() == "owner@example.com"
            assert "q=10000" in response.headers["RateLimit-Policy"]
        assert 429 in [client.get("/de/api/plain/").status_code for _ in range(8)]
        assert client.get("/limits/usage/", headers={"X-API-Key": key}).status_code == 200

        client.get("/admin/login/")
        form = {"username": login["email"], "password": "right", "next": "/admin/ratelimits/"}
        form["csrfmiddlewaretoken"] = client.cookies["csrftoken"]
        index = client.post("/admin/login/", data=form, follow_redirects=True)
        pages = set(re.findall(r'href="(/admin/ratelimits/[\w/-]+)"', index.text))
        assert "/admin/ratelimits/apikey/add/" in pages
        answers = {page: client.get(page, follow_redirects=True).status_code for page in pages}
        assert answers == dict.fromkeys(pages, 200)
    assert redis_server.calls() > 0


GERMAN = {
    "Limit of %(limit)s exceeded.": "Grenze von %(limit)s erreicht.",
    "Too many requests": "Zu viele Anfragen",
}
REFUSE_IN_GERMAN = """
from django.http import HttpResponse
from django.test import RequestFactory
from django.utils import translation
from ratelimits.decorators import rate_limit

view = rate_limit("1/hour", per="ip")(lambda request: HttpResponse())
for language, accept in [("en", "*/*"), ("en", "*/*"), ("de", "*/*"), ("de", "text/html")]:
    with translation.override(language):
        print(view(RequestFactory().get("/", headers={"Accept": accept})).content.decode())
"""


def test_makemessages_finds_our_text_and_a_refusal_shows_its_translation(shell, redis_server):
    need("xgettext", "msgfmt")
    shell.create(redis_server.url)
    shell.append("mine/settings.py", 'LOCALE_PATHS = [BASE_DIR / "locale"]')
    assert "warning" not in shell.run(docs.example("install", "Translation", "sh")).lower()
    catalog = shell.folder / "locale/de/LC_MESSAGES/django.po"
    text = catalog.read_text()
    assert 'msgid "billing day"' in text
    for english, german in GERMAN.items():
        text = text.replace(f'"{english}"\nmsgstr ""', f'"{english}"\nmsgstr "{german}"')
    catalog.write_text(text)
    shell.append("refuse.py", REFUSE_IN_GERMAN)
    output = shell.run(
        "python manage.py compilemessages; python manage.py migrate -v 0\n"
        'python manage.py shell -v 0 -c "$(cat refuse.py)"'
    )
    assert '"code":"rate_limit_exceeded","message":"Limit of 1 ' in output
    assert '"code":"rate_limit_exceeded","message":"Grenze von 1 ' in output
    assert "<h1>Zu viele Anfragen</h1>" in output
