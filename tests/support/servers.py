"""Servers that a test starts for itself, on free loopback ports."""

import shutil
import signal
import socket
import subprocess
import tempfile
import time
from pathlib import Path

import redis
from redis.backoff import NoBackoff
from redis.retry import Retry

REDIS_SERVER = shutil.which("redis-server") or shutil.which("valkey-server")
NO_REDIS = "needs redis-server or valkey-server on PATH"


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def eventually(condition, within=10.0, every=0.02):
    """Return the first true value of `condition()`, or fail if it is false when asked too late."""
    deadline, is_late = time.monotonic() + within, not within
    while not (value := condition()):
        assert not is_late, f"still false after {within} s: {condition}"
        time.sleep(max(min(every, deadline - time.monotonic()), 0))
        is_late = time.monotonic() >= deadline
    return value


def listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


class RedisServer:
    """A Redis with no persistence. `config` is more lines for its configuration file."""

    def __init__(self, *config, arguments=(), port=None):
        self.port = port or free_port()
        self.url = f"redis://127.0.0.1:{self.port}/0"
        self.folder = Path(tempfile.mkdtemp(prefix="redis-"))
        lines = [f"port {self.port}", "bind 127.0.0.1", f"dir {self.folder}", *config]
        (self.folder / "redis.conf").write_text("\n".join(lines) + "\n")
        self.arguments = list(arguments) or ["--save", ""]
        self.client = redis.Redis("127.0.0.1", self.port, retry=Retry(NoBackoff(), 1))
        self.process = None

    def start(self):
        command = [REDIS_SERVER, self.folder / "redis.conf", *self.arguments]
        self.process = subprocess.Popen(command, stdout=subprocess.DEVNULL)
        eventually(lambda: listening(self.port))
        return self

    def kill(self):
        if self.process:
            self.process.kill()
            self.process.wait()

    def freeze(self):
        self.process.send_signal(signal.SIGSTOP)

    def thaw(self):
        self.process.send_signal(signal.SIGCONT)

    def calls(self, command="evalsha"):
        return self.client.info("commandstats").get(f"cmdstat_{command}", {}).get("calls", 0)

    __enter__ = start

    def __exit__(self, *error):
        self.kill()
        self.client.close()
        shutil.rmtree(self.folder, ignore_errors=True)
