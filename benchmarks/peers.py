"""The time that we add to a request, beside the peers, in one run."""

import argparse
import asyncio
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks import chart
from benchmarks.delay import delayed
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


class Row(NamedTuple):
    path: str
    ours: Candidate
    peers: list[Candidate]  # the fastest counts
    target: float | None
    bare: Candidate | None = None  # the same request with no limiter, if its time is taken off


def rows() -> list[Row]:
    from benchmarks import ours, rivals
    from ratelimits import limiter
    from ratelimits.models import Endpoint

    loop = asyncio.new_event_loop()
    Endpoint.objects.create(match="api", cost=10)

    def we(run: Any, limits: Any = None, expected: object = 200, **fields: Any) -> Candidate:
        prepare = ours.for_anonymous(limits, **fields) if limits else None
        return Candidate("ours", run, expected, prepare, ours=True)

    def refusing(name: str, view: Any, *middleware: str) -> Candidate:
        return Candidate(name, wsgi(view, addresses(10), middleware), 429)

    def hit(*rates: str) -> Candidate:
        return we(direct(lambda key: limiter.hit(key, *rates).allowed), expected=True)

    def hits(rates: list[str]) -> list[Candidate]:
        return [
            Candidate("limits", direct(rivals.limits_hit(rates)), True),
            Candidate("throttled-py", direct(rivals.throttled_hit(rates)), True),
        ]

    bare = Candidate("no limiter", wsgi(ours.drf_view(), addresses()))
    bare_async = Candidate("no limiter", asgi(loop, ours.async_view, addresses()))
    one = we(wsgi(ours.throttled_view(), addresses()), ours.ONE)
    limits_one = Candidate("limits", wsgi(rivals.limits_view(rivals.ONE), addresses()))
    django_peers = {
        "DRF's throttle": rivals.drf_throttle_view,
        "django-ratelimit": rivals.django_ratelimit_view,
        "django-smart-ratelimit": rivals.smart_ratelimit_view,
    }
    spent = [{"rate": "10/day"}]  # warming up spends it
    refusals = [refusing(name, view(rivals.SPENT)) for name, view in django_peers.items()]
    refusals.append(refusing("limits", rivals.limits_view([rivals.SPENT])))
    as_middleware = "benchmarks.rivals.limits_refusing_middleware"
    refused = we(wsgi(ours.drf_view(), addresses(10), [MIDDLEWARE]), spent, 429)
    keyed_peer = wsgi(rivals.limits_view(rivals.THREE, keyed=True), rivals.api_keys(CLIENTS))
    async_peer = asgi(
        loop, ours.async_view, addresses(), ["benchmarks.rivals.limits_async_middleware"]
    )
    return [
        Row(
            "Key, plan, cost, three limits",
            we(wsgi(ours.keyed_view(), ours.keys(ours.plan(ours.THREE), CLIENTS))),
            [Candidate("djangorestframework-api-key + limits", keyed_peer)],
            0.2,
            bare,
        ),
        Row(
            "Three limits",
            we(wsgi(ours.throttled_view(), addresses()), ours.THREE),
            [Candidate("limits", wsgi(rivals.limits_view(rivals.THREE), addresses()))],
            0.45,
            bare,
        ),
        Row(
            "One limit, beside Django apps",
            one,
            [
                Candidate(n, wsgi(view(*rivals.ONE), addresses()))
                for n, view in django_peers.items()
            ],
            0.5,
            bare,
        ),
        Row("One limit, beside a bare window", one, [limits_one], 0.9, bare),
        Row(
            "One limit, leased, busy clients",
            we(wsgi(ours.throttled_view(), addresses(10)), ours.ONE, counting="leased"),
            [limits_one],
            0.4,
            bare,
        ),
        Row(
            "Refused flood, whole request",
            refused,
            [*refusals, refusing("limits, in a middleware", ours.drf_view(), as_middleware)],
            0.5,
        ),
        Row(
            "Refused flood, in DRF's throttle",
            we(wsgi(ours.throttled_view(), addresses(10)), spent, 429),
            [refusals[0], refusals[-1]],
            0.5,
        ),
        Row("limiter.hit, one limit", hit(*rivals.ONE), hits(rivals.ONE), 0.6),
        Row("limiter.hit, three limits", hit(*rivals.THREE), hits(rivals.THREE), 0.25),
        Row(
            "Three limits under ASGI",
            we(asgi(loop, ours.async_view, addresses(), [MIDDLEWARE]), ours.THREE),
            [Candidate("limits, async", async_peer)],
            0.45,
            bare_async,
        ),
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "setting", choices=["pinned", "unpinned", "delayed"], default="pinned", nargs="?"
    )
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--only", default="", help="only the rows whose name holds this")
    parser.add_argument("--chart", type=Path, help="also draw the result in this SVG file")
    options = parser.parse_args()
    slow = options.setting == "delayed"

    with site(options.setting == "pinned", delayed if slow else None) as (redis, _):
        chosen = [row for row in rows() if options.only in row.path]
        members = {id(c): c for row in chosen for c in (row.bare, row.ours, *row.peers) if c}
        measure(list(members.values()), options.rounds, CLIENTS // 4 if slow else CLIENTS)

        print(f"Microseconds a request, {options.setting}:\n")
        lines, bars = [], []
        for row in chosen:
            base = row.bare.micros if row.bare else 0
            peers = sorted(row.peers, key=lambda peer: peer.micros)
            mine, theirs = row.ours.micros - base, peers[0].micros - base
            beside = ", ".join(f"{peer.name} {peer.micros - base:.0f}" for peer in peers)
            aim = f"{row.target}{'' if mine / theirs <= (row.target or 1) else ', missed'}"
            lines.append((row.path, f"{mine:.0f}", beside, f"{mine / theirs:.2f}", aim))
            bars.append((row.path, mine, peers[0].name, theirs))
        table(("Path", "Ours", "Peers", "Ratio", "Aim"), lines)
        for bare in {id(row.bare): row.bare for row in chosen if row.bare}.values():
            print(f"Taken off: {bare.micros:.0f} for the request with no limiter.")
        for row in chosen:
            if ("leased" in row.path or "whole" in row.path) and row.ours.prepare:
                row.ours.prepare()
                before = redis.calls()
                row.ours.run(20_000)
                print(f"{row.path}: {(redis.calls() - before) / 20_000:.2%} reach Redis.")
        print()
        if options.chart:
            options.chart.write_text(chart.bars(bars))


if __name__ == "__main__":
    main()
