"""A Django site in processes of its own: servers, workers and commands on one SQLite file."""

import contextlib
import functools
import os
import shutil
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

from tests.support.servers import eventually, free_port, listening

ROOT = Path(__file__).parents[2]
SETTINGS = """
from tests.site.settings import *
DATABASES = {{"default": {{
    "ENGINE": "django.db.backends.sqlite3", "NAME": {database!r},
    "OPTIONS": {{"timeout": 20, "transaction_mode": "IMMEDIATE",
                "init_command": "PRAGMA journal_mode=WAL; PRAGMA synchronous=OFF"}},
}}}}
if {redis_url!r}:
    CACHES = {{"default": {{
        "BACKEND": "django_redis.cache.RedisCache", "LOCATION": {redis_url!r},
    }}}}
    RATELIMITS = {{}}
"""


class Site:
    """`settings` is Python source that follows the test site's. Use it in a `with` block."""

    def __init__(self, folder, redis_url=None, settings="", migrated=True):
        self.folder, self.database = Path(folder), Path(folder) / "db.sqlite3"
        self.processes = []
        base = SETTINGS.format(database=str(self.database), redis_url=redis_url)
        (self.folder / "live_settings.py").write_text(base + settings)
        self.env = os.environ | {
            "DJANGO_SETTINGS_MODULE": "live_settings",
            "PYTHONPATH": f"{self.folder}{os.pathsep}{ROOT}",
            "TMPDIR": str(self.folder),  # for what a process leaves on disk as it stops
        }
        if migrated:
            shutil.copy(Path(_migrated().name) / "db.sqlite3", self.database)

    def manage(self, *arguments, check=True, **options):
        command = [sys.executable, "-m", "django", *arguments]
        done = subprocess.run(command, env=self.env, capture_output=True, text=True, **options)
        assert not (check and done.returncode), done.stdout + done.stderr
        return done

    def shell(self, code):
        """Run Python with the app's models imported, and return what it prints."""
        code = f"from ratelimits.models import *\n{code}"
        return self.manage("shell", "-v", "0", "-c", code).stdout.strip()

    def start(self, module, *arguments):
        """Run `python -m module` until the site closes. Its output goes to `.log`."""
        log = self.folder / f"{module}-{len(self.processes)}.log"
        with log.open("w") as output:
            process = subprocess.Popen(
                [sys.executable, "-m", module, *map(str, arguments)],
                env=self.env,
                cwd=self.folder,
                stdout=output,
                stderr=output,
                start_new_session=True,
            )
        process.log = log
        self.processes.append(process)
        return process

    def gunicorn(self, *arguments):
        """Return the server's URL."""
        port, app = free_port(), "django.core.wsgi:get_wsgi_application()"
        return _url(port, self.start("gunicorn", "-b", f"127.0.0.1:{port}", *arguments, app))

    def uvicorn(self, *arguments):
        port, app = free_port(), "django.core.asgi:get_asgi_application"
        return _url(port, self.start("uvicorn", "--port", port, "--factory", *arguments, app))

    def __enter__(self):
        return self

    def __exit__(self, *error):
        for process in self.processes:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()


def _url(port, process):
    eventually(lambda: listening(port) or process.poll() is not None, within=60)
    assert process.poll() is None, process.log.read_text()
    return f"http://127.0.0.1:{port}"


@functools.cache
def _migrated():
    folder = tempfile.TemporaryDirectory()
    Site(folder.name, migrated=False).manage("migrate")
    return folder
