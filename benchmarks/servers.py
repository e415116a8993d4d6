"""Requests a second and p99 under wrk, on gunicorn and uvicorn, and Redis's CPU for a decision."""

import os
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks.harness import table
from tests.support.servers import RedisServer
from tests.support.site import Site

URLS = """
from django.urls import path
from benchmarks import ours
urlpatterns = [
    path("wsgi/bare", ours.drf_view(throttle_classes=[], authentication_classes=[])),
    path("wsgi/limited", ours.keyed_view()),
    path("asgi/bare", ours.async_view),
    path("asgi/limited", ours.async_view),
]
"""
SETTINGS = """
ROOT_URLCONF = "bench_urls"
DATABASES["default"]["CONN_MAX_AGE"] = None
MIDDLEWARE = [] if os.environ["BENCH_MIDDLEWARE"] == "no" else MIDDLEWARE[-1:]
"""
KEYS = """
from benchmarks import ours
for key in ours.keys(ours.plan(ours.THREE), 1000):
    print(*key.values())
"""
IN_TURN = """
local requests, turn = {}, 0
function init()
  for key in io.lines("%s") do
    requests[#requests + 1] = wrk.format(nil, nil, {["X-API-Key"] = key})
  end
end
function request()
  turn = turn %% #requests + 1
  return requests[turn]
end
"""


def wrk(url: str, script: Path, seconds: int) -> tuple[float, str]:
    command = ["wrk", "-t1", "-c8", f"-d{seconds}s", "--latency", "-s", str(script), url]
    output = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    if "Non-2xx" in output:
        sys.exit(output)
    return float(re.findall(r"Requests/sec: +(\S+)", output)[0]), re.findall(r"99% +(\S+)", output)[
        0
    ]


def redis_cpu(redis: RedisServer) -> tuple[float, int]:
    info = redis.client.info("cpu")
    return info["used_cpu_sys"] + info["used_cpu_user"], redis.calls()


def main() -> None:
    if not shutil.which("wrk"):
        sys.exit("This benchmark needs wrk on PATH.")
    rows = []
    for kind, variant in ((k, v) for k in ("wsgi", "asgi") for v in ("bare", "limited")):
        os.environ["BENCH_MIDDLEWARE"] = "yes" if (kind, variant) == ("asgi", "limited") else "no"
        with (
            tempfile.TemporaryDirectory() as name,
            RedisServer() as redis,
            Site(name, redis.url, SETTINGS) as site,
        ):
            keys, script = Path(name) / "keys", Path(name) / "in_turn.lua"
            (Path(name) / "bench_urls.py").write_text(URLS)
            keys.write_text(site.shell(KEYS) + "\n")
            script.write_text(IN_TURN % keys)
            if kind == "wsgi":
                server, base = "gunicorn, one sync worker", site.gunicorn()
            else:
                server, base = "uvicorn, one worker", site.uvicorn("--no-access-log")
            wrk(f"{base}/{kind}/{variant}", script, 6)
            before = redis_cpu(redis)
            rate, p99 = wrk(f"{base}/{kind}/{variant}", script, 10)
            seconds, calls = (
                now - then for now, then in zip(redis_cpu(redis), before, strict=True)
            )
        limited = variant == "limited"
        cpu = f"{seconds / calls * 1e6:.0f}" if limited else ""
        rows.append((server, "key, three limits" if limited else "none", f"{rate:,.0f}", p99, cpu))
    table(("Server", "Limiter", "Requests a second", "p99", "Redis CPU a decision, µs"), rows)


if __name__ == "__main__":
    main()
