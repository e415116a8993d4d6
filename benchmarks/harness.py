"""A Django site in this process, and the timing of candidates in interleaved rounds."""

import asyncio
import contextlib
import gc
import inspect
import io
import itertools
import os
import random
import statistics
import sys
import tempfile
import time
import types
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import django
from django.conf import settings
from django.core.handlers.asgi import ASGIHandler
from django.core.handlers.wsgi import WSGIHandler
from django.core.management import call_command
from django.test import override_settings

from tests.support.servers import RedisServer

CLIENTS = 1000
_sets = itertools.count(100)
MIDDLEWARE = "ratelimits.middleware.RateLimitMiddleware"
sys.modules["bench_urls"] = types.ModuleType("bench_urls")
sys.modules["bench_urls"].urlpatterns = []


@contextlib.contextmanager
def site(pinned: bool = True, via: Any = None, **more: Any) -> Iterator[tuple[RedisServer, str]]:
    """Start Redis and Django. `via(port)` is a context manager that gives a port to use instead."""
    if pinned and hasattr(os, "sched_setaffinity"):
        os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})  # Redis inherits it
    with contextlib.ExitStack() as stack:
        redis = stack.enter_context(RedisServer())
        port = stack.enter_context(via(redis.port)) if via else redis.port
        url, folder = (
            f"redis://127.0.0.1:{port}/0",
            stack.enter_context(tempfile.TemporaryDirectory()),
        )
        settings.configure(
            SECRET_KEY="only-for-benchmarks",
            ALLOWED_HOSTS=["*"],
            ROOT_URLCONF="bench_urls",
            INSTALLED_APPS=[
                "django.contrib.auth",
                "django.contrib.contenttypes",
                "rest_framework",
                "rest_framework_api_key",
                "ratelimits",
            ],
            DATABASES={
                "default": {
                    "ENGINE": "django.db.backends.sqlite3",
                    "NAME": f"{folder}/db.sqlite3",
                    "CONN_MAX_AGE": None,
                    "OPTIONS": {
                        "transaction_mode": "IMMEDIATE",
                        "init_command": "PRAGMA synchronous=OFF; PRAGMA journal_mode=WAL",
                    },
                }
            },
            CACHES={"default": {"BACKEND": "django_redis.cache.RedisCache", "LOCATION": url}},
            PASSWORD_HASHERS=["django.contrib.auth.hashers.MD5PasswordHasher"],
            REST_FRAMEWORK={
                "DEFAULT_AUTHENTICATION_CLASSES": [],
                "DEFAULT_RENDERER_CLASSES": ["rest_framework.renderers.JSONRenderer"],
            },
            LOGGING={  # written as usual, but not to the terminal
                "version": 1,
                "disable_existing_loggers": False,
                "handlers": {"null": {"class": "logging.NullHandler"}},
                "root": {"handlers": ["null"]},
            },
            RATELIMIT_BACKEND="redis",
            RATELIMIT_REDIS={"host": "127.0.0.1", "port": port},
            **more,
        )
        django.setup()
        call_command("migrate", verbosity=0, skip_checks=True)
        from ratelimits import runtime

        stack.callback(runtime.reset)
        yield redis, url


@dataclass
class Candidate:
    """`run(count)` makes that many calls and returns how many got each outcome."""

    name: str
    run: Callable[[int], Counter[Any]]
    expected: object = 200
    prepare: Callable[[], object] | None = None
    ours: bool = False
    samples: list[float] = field(default_factory=list)

    @property
    def micros(self) -> float:
        return statistics.median(self.samples)


def addresses(count: int = CLIENTS) -> list[dict[str, str]]:
    """New ones each time, so that no candidate reads and writes another's counts."""
    network = next(_sets)
    return [{"REMOTE_ADDR": f"198.{network}.{n // 250}.{n % 250 + 1}"} for n in range(count)]


def skewed(clients: list[dict[str, str]]) -> list[dict[str, str]]:
    """Traffic by Zipf's law: the nth busiest client makes 1/n as many calls as the busiest."""
    weights = [1 / rank for rank in range(1, len(clients) + 1)]
    return random.Random(0).choices(clients, weights, k=50_000)


def mount(view: Any) -> str:
    """Give the view a URLconf of its own, so that no candidate pays for another's route."""
    from django.urls import path

    name = f"bench_urls_{len(sys.modules)}"
    module = sys.modules[name] = types.ModuleType(name)
    views = view if isinstance(view, list) else [path("api/", view, name="api")]
    module.urlpatterns = views
    return name


