"""A gunicorn server with a slow view and a quick one, and clients that load it over loopback."""

import asyncio
import contextlib
import json
import random
import tempfile
import time
from collections.abc import Iterator

from django.http import HttpResponse
from django.urls import path

from tests.support.servers import RedisServer
from tests.support.site import Site

GIVE_UP_AFTER = 3.0
SETTINGS = """
ROOT_URLCONF = "benchmarks.overload"
RATELIMITS = {"TRUSTED_PROXIES": ["127.0.0.1"]}
"""
KEYS = """
import json
print(json.dumps({
    a.slug: APIKey.objects.issue(account=a, name="load")[1] for a in Account.objects.all()
}))
"""

Result = tuple[int, float]  # the status, or 0 if the client gave up, and the seconds that it took


def work(request, ms):
    time.sleep(ms / 1000)  # as a view that waits for its database
    return HttpResponse("ok")


urlpatterns = [path("quick/", work, {"ms": 0}), path("slow/<int:ms>/", work, name="slow")]


@contextlib.contextmanager
def server(policy: str, workers: int, settings: str = "") -> Iterator[tuple[int, dict[str, str]]]:
    """Yield the port of warm sync workers, and a key for each account that `policy` makes."""
    with (
        RedisServer() as redis,
        tempfile.TemporaryDirectory() as folder,
        Site(folder, redis.url, SETTINGS + settings) as site,
    ):
        keys = json.loads(site.shell(f"from tests.support.policy import *\n{policy}\n{KEYS}"))
        port = int(site.gunicorn("--workers", workers, "--preload").rpartition(":")[2])
        for key in keys.values():
            asyncio.run(looping(port, "/quick/", key, 2 * workers, 0.5))
        yield port, keys


async def get(port: int, target: str, key: str) -> Result:
    """One request, stamped as a proxy would stamp it."""
    began, status = time.perf_counter(), 0
    head = f"GET {target} HTTP/1.0\r\nX-API-Key: {key}\r\nX-Request-Start: t={time.time():.3f}"
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(GIVE_UP_AFTER):
            reader, writer = await asyncio.open_connection("127.0.0.1", port)
            with contextlib.closing(writer):
                writer.write(f"{head}\r\n\r\n".encode())
                status = int((await reader.read()).split()[1])
    return status, time.perf_counter() - began


async def looping(port: int, target: str, key: str, clients: int, seconds: float) -> list[Result]:
    """Clients that each call again as soon as they have an answer, whatever it says."""
    results, until = [], time.monotonic() + seconds

    async def client() -> None:
        while time.monotonic() < until:
            results.append(await get(port, target, key))

    await asyncio.gather(*(client() for _ in range(clients)))
    return results


async def arriving(port: int, target: str, key: str, rate: float, seconds: float) -> list[Result]:
    """Requests at random moments, `rate` a second, that do not wait for earlier ones."""
    chance = random.Random(rate)

    async def at(moment: float) -> Result:
        await asyncio.sleep(moment)
        return await get(port, target, key)

    moments = [chance.uniform(0, seconds) for _ in range(round(rate * seconds))]
    return await asyncio.gather(*map(at, moments))


def percentile(results: list[Result], percent: int) -> str:
    """Of all requests, answered or not."""
    status, seconds = sorted(results, key=lambda r: r[1])[(len(results) - 1) * percent // 100]
    return f"{seconds * 1000:.0f} ms" if status else f"> {GIVE_UP_AFTER:.0f} s"
