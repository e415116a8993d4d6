"""Where counting happens: in Redis, or in this process when there is no Redis or it has failed."""

import functools
import secrets
import time
from asyncio import CancelledError
from collections.abc import Sequence
from itertools import takewhile
from typing import Any
from urllib.parse import quote

from django.dispatch import Signal

from ratelimits import runtime, schemas
from ratelimits.conf import conf
from ratelimits.engine import clock, io, parts
from ratelimits.engine.backends.local import Local
from ratelimits.engine.backends.location import Location
from ratelimits.engine.backends.server import (
    CrossSlot,
    Server,
    Unavailable,
    answer_to,
    evalsha,
    pack,
)
from ratelimits.engine.budget import Budget, Subjects
from ratelimits.engine.decision import Decision, Refunded
from ratelimits.engine.outage.fallback import Fallback
from ratelimits.engine.outage.shares import Shares
from ratelimits.engine.protocol import CHARGE, HIT, HOLD, LEASE, PEEK, RESET, RESTORE, Call, Restore
from ratelimits.engine.rates import DAY
from ratelimits.engine.refusals import Refusals
from ratelimits.engine.scripts import SCRIPT

_TICK = 0.25
_BEAT_EVERY = 1.0
_IDLE_AFTER = 60.0  # a process that has decided nothing for this long takes no share

redis_failing = Signal()  # sent by a background job, several times a second while it lasts


