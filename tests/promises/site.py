"""One process of a site, with a real Redis, on a clock that the test moves.

No thread runs. The background jobs are done as they fall due, so a run repeats exactly.
"""

import os
import socket
import sys
import tempfile
import time
from contextlib import ExitStack
from types import SimpleNamespace
from unittest import mock

from asgiref.sync import async_to_sync
from django.apps import apps
from django.db import OperationalError, connection, transaction
from django.http import HttpResponse
from django.test import Client
from django.urls import include, path
from redis import TimeoutError as RedisTimeout
from rest_framework.decorators import api_view
from rest_framework.response import Response

from ratelimits import limiter, runtime, scheduler
from ratelimits.core.admission import Outcome
from ratelimits.core.decide import decide
from ratelimits.core.routes import Route
from ratelimits.core.settle import settle
from ratelimits.decorators import cost, rate_limit
from ratelimits.engine import clock, io
from ratelimits.engine.backends.node import Node
from ratelimits.engine.budget import Budget
from ratelimits.engine.protocol import PEEK
from ratelimits.engine.store import store
from ratelimits.policy import live
from ratelimits.policy.accounts import account_caller, account_counters
from ratelimits.policy.cache import SQLUnavailable
from ratelimits.reporting import periodic
from ratelimits.reporting.usage.recovery import keeper
from ratelimits.reporting.usage.tallies import tallies
from ratelimits.testing import manual_clock
from tests.promises.ledger import Limit
from tests.support.servers import eventually

GATEWAY_SECRET = "only-for-tests-and-long-enough-to-be-a-secret"
ADAPTERS = ("admit", "middleware", "throttle", "decorator", "gateway", "aadmit")
SERVED, LIMITED, FORBIDDEN, UNAVAILABLE = "served", "limited", "forbidden", "unavailable"
RECOVERY = 4  # seconds that the site gets to notice a failure, or its end

_CODES = {
    "rate_limit_exceeded": LIMITED,
    "cost_exceeds_plan": LIMITED,
    "blocked": FORBIDDEN,
    "missing_scope": FORBIDDEN,
    "unavailable": UNAVAILABLE,
}
_AGE_KEYS = """
for _, key in ipairs(redis.call('KEYS', '*')) do
  redis.call('PEXPIRE', key, string.format('%d', redis.call('PTTL', key) - ARGV[1]))
end
"""
priced = cost(lambda request: int(request.GET["cost"]))


@priced
def plain(request):
    return HttpResponse()


@priced
@api_view()
def throttled(request):
    return Response()


@priced
@rate_limit("3/hour")
def decorated(request):
    return HttpResponse()


urlpatterns = [
    path("api/middleware/", plain),
    path("api/throttle/", throttled),
    path("api/decorator/", decorated),
    path("limits/", include("ratelimits.urls")),
    path("check/", include("ratelimits.gateway.urls")),
]


def is_served(client, cost=1):
    return client.get(f"/api/middleware/?cost={cost}").status_code == 200


class SlowCall:
    """A call that lasts until it is ended. It is false if it was refused."""

    def __init__(self, account, cost):
        route = Route.named(live.policy().current(), "/api/slow/")
        self._admission = io.run(decide(account_caller(account.pk), route, cost))
        if not self:
            self.end()

    def __bool__(self):
        return not self._admission.refusal

    def end(self, refunded=False):
        io.run(settle(self._admission, Outcome.REFUSED_LATER if refunded else Outcome.SUCCEEDED))


