"""A PostgreSQL cluster that a test starts for itself, on a free loopback port.

`python -m tests.support.postgres COMMAND...` runs a command with TEST_POSTGRES_PORT set to one.
"""

import os
import shutil
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

from tests.support.servers import eventually, free_port


def _binaries():
    """The folder that holds `initdb`. Debian keeps it off PATH."""
    found = shutil.which("initdb") or max(
        Path("/usr/lib/postgresql").glob("*/bin/initdb"), default=None
    )
    return found and Path(found).resolve().parent


POSTGRES = _binaries()
NO_POSTGRES = "needs PostgreSQL's initdb"
SITE_SETTINGS = """
DATABASES = {{"default": {{
    "ENGINE": "django.db.backends.postgresql", "NAME": "postgres", "USER": "postgres",
    "HOST": "127.0.0.1", "PORT": {port},
}}}}
"""


class PostgresServer:
    """User and database `postgres`, no password, no durability. Use it in a `with` block."""

    def __init__(self, port=None):
        self.port = port or free_port()
        self.url = f"postgresql://postgres@127.0.0.1:{self.port}/postgres"
        self.folder = Path(tempfile.mkdtemp(prefix="postgres-"))
        self.data, self.log = self.folder / "data", self.folder / "server.log"
        self.process = None
        self._as_owner = {"cwd": self.folder}
        if os.geteuid() == 0:  # PostgreSQL refuses to run as root
            shutil.chown(self.folder, "nobody")
            self._as_owner |= {"user": "nobody", "extra_groups": []}

    def start(self):
        """Start it, or start it again with its data after `stop()`."""
        if not self.data.exists():
            options = ["--username=postgres", "--auth=trust", "--encoding=UTF8", "--locale=C"]
            done = self._run("initdb", "--no-sync", *options, self.data)
            assert done.returncode == 0, done.stderr
        config = {
            "port": self.port,
            "listen_addresses": "127.0.0.1",
            "unix_socket_directories": "",
            "fsync": "off",
            "synchronous_commit": "off",
            "full_page_writes": "off",
        }
        command = [POSTGRES / "postgres", "-D", self.data]
        command += [f"--{name}={value}" for name, value in config.items()]
        with self.log.open("a") as log:
            self.process = subprocess.Popen(command, stdout=log, stderr=log, **self._as_owner)
        eventually(self._ready, within=60, every=0.1)
        return self

    def stop(self):
        """Stop at once, dropping every connection."""
        if self.process and self.process.poll() is None:
            self.process.send_signal(signal.SIGQUIT)
            self.process.wait()

    def _ready(self):
        assert self.process.poll() is None, self.log.read_text()
        address = ["--host=127.0.0.1", f"--port={self.port}", "--username=postgres"]
        return self._run("pg_isready", *address).returncode == 0

    def _run(self, program, *arguments):
        command = [POSTGRES / program, *arguments]
        return subprocess.run(command, capture_output=True, text=True, **self._as_owner)

    __enter__ = start

    def __exit__(self, *error):
        self.stop()
        shutil.rmtree(self.folder, ignore_errors=True)


if __name__ == "__main__":
    if not POSTGRES:
        sys.exit(f"This {NO_POSTGRES}.")
    with PostgresServer() as server:
        env = os.environ | {"TEST_POSTGRES_PORT": str(server.port)}
        sys.exit(subprocess.run(sys.argv[1:], env=env).returncode)
