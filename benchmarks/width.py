"""The time added through each interface and by each kind of limit, and how it holds at scale."""

import argparse
import asyncio
import resource
import time
from collections import Counter
from collections.abc import Callable
from typing import Any

from benchmarks.harness import (
    CLIENTS,
    MIDDLEWARE,
    Candidate,
    addresses,
    asgi,
    direct,
    measure,
    site,
    table,
    wsgi,
)

Pair = tuple[Candidate, Candidate | None]  # ours, and the same with no limiter


class AnyPassword:
    """An authentication backend that takes no time, so that only the protection is measured."""

    def authenticate(self, request: Any, username: str, password: str) -> Any:
        return self


def interfaces() -> list[Pair]:
    from django.conf import settings
    from django.contrib.auth import authenticate
    from django.http import HttpResponse

    from benchmarks import ours, rivals
    from ratelimits import limiter
    from ratelimits.decorators import rate_limit
    from ratelimits.policy.cache.directory import Directory
    from ratelimits.policy.callers import read_keys
    from ratelimits.policy.live import policy

    loop = asyncio.new_event_loop()
    three, keys = ours.for_anonymous(ours.THREE), ours.keys(ours.plan(ours.THREE), CLIENTS)
    bare = Candidate("", wsgi(ours.drf_view(), addresses()))
    bare_async = Candidate("", asgi(loop, ours.async_view, addresses()))
    decorate = rate_limit(*rivals.THREE, per="ip")
    settings.AUTHENTICATION_BACKENDS = [f"{__name__}.AnyPassword"]

    def login(request: Any) -> HttpResponse:
        authenticate(request, username=request.META["REMOTE_ADDR"], password="x")
        return HttpResponse()

    def ahit(count: int) -> Counter[Any]:
        async def calls() -> Counter[Any]:
            made = [await limiter.ahit(n % CLIENTS, *rivals.THREE) for n in range(count)]
            return Counter(map(bool, made))

        return loop.run_until_complete(calls())

    warm = wsgi(ours.keyed_view(), keys)

    def cold(count: int) -> Counter[Any]:
        policy().keys = Directory(read_keys)
        return warm(count)

    def we(name: str, run: Any, prepare: Any = None, expected: object = 200) -> Candidate:
        return Candidate(name, run, expected, prepare, ours=True)

    def one(name: str, **limit: Any) -> Pair:
        run = wsgi(ours.throttled_view(), addresses())
        return we(f"Throttle, {name}", run, ours.for_anonymous([limit])), bare

    algorithms = ("token_bucket", "fixed_window", "sliding_window", "sliding_log")
    return [
        (we("Throttle, three limits", wsgi(ours.throttled_view(), addresses()), three), bare),
        (
            we("Middleware, three limits", wsgi(ours.drf_view(), addresses(), [MIDDLEWARE]), three),
            bare,
        ),
        (
            we("Both, three limits", wsgi(ours.throttled_view(), addresses(), [MIDDLEWARE]), three),
            bare,
        ),
        (we("Decorator, three limits", wsgi(ours.drf_view(decorate), addresses())), bare),
        (
            we("Middleware, ASGI", asgi(loop, ours.async_view, addresses(), [MIDDLEWARE]), three),
            bare_async,
        ),
        (we("Decorator, ASGI", asgi(loop, decorate(ours.async_view), addresses())), bare_async),
        (
            we("limiter.hit", direct(lambda k: limiter.hit(k, *rivals.THREE).allowed), None, True),
            None,
        ),
        (we("limiter.ahit", ahit, None, True), None),
        *(one(name.replace("_", " "), rate="1000000/hour", algorithm=name) for name in algorithms),
        one("leaky bucket", rate="1000/second", algorithm="leaky_bucket"),
        one("concurrency (two round trips)", rate="3 concurrent"),
        (
            we(
                "Login protection (two round trips)",
                wsgi(login, addresses(), [MIDDLEWARE]),
                ours.for_anonymous([]),
            ),
            Candidate("", wsgi(login, addresses())),
        ),
        (we("A key's first use (SQLite)", cold), bare),
    ]


def active_keys(count: int) -> Callable[[int], Counter[Any]]:
    """Requests with so many new keys in turn, each of which has just been used."""
    from benchmarks import ours
    from ratelimits.models import tokens
    from ratelimits.policy.live import policy

    keys = ours.keys(ours.plan(ours.THREE), count)
    digests = [tokens.digest(*key.values()) for key in keys]
    began = time.perf_counter()
    for start in range(0, count, 500):  # as the background thread does
        policy().keys.load("default", digests[start : start + 500])
    print(f"Reading {count:,} keys from SQL takes {time.perf_counter() - began:.2f} s.")
    run = wsgi(ours.keyed_view(), keys)
    run(count)
    return run


