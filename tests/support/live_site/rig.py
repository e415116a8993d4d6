"""A seeded site on real servers, and steady requests to put it under."""

import functools
import http.client
import json
import select
import shutil
import tempfile
import threading
import time
from pathlib import Path
from typing import NamedTuple

from tests.support.postgres import SITE_SETTINGS
from tests.support.servers import eventually
from tests.support.site import Site

TIMEOUT = 1.0  # long enough that a busy machine is no outage
PROMISED = 2  # seconds for an edit to reach every process, and for shared counting to resume
QUOTA = 1_000_000
PLANS = {
    "roomy": [f"{QUOTA}/month"],
    "hundred": ["100/hour"],
    "five": ["5/hour"],
    "single": ["1 concurrent"],
    "daily": ["100/day", "1000/hour"],
    "patient": [{"rate": "1/5s", "burst": 1, "max_delay": 30}],
    "paced": [{"rate": "5/second", "burst": 1, "max_delay": 10}],
}
SETTINGS = f"""
ROOT_URLCONF = "tests.support.live_site.urls"
MIDDLEWARE = ["tests.support.live_site.urls.witness", *MIDDLEWARE]
if os.environ.get("SYNC_MIDDLEWARE"):
    MIDDLEWARE += ["tests.support.live_site.urls.sync_only"]
import logging; logging.basicConfig()  # a view's traceback goes to the server's log
CONSTANTS = {{}}
FOLDER = __file__.rpartition("/")[0]
RATELIMITS = {{"TIMEOUT": {TIMEOUT}}}
"""
SEED = f"""
import json
from django.db import transaction
from tests.support.policy import make_account, make_plan
with transaction.atomic():
    Endpoint.objects.create(match="/state/", exempt=True)
    Endpoint.objects.create(match="/left/", cost=0)
    secrets = {{}}
    for slug, limits in {PLANS!r}.items():
        plan = make_plan(*limits, slug=slug)
        accounts = [make_account(plan, f"{{slug}}-{{n}}") for n in range(40)]
        secrets[slug] = [
            (a.slug, APIKey.objects.issue(account=a, name=a.slug)[1], a.pk) for a in accounts
        ]
print(json.dumps(secrets))
"""


@functools.cache
def _seeded():
    folder = tempfile.TemporaryDirectory()
    return folder, Site(folder.name).shell(SEED)


class Key(NamedTuple):
    name: str  # of the key, and the slug of its account
    secret: str
    account_id: int


class Rig(Site):
    """A site with the plans above, each with accounts to spare."""

    def __init__(self, folder, redis_url, settings="", seed=None):
        """`seed(site)` fills a database other than the SQLite file, and returns SEED's output."""
        super().__init__(folder, redis_url, SETTINGS + settings, migrated=False)
        if seed:
            secrets = seed(self)
        else:
            source, secrets = _seeded()
            for file in Path(source.name).glob("db.sqlite3*"):
                shutil.copy(file, self.folder)
        self._secrets = json.loads(secrets)

    def key(self, plan):
        """The key of an account that nothing has used."""
        return Key(*self._secrets[plan].pop())

    def tallied(self, key):
        """How many of the key's requests have reached Redis as tallies, by a periodic run."""
        rows = f"Usage.objects.filter(subject='a{key.account_id}', span=Span.DAY)"
        run = "from ratelimits.reporting import periodic; periodic.run()"
        return int(self.shell(f"{run}; print(sum(row.allowed + row.refused for row in {rows}))"))

    def pair(self):
        """Two processes that can be told apart: gunicorn with threads, and uvicorn."""
        urls = [self.gunicorn("--threads", 8), self.uvicorn("--no-access-log")]
        acquaint(urls, self.key("roomy"))
        return urls


def on_postgres(folder, redis_url, port):
    """A Rig whose database is the empty PostgreSQL on this port."""

    def seed(site):
        site.manage("migrate")
        return site.shell(SEED)

    return Rig(folder, redis_url, SITE_SETTINGS.format(port=port), seed)


class Answer(NamedTuple):
    status: int
    degraded: bool
    deciding: float
    remaining: int
    pid: int
    body: bytes