def _handler(base: Any, view: Any, middleware: Sequence[str]) -> Any:
    from rest_framework.views import APIView

    class Request(base.request_class):
        urlconf = mount(view)

    with override_settings(MIDDLEWARE=list(middleware)):
        handler = base()
    handler.request_class = Request
    # Our middleware wraps a method of DRF's, which must count against its own rows alone.
    handler.drf_initial, APIView.initial = APIView.initial, inspect.unwrap(APIView.initial)
    return handler


def wsgi(
    view: Any, clients: Sequence[dict[str, str]], middleware: Sequence[str] = ()
) -> Callable[[int], Counter[Any]]:
    from rest_framework.views import APIView

    handler, turn = _handler(WSGIHandler, view, middleware), 0
    base = {"REQUEST_METHOD": "GET", "PATH_INFO": "/api/", "SERVER_NAME": "localhost"}
    base |= {"SERVER_PORT": "80", "REMOTE_ADDR": "198.18.0.1", "wsgi.url_scheme": "http"}
    base |= {"wsgi.input": io.BytesIO()}

    def run(count: int) -> Counter[Any]:
        nonlocal turn
        statuses, plain, APIView.initial = [], APIView.initial, handler.drf_initial
        for number in range(turn, turn + count):
            response = handler(base | clients[number % len(clients)], lambda *_: None)
            response.close()
            statuses.append(response.status_code)
        turn, APIView.initial = turn + count, plain
        return Counter(statuses)

    return run


def asgi(
    loop: asyncio.AbstractEventLoop,
    view: Any,
    clients: Sequence[dict[str, str]],
    middleware: Sequence[str] = (),
) -> Callable[[int], Counter[Any]]:
    handler = _handler(ASGIHandler, view, middleware)
    base = {"type": "http", "method": "GET", "path": "/api/", "headers": []}
    scopes = [{**base, "client": (client["REMOTE_ADDR"], 1)} for client in clients]

    async def calls(count: int) -> Counter[Any]:
        statuses: Counter[Any] = Counter()

        async def send(message: dict[str, Any]) -> None:
            if "status" in message:
                statuses[message["status"]] += 1

        for number in range(count):
            inbox: asyncio.Queue[Any] = asyncio.Queue()
            inbox.put_nowait({"type": "http.request"})
            await handler(dict(scopes[number % len(scopes)]), inbox.get, send)
        return statuses

    return lambda count: loop.run_until_complete(calls(count))


def direct(
    call: Callable[[str], object], clients: Sequence[dict[str, str]] = ()
) -> Callable[[int], Counter[Any]]:
    keys = [client["REMOTE_ADDR"] for client in clients or addresses()]
    return lambda count: Counter([call(keys[number % CLIENTS]) for number in range(count)])


def measure(candidates: Sequence[Candidate], rounds: int, calls: int) -> None:
    """Each sample is a round's mean, so it holds the work of background threads and collections.
    Ours also pay, inside the timed part, for adding up and sending their tallies."""
    from ratelimits.reporting.usage.tallies import tallies

    for round_ in range(rounds + 1):  # the first warms up
        for candidate in candidates:
            _install_hooks(candidate.ours)
            _as_if_celery_ran()
            if candidate.prepare:
                candidate.prepare()
            candidate.run(min(calls, CLIENTS))  # since other candidates have filled the caches
            tallies().flush()
            gc.collect()
            began = time.perf_counter()
            outcomes = candidate.run(calls)
            if candidate.ours:
                tallies().flush()
            elapsed = time.perf_counter() - began
            if outcomes != {candidate.expected: calls}:
                raise SystemExit(f"{candidate.name} answered {dict(outcomes)}")
            if round_:
                candidate.samples.append(elapsed / calls * 1e6)
        gc.freeze()


def _as_if_celery_ran() -> None:
    """Or else, after two minutes, this process would write all of the history itself."""
    from ratelimits.models import Run

    Run.objects.update(collected_at=time.time())


def _install_hooks(installed: bool) -> None:
    """What this app adds to every request of a site must count against it alone."""
    from django.core.signals import request_started

    from ratelimits import runtime

    request_started.disconnect(runtime.run_overdue_jobs)
    if installed:
        request_started.connect(runtime.run_overdue_jobs, weak=False)


def table(header: Sequence[str], rows: Sequence[Sequence[object]]) -> None:
    """Print in Markdown."""
    cells = [[str(cell) for cell in row] for row in (header, *rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    cells.insert(1, ["-" * width for width in widths])
    for row in cells:
        print("| " + " | ".join(map(str.ljust, row, widths)) + " |")
    print(flush=True)
