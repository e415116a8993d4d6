"""Redis's own CPU for a three-limit decision, beside the released script.

Both scripts get the same calls, in interleaved rounds.
"""

import statistics
import struct
import subprocess
import time
from collections.abc import Callable
from typing import Any

from benchmarks.harness import table
from ratelimits.engine.budget import Budget
from ratelimits.engine.calendars import Calendar
from ratelimits.engine.counters import Counter, identify
from ratelimits.engine.protocol import HIT, Call
from ratelimits.engine.rates import Rate
from ratelimits.engine.scripts import SCRIPT
from tests.support.servers import RedisServer

RELEASED = "f340a17"
CLIENTS, ROUNDS, CALLS = 200, 15, 1000
RATES = (
    Rate.parse("1000/minute", burst=1000),
    Rate.parse("1000000/hour"),
    Rate.parse("10000000/month"),
)
ONLY_COMMANDS = """
redis.call('TIME') redis.call('GET', KEYS[1]) redis.call('SET', KEYS[1], ARGV[1], 'KEEPTTL')
return ARGV[2]
"""

Arguments = Callable[[float], tuple[bytes, bytes]]  # at a Unix time, or 0 for Redis's clock


def todays(at: float) -> tuple[bytes, bytes]:
    budget = Budget(identify(Counter(rate, carries=True) for rate in RATES))
    return budget.spec(at or time.time()), Call(HIT, 1).pack(at)


def released(at: float) -> tuple[bytes, bytes]:
    spec = b""
    for number, (rate, kind) in enumerate(zip(RATES, (1, 3, 2), strict=True), 1):
        edges = Calendar().edges(rate, at or time.time()) or (0, 0, 0)
        limit = (kind, rate.amount, rate.capacity, rate.period * 1000)
        spec += struct.pack("<13d", 1, 0, number, *limit, 0, 0, 0, *(e * 1000 for e in edges))
    return spec, struct.pack("<6d", HIT, round(at * 1000), 1, 1, 0, 0)


def send(
    redis: Any, sha: str, name: str, arguments: tuple[bytes, bytes], calls: int, depth: int
) -> None:
    for first in range(0, calls, depth):
        pipeline = redis.pipeline(transaction=False)
        for number in range(first, first + depth):
            pipeline.evalsha(sha, 1, f"{name}:{number % CLIENTS}", *arguments)
        pipeline.execute()


def spent(redis: Any) -> tuple[float, float]:
    """Microseconds so far: of the whole process's CPU, and inside the script."""
    cpu, commands = redis.info("cpu"), redis.info("commandstats")
    return (cpu["used_cpu_sys"] + cpu["used_cpu_user"]) * 1e6, commands["cmdstat_evalsha"]["usec"]


def compare(
    redis: Any, scripts: dict[str, tuple[str, Arguments]], slices: int, depth: int
) -> list[list[float]]:
    """For each script: CPU a call, and time in the script a call."""
    redis.flushall()
    for name, (sha, arguments) in scripts.items():
        for minutes in reversed(range(slices)):
            send(redis, sha, name, arguments(time.time() - minutes * 60.01), CLIENTS, CLIENTS)
    rounds: dict[str, list[list[float]]] = {name: [] for name in scripts}
    for _ in range(ROUNDS):
        for name, (sha, arguments) in scripts.items():
            before = spent(redis)
            send(redis, sha, name, arguments(0), CALLS, depth)
            rounds[name].append(
                [(b - a) / CALLS for a, b in zip(before, spent(redis), strict=True)]
            )
    return [
        [statistics.median(column) for column in zip(*found, strict=True)]
        for found in rounds.values()
    ]


def main() -> None:
    show = ["git", "show", f"{RELEASED}:ratelimits/engine/decide.lua"]
    earlier = subprocess.run(show, capture_output=True, text=True, check=True).stdout
    rows = []
    with RedisServer() as server:
        load = server.client.script_load
        scripts: dict[str, tuple[str, Arguments]] = {
            "released": (load(earlier), released),
            "now": (load(SCRIPT), todays),
            "floor": (load(ONLY_COMMANDS), todays),
        }
        for depth, calls in ((50, "50 in flight"), (1, "one at a time")):
            for slices, window in ((1, "sparse"), (60, "full")):
                (old, old_in), (new, new_in), (floor, _) = compare(
                    server.client, scripts, slices, depth
                )
                times = (f"{microseconds:.1f}" for microseconds in (old, new, floor))
                rows.append((calls, window, *times, f"{new / old:.2f}x", f"{new_in / old_in:.2f}x"))
    header = ("Calls", "Window", "Released, µs", "Now, µs", "TIME, GET and SET alone, µs")
    table((*header, "CPU", "Time in the script"), rows)


if __name__ == "__main__":
    main()