def hasty(seconds):
    """Settings under which a process reads its policy again that often, not once a minute."""
    names = {
        "FRESH_FOR": ("cache.directory", "cache", "live"),
        "REFRESH_AHEAD": ("cache.directory", "live"),
    }
    values = {"FRESH_FOR": seconds, "REFRESH_AHEAD": seconds / 2}
    return constants(**{f"policy.{m}.{name}": values[name] for name in names for m in names[name]})


def constants(**values):
    """Settings that change constants of the app, by dotted name, in the site's processes."""
    return f"CONSTANTS |= {values!r}\n"


def send(url, path, key=None, headers=None):
    """Start a request, and return its connection."""
    connection = http.client.HTTPConnection(url.removeprefix("http://"), timeout=60)
    keyed = {"X-API-Key": key.secret} if key else {}
    connection.request("GET", path, headers=keyed | (headers or {}))
    return connection


def receive(connection):
    try:
        response = connection.getresponse()
        assert response.status != 500
        header = response.headers.get
        return Answer(
            response.status,
            header("X-Degraded") == "1",
            float(header("X-Deciding", 0)),
            int(header("RateLimit-Remaining", -1)),
            int(header("X-Pid", 0)),
            response.read(),
        )
    finally:
        connection.close()


def get(url, key=None, path="/plain/", headers=None):
    return receive(send(url, path, key, headers))


def answered(connections):
    """Those that have an answer to read."""
    return [c for c in connections if select.select([c.sock], [], [], 0)[0]]


def statuses(url, key, count, path="/plain/"):
    return [get(url, key, path).status for _ in range(count)]


def state(url):
    return json.loads(get(url, path="/state/").body)


def used(url, key):
    """What Redis holds of a roomy account's quota, or None if it could not be asked."""
    answer = get(url, key, "/left/")
    return None if answer.degraded else QUOTA - answer.remaining


def acquaint(urls, key):
    """Wait until each process shares its counts and knows of the others."""

    def ready(url):
        well = {"processes": len(urls), "down": False}
        return not get(url, key).degraded and state(url) == well

    eventually(lambda: all([ready(url) for url in urls]), within=30, every=0.1)  # noqa: C419


def noticed(urls):
    eventually(lambda: all(state(url)["down"] for url in urls))


def shared_again(urls, key):
    eventually(lambda: not any(get(url, key, "/left/").degraded for url in urls), PROMISED)


def everywhere(urls, key, status, within=PROMISED):
    """A process that has answered so is not asked again, since ten bad keys earn a 429."""
    waiting = list(urls)

    def all_answered():
        waiting[:] = [url for url in waiting if get(url, key).status != status]
        return not waiting

    eventually(all_answered, within)


class Traffic:
    """One client for each server and each of a plain and a DRF view, calling while in the block."""

    def __init__(self, urls, key):
        self.answers, self._errors, self._stopped = [], [], threading.Event()
        self.clients = [
            threading.Thread(target=self._call, args=(url, key, path))
            for url in urls
            for path in ("/plain/", "/api/lookup/")
        ]

    def _call(self, url, key, path):
        try:
            while not self._stopped.wait(0.02):
                self.answers.append(get(url, key, path))
        except (AssertionError, OSError, http.client.HTTPException) as error:
            self._errors.append(error)

    def more(self, count=20, seconds=0):
        """Wait for `count` more answers and for `seconds` to pass, and return those answers."""
        start, until = len(self.answers), time.monotonic() + seconds
        eventually(lambda: len(self.answers) >= start + count and time.monotonic() > until, 30)
        return self.answers[start:]

    @property
    def waited(self):
        """How many requests waited out the timeout."""
        return sum(answer.deciding > TIMEOUT * 0.9 for answer in self.answers)

    def __enter__(self):
        for client in self.clients:
            client.start()
        self.more()
        return self

    def __exit__(self, failed, *_):
        self._stopped.set()
        for client in self.clients:
            client.join()
        if not failed:
            assert not self._errors
            assert {answer.status for answer in self.answers} == {200}