def keys_at_scale() -> list[Pair]:
    from benchmarks import ours

    bare = Candidate("", wsgi(ours.drf_view(), addresses()))
    return [
        (Candidate(f"{count:,} active keys", active_keys(count), ours=True), bare)
        for count in (10, 100_000)
    ]


def endpoints_at_scale() -> list[Pair]:
    """Half are matched by name and half by path. Requests go to every route in turn."""
    from django.urls import include, path

    from benchmarks import ours
    from ratelimits.models import Endpoint
    from ratelimits.testing import reload_policy

    three, pairs = ours.for_anonymous(ours.THREE), []
    for count in (5, 2000):

        def routes(view: Any, count: int = count) -> list[Any]:
            groups = (range(n, min(n + 40, count)) for n in range(0, count, 40))
            return [
                path(
                    f"g{g[0] // 40}/", include([path(f"r{n}/<id>", view, name=f"r{n}") for n in g])
                )
                for g in groups
            ]

        def prepare(count: int = count) -> None:
            Endpoint.objects.all()._raw_delete("default")
            Endpoint.objects.bulk_create(
                Endpoint(match=f"r{n}" if n % 2 else f"/g{n // 40}/r{n}/*", cost=2)
                for n in range(count)
            )
            reload_policy()
            three()

        paths = [{"PATH_INFO": f"/g{n % count // 40}/r{n % count}/{n}"} for n in range(2000)]
        clients = [a | p for a, p in zip(addresses() * 2, paths, strict=True)]
        run = wsgi(routes(ours.throttled_view()), clients)
        name = f"{count:,} endpoints and routes"
        mine = Candidate(name, run, prepare=lambda p=prepare, r=run: (p(), r(2000)), ours=True)
        pairs.append((mine, Candidate("", wsgi(routes(ours.drf_view()), clients))))
    return pairs


def report(pairs: list[Pair], rounds: int, calls: int = CLIENTS) -> None:
    measure(list({id(c): c for pair in pairs for c in pair if c}.values()), rounds, calls)
    added = [
        (c.name, f"{c.micros - (bare.micros if bare else 0):.0f}", f"{c.micros:.0f}")
        for c, bare in pairs
    ]
    table(("Path", "Microseconds added", "Whole"), added)


def queries_after_an_edit() -> None:
    from django.db import connection

    from ratelimits.models import Limit

    run = active_keys(20_000)  # a key that has been idle for a minute is read again anyway
    Limit.objects.last().save()
    queries: list[object] = []
    with connection.execute_wrapper(lambda call, *query: queries.append(1) or call(*query)):
        run(20_000)
    print(
        f"After a limit is edited, 20,000 requests with as many keys make {len(queries)} queries.\n"
    )


def memory_over_addresses() -> None:
    from benchmarks import ours
    from ratelimits.reporting.usage.tallies import tallies

    ours.for_anonymous([{"rate": "10/second"}])()
    client: dict[str, str] = {}
    run, peaks = wsgi(ours.throttled_view(), [client]), []
    for number in range(1, 1_000_001):
        client["REMOTE_ADDR"] = f"11.{number >> 16}.{number >> 8 & 255}.{number & 255}"
        run(1)
        if number in (100_000, 500_000, 1_000_000):
            tallies().flush()
            peaks.append(
                (f"{number:,}", resource.getrusage(resource.RUSAGE_SELF).ru_maxrss // 1024)
            )
    table(("Distinct addresses", "Peak memory of the process, MiB"), peaks)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "part", choices=["interfaces", "scale", "memory"], default="interfaces", nargs="?"
    )
    parser.add_argument("--rounds", type=int, default=7)
    options = parser.parse_args()
    with site() as (redis, _):
        if options.part == "memory":
            memory_over_addresses()
        elif options.part == "scale":
            report(keys_at_scale(), options.rounds, 10_000)
            queries_after_an_edit()
            report(endpoints_at_scale(), options.rounds, 2000)
        else:
            pairs = interfaces()
            report(pairs, options.rounds)
            redis.kill()
            throttle, bare = pairs[0]
            outage = Candidate("Throttle, Redis down", throttle.run, 200, throttle.prepare, True)
            report([(outage, Candidate("", bare.run))], options.rounds)


if __name__ == "__main__":
    main()