class Store:
    def __init__(
        self, server: Server | None = None, prefix: str = "rl:", host: "Store | None" = None
    ) -> None:
        """A schema's store borrows the server of its `host`, which watches and closes it."""
        self.server, self.prefix, self._host = server, prefix, host
        self.local = Local()
        self.refusals = Refusals()
        self.fallback = Fallback(server, self.local, prefix, self.refusals)
        self.shares, self.debts = self.fallback.shares, self.fallback.debts
        self._name = secrets.token_hex(6)
        self._decided = False
        self._may_have_lost = True  # Redis, while no process was watching or while it was down
        self._last_decided = self._last_beat = -_IDLE_AFTER
        if server:
            runtime.every(_TICK, self._tick, may_block=True)

    @property
    def processes(self) -> int:
        return self.fallback.processes

    @property
    def is_down(self) -> bool:
        return bool(self.server and self.server.down_since)

    async def hit(
        self,
        aio: bool,
        budget: Budget,
        subjects: Subjects,
        cost: int,
        token: int = 0,
        on_outage: str | None = None,
    ) -> Decision:
        """Charge every counter or none. `token` names the slot, if the budget has any."""
        subject = subjects[budget.first]
        refused_lately = subject in self.refusals.known
        if refused_lately and (known := self.refusals.recall(budget, subjects, cost)) is not None:
            return known
        decision = await self.run(aio, budget, subjects, Call(HIT, cost, 1, 0, token), on_outage)
        if refused_lately and decision.allowed:
            self.refusals.outdate(subject)
        if not (decision.remaining and decision.allowed) and not decision.degraded:
            self.refusals.remember(budget, subjects, cost, decision)
        return decision

    async def peek(self, aio: bool, budget: Budget, subjects: Subjects, cost: int = 0) -> Decision:
        """What `hit` would answer, with a reading of each counter. Nothing is charged."""
        return await self.run(aio, budget, subjects, Call(PEEK, cost))

    async def refund(
        self,
        aio: bool,
        budget: Budget,
        subjects: Subjects,
        cost: int,
        paid: Decision,
        token: int = 0,
        times: int = 1,
        quotas_only: bool = False,
    ) -> Refunded:
        """Give back what `paid` charged to these counters, and free its slots."""
        if paid.parts:  # each was charged at its own time, and some perhaps not in Redis
            options = token, times, quotas_only
            done = [
                await self.refund(aio, part, subjects, cost, paid.parts[part.first], *options)
                for part in budget.parts
            ]
            return parts.join_refunds(done, paid.at)
        if paid.shadowed:
            unpaid = {(c.per, c.group, c.id) for c in paid.shadowed}
            budget = budget.only(lambda c: (c.per, c.group, c.id) not in unpaid)
        if not budget.counters:
            return Refunded(0 if paid.degraded else paid.at)
        self.refusals.forget(subjects)
        call = Call(CHARGE, cost, -times, paid.at, token, quotas_only)
        if not paid.degraded:
            back = await self.run(aio, budget, subjects, call)
            return Refunded() if back.degraded else Refunded(back.at, back.kept)
        if budget.has_slots:  # one may have been taken on another node, or by a late script
            await self.run(aio, budget.slots, subjects, Call(CHARGE, 0, -1, 0, token))
        self.fallback.refund(budget, subjects, call, paid.owed)
        return Refunded()

    async def run(
        self,
        aio: bool,
        budget: Budget,
        subjects: Subjects,
        call: Call,
        on_outage: str | None = None,
        at: float | None = None,
    ) -> Decision:
        """Run the script, at the time `at` if given. Only RESET raises Unavailable."""
        self._decided = True
        server, mode, at = self.server, call.mode, at or clock.supplied
        if server and server.sharded and len(budget.parts) > 1:
            return await self._in_parts(aio, budget, subjects, call, on_outage, at)
        if mode == CHARGE and subjects[budget.first] in self.refusals.known:
            self.refusals.outdate(subjects[budget.first])
        spec = budget.spec(at or time.time())
        if server is None:
            keys = budget.keys(self.prefix, subjects)
            return budget.read(self.local.script(SCRIPT, keys, spec, call.pack(at)), mode)
        in_doubt = self._may_have_lost and not server.down_since
        if in_doubt and budget.quotas.counters and (held := _recorded(subjects)):
            self._may_have_lost = await io.blocking(aio, Shares.record.catch_up, held)
        key, command = _command(self.prefix, budget, subjects, spec, call, at)
        try:
            decision = budget.read(await server.call(aio, key, command, SCRIPT), mode)
        except Unavailable as failure:
            if isinstance(failure, CrossSlot) and len(budget.parts) > 1:
                return await self._in_parts(aio, budget, subjects, call, on_outage, at)
            if mode == RESET:
                raise
            quotas = self.shares.unopened(budget, subjects)
            if quotas or not (server.processes or self.shares.processes):
                await io.blocking(aio, self.shares.open, quotas, server.processes)
            return self.fallback.decide(failure, budget, subjects, call, on_outage)
        except CancelledError as gone:
            await self._take_back(answer_to(gone), budget, subjects, call)
            raise
        if (shown := decision.counter) and shown.rate.period >= DAY:
            self.shares.note(subjects[shown.per], decision)
        return decision

    async def _take_back(self, answer: Any, budget: Budget, subjects: Subjects, call: Call) -> None:
        """The caller has gone while Redis decided, so its work will never run."""
        if call.mode not in (HIT, HOLD, LEASE):
            return
        if isinstance(answer, bytes) and (paid := budget.read(answer, call.mode)):
            await self.refund(True, budget, subjects, call.cost, paid, call.token, paid.granted)
        elif isinstance(answer, Unavailable) and answer.maybe_ran:
            self.debts.add_unanswered(budget, subjects, call.cost)

    async def _in_parts(
        self,
        aio: bool,
        budget: Budget,
        subjects: Subjects,
        call: Call,
        on_outage: str | None,
        at: float | None,
    ) -> Decision:
        """One call for each subject, and all are refunded on a refusal."""
        call = call.unleased()
        mode, cost, token = call.mode, call.cost, call.token
        made: list[Decision] = []

        async def give_back() -> None:
            for part, paid in zip(budget.parts, takewhile(bool, made), strict=False):
                if mode != PEEK:
                    await self.refund(aio, part, subjects, cost, paid, token)

        try:
            for part in budget.parts:
                # After a refusal still ask, since this part may have the longer wait.
                step = call if all(made) else call._replace(mode=PEEK)
                made.append(await self.run(aio, part, subjects, step, on_outage, at))
        except CancelledError:
            if mode in (HIT, HOLD):
                await give_back()
            raise
        if not all(made):
            await give_back()
        return parts.join(budget, call, made)

    def amend(
        self, budget: Budget, subject: str, mode: int, cost: int = 0, times: int = 1, since: int = 0
    ) -> Decision:
        """Bookkeeping: no fallback, and no claim to a share in an outage. Raises Unavailable."""
        call = Call(mode, cost, times, since)
        return self._keep_books(budget, subject, mode, call.pack(clock.supplied))

    def restore(self, budget: Budget, subject: str, held: Restore) -> Decision:
        """For a budget of one counter. Raises Unavailable."""
        return self._keep_books(budget, subject, RESTORE, held.pack(clock.supplied))

    def _keep_books(self, budget: Budget, subject: str, mode: int, call: bytes) -> Decision:
        keys = budget.keys(self.prefix, (subject,))
        return budget.read(self.script(SCRIPT, keys, budget.spec(clock.now()), call), mode)

    def reset(self, budget: Budget, subjects: Subjects) -> None:
        """Forget everything under the budget's keys. Raises Unavailable."""
        self.refusals.forget(subjects)
        self.shares.forget(subjects[budget.first])
        for key in budget.keys(self.prefix, subjects):
            self.command("DEL", key)
            self.local.command("DEL", key)

    def key(self, name: str, tag: str = "rl") -> str:
        """A key for the app's own data. Those with one tag can go to one script."""
        return f"{self.prefix}{{{tag}}}:{name}"

    def command(self, name: str, key: str, *args: Any) -> Any:
        """Run any one-key command on whichever host counts. Raises Unavailable."""
        if self.server is None:
            return self.local.command(name, key, *args)
        return io.run(self.server.call(False, key, pack((name, key, *args))))

    def script(self, source: str, keys: Sequence[str], *args: Any) -> Any:
        """Run any script on whichever host counts. Raises Unavailable."""
        if self.server is None:
            return self.local.script(source, keys, *args)
        command = evalsha(source, keys, *args)
        return io.run(self.server.call(False, keys[0], command, source))

    def _tick(self) -> None:
        assert self.server
        now = time.monotonic()
        if self._decided:
            self._decided, (self._host or self)._last_decided = False, now
        if self.server.down_since:
            self._may_have_lost = True
        if not self._host and (self.server.down_since or now - self._last_beat >= _BEAT_EVERY):
            self._last_beat = now
            self.server.beat(self._name, now - self._last_decided < _IDLE_AFTER)
        self.shares.tick(bool(self.server.down_since), self.processes)
        if self.server.down_since:
            self._tell_of_outage()
        else:
            self.pay_debts()

    def _tell_of_outage(self) -> None:
        """Once for all schemas, unless the public one has no table for the alert."""
        if not self._host:
            with schemas.inside(""):
                redis_failing.send(Store)
        elif not schemas.layout().in_public:
            redis_failing.send(Store)

    def pay_debts(self) -> None:
        for counters, subject, when, units in self.debts.take():
            try:
                self.amend(Budget.alone(*counters), subject, CHARGE, units, 1, when)
            except Unavailable as failure:
                if not failure.maybe_ran:
                    for counter in counters:
                        self.debts.owe(counter, subject, when, units)
            for counter in counters:
                if units < 0 and counter.is_quota:
                    Shares.record.lowered(counter, subject, when)

    def close(self) -> None:
        if self.server:
            self.pay_debts()
        if self.server and not self._host:
            self.server.close()


@functools.lru_cache(maxsize=2048)  # a busy client sends the same bytes again and again
def _command(
    prefix: str, budget: Budget, subjects: Subjects, spec: bytes, call: Call, at: float | None
) -> tuple[str, bytes]:
    """The key that routes it, and the packed command."""
    keys = budget.keys(prefix, subjects)
    return keys[0], evalsha(SCRIPT, keys, spec, call.pack(at))


def _recorded(subjects: Subjects) -> list[str]:
    return [*filter(Shares.record.holds, subjects)]


@runtime.part
def store() -> Store:
    if not schemas.layout().apart:
        return _connect()
    host, schema = _host(), schemas.current()
    prefix = f"{host.prefix}{quote(schema)}:" if schema else host.prefix
    return Store(host.server, prefix, host)


def _connect() -> Store:
    settings = conf()
    if settings.CACHE is None or not settings.ENABLED:
        return Store()
    location = Location.of(settings.CACHE)
    return Store(Server(location, settings.TIMEOUT, settings.CLUSTER), location.prefix)


_host = runtime.shared(_connect)