class Site(ExitStack):
    def __init__(self, redis, start):
        super().__init__()
        self.redis, self.redis_up, self.sql_up = redis, True, True
        self.frozen, self._unread, self._saved_at = None, [], start
        self.clock = self.enter_context(manual_clock(start))
        self.enter_context(mock.patch.object(scheduler.Scheduler, "paused", False))
        self.enter_context(mock.patch.object(scheduler, "_start_thread", return_value=False))
        self.enter_context(mock.patch.object(runtime, "stalls", return_value=False))
        self.enter_context(connection.execute_wrapper(self._run_query))
        self._use_an_empty_disk()
        self._put_timers_on_the_clock()
        self.callback(self._clear)
        runtime.reset()
        redis.client.flushall()
        (redis.folder / "dump.rdb").unlink(missing_ok=True)

    def _use_an_empty_disk(self):
        folder = self.enter_context(tempfile.TemporaryDirectory())
        self.enter_context(mock.patch.dict(os.environ, TMPDIR=folder))
        self.enter_context(mock.patch.object(keeper, "in_test_run", return_value=False))

    def _put_timers_on_the_clock(self):
        timers = SimpleNamespace(monotonic=clock.now, time=clock.now)
        for name, module in list(sys.modules.items()):
            if name.startswith("ratelimits.") and module is not clock:
                if vars(module).get("time") is time:
                    self.enter_context(mock.patch.object(module, "time", timers))
                if vars(module).get("monotonic") is time.monotonic:
                    self.enter_context(mock.patch.object(module, "monotonic", clock.now))

    def _run_query(self, execute, *query):
        if not self.sql_up:
            raise OperationalError("The database is down.")
        return execute(*query)

    def _clear(self):
        self.sql_up = True
        runtime.reset()
        if self.frozen:
            self.frozen.close()
        elif not self.redis_up:
            self.redis.start()
        with transaction.atomic(), connection.cursor() as cursor:
            for model in apps.get_app_config("ratelimits").get_models(include_auto_created=True):
                cursor.execute(f"DELETE FROM {model._meta.db_table}")

    def call(self, adapter, account, secret, units):
        """Through the gateway, a call always costs 1."""
        if adapter.endswith("admit"):
            admit = limiter.admit if adapter == "admit" else async_to_sync(limiter.aadmit)
            try:
                decision = admit(account, cost=units)
            except SQLUnavailable:
                return UNAVAILABLE
            if decision or decision.counter:
                return SERVED if decision else LIMITED
            return UNAVAILABLE if decision.retry_after else FORBIDDEN
        url, headers = f"/api/{adapter}/?cost={units}", {"X-API-Key": secret}
        if adapter == "gateway":
            url, headers["X-Forwarded-Uri"], headers["X-Forwarded-Method"] = "/check/", url, "GET"
            headers |= {"Gateway-Secret": GATEWAY_SECRET, "X-Forwarded-For": "203.0.113.7"}
        response = Client().get(url, headers=headers | {"Accept": "application/json"})
        return SERVED if response.status_code < 300 else _CODES[response.json()["error"]["code"]]

    def usage(self, account):
        budget = Budget(counter for counter, _ in account_counters(account.pk))
        readings = store().amend(budget, account.subject, PEEK).readings
        return {
            Limit(counter.meter, counter.rate.window, counter.rate.algorithm.value): used
            for counter, used, _ in readings
        }

    def usage_as_shown(self, secret):
        """The meter, window and use of each limit, as its client reads them."""
        limits = Client().get("/limits/usage/", headers={"X-API-Key": secret}).json()["limits"]
        return {(limit["meter"], limit["window"]): limit["used"] for limit in limits}

    def wait(self, seconds):
        """The jobs run in each of the first seconds, and once more at the end."""
        ends = self.clock.now + seconds
        steps = [self.clock.now + second for second in (0.125, 0.25, *range(1, RECOVERY))]
        for moment in [*(step for step in steps if step < ends), ends]:
            if self.redis_up or self.frozen:
                self._age_keys(moment - self.clock.now)
            self.clock.set(moment)
            runtime.run_overdue_jobs()
            live.listener().listen()  # its own job leaves a database in memory alone

    def run_for(self, seconds):
        """With the periodic run at its usual pace."""
        for _ in range(round(seconds / periodic.INTERVAL)):
            self.wait(periodic.INTERVAL)
            periodic.run()

    def _age_keys(self, seconds):
        self.redis.client.eval(_AGE_KEYS, 0, round(seconds * 1000))

    def restart(self):
        runtime.reset()
        tallies()  # as anyone's first call does, which starts the watch on Redis
        self._forget_past_processes()

    def kill(self):
        """The next process starts, and this one has had no time to send anything."""
        with mock.patch.object(runtime, "_close"):
            self.restart()

    def _forget_past_processes(self):
        """Redis does so after four seconds, but by its own clock."""
        if self.redis_up:
            self.redis.client.delete(store().key("live"))

    def back_up_redis(self):
        self.redis.client.save()
        self._saved_at = self.clock.now

    def stop_redis(self):
        self.redis.kill()
        self.redis_up = False

    def freeze_redis(self):
        """Each command times out at once, and runs when Redis thaws."""

        def send(node, packed, replies=1):
            self._unread.append(packed)
            raise RedisTimeout("Redis did not answer in time.")

        async def asend(*command):
            send(*command)

        self.frozen, self.redis_up = ExitStack(), False
        self.frozen.enter_context(mock.patch.multiple(Node, send=send, asend=asend))

    def start_redis(self):
        """With whatever it last saved or, if it was frozen, with all that it had."""
        if self.frozen:
            self._thaw_redis()
        else:
            self.redis.start()
            eventually(lambda: not self.redis.client.info("persistence")["loading"])
            self._age_keys(self.clock.now - self._saved_at)
        self.redis_up = True
        self._forget_past_processes()

    def _thaw_redis(self):
        self.frozen.close()
        with socket.create_connection(("127.0.0.1", self.redis.port)) as late:
            late.sendall(b"".join(self._unread) + b"QUIT\r\n")
            late.makefile("rb").read()
        self.frozen, self._unread = None, []
