"""Waiting: for a slot, for a turn, and how long a refused caller must stay away."""

import functools
import math
import threading
import weakref
from asyncio import CancelledError
from dataclasses import replace
from typing import NamedTuple

from ratelimits import runtime
from ratelimits.conf import conf
from ratelimits.core import refunds
from ratelimits.core.admission import Lifeline
from ratelimits.core.routes import Route
from ratelimits.engine import clock, io
from ratelimits.engine.budget import Budget, Subjects
from ratelimits.engine.counters import COST, REQUESTS, Counter, identify
from ratelimits.engine.decision import Decision, Refunded
from ratelimits.engine.protocol import HIT, HOLD, PEEK, Call
from ratelimits.engine.rates import Algorithm, Rate
from ratelimits.engine.slots import Held, new_token
from ratelimits.engine.store import store
from ratelimits.policy.callers import Caller
from ratelimits.policy.limits import EffectiveLimits, plan_of
from ratelimits.reporting.usage.slow_calls import PaidCall
from ratelimits.reporting.usage.tallies import tallies

ASYNC_HELD = 100
_POLL = 0.05
_MAX_RETRY_TIMES = 1000


@runtime.shared
def _workers() -> weakref.WeakSet[threading.Thread]:
    """The threads that have served calls which could be held."""
    return weakref.WeakSet()


@functools.cache
def _waiting_room(size: int) -> Budget:
    return Budget(identify([Counter(Rate(size, 0, Algorithm.CONCURRENCY), group=":held")]))


class Turn(NamedTuple):
    """One call's turn at a budget that has concurrency slots or allows delays."""

    caller: Caller
    limits: EffectiveLimits
    subjects: Subjects
    cost: int
    route: Route
    lifeline: Lifeline

    @property
    def budget(self) -> Budget:
        return self.limits.budget

    async def take(self, aio: bool) -> tuple[Decision, Held | None]:
        _workers().add(threading.current_thread())
        token = new_token() if self.budget.has_slots else 0
        try:
            decision = await store().hit(
                aio, self.budget, self.subjects, self.cost, token, self.route.on_outage
            )
            if decision.max_wait:
                decision = await self._hold(aio, token, decision)
        except BaseException:  # the caller has gone, and Redis may have given it the slot
            if slot := self._slot(token, Decision(True)):
                slot.abandon()
            raise
        return decision, self._slot(token, decision)

    def _slot(self, token: int, decision: Decision) -> Held | None:
        if not (token and decision.allowed):
            return None
        return Held(self.budget, self.subjects, token, decision, self.lifeline)

    async def _hold(self, aio: bool, token: int, refused: Decision) -> Decision:
        """Hold a call that a limit with a `max_delay` refused, if the caller has room to wait.

        A held call keeps a sync worker busy, so one caller gets half of the workers seen so far.
        """
        half = max(store().processes * len(_workers()) // 2, 1)
        room = _waiting_room(conf().MAX_HELD or (ASYNC_HELD if aio else half))
        who, place = (self.caller.subject,), new_token()
        entered = await store().hit(aio, room, who, 1, place, "local")
        if not entered:
            return refused
        seat, decision = Held(room, who, place, entered, self.lifeline), refused
        try:
            decision = await self._ask(aio, token, refused.max_wait)
            if decision.allowed:
                self._slot(token, decision)  # so that it is renewed meanwhile
                await self._sleep(aio, decision)
            await seat.release(aio)
        except CancelledError:
            if decision.allowed:  # it has paid for a turn that it will not take
                await self._give_back(aio, self._call(decision), token)
            raise
        finally:
            seat.abandon()
        return decision

    def _call(self, paid: Decision) -> PaidCall:
        return PaidCall(self.caller, self.limits, self.subjects, self.cost, paid)

    async def _sleep(self, aio: bool, paid: Decision) -> None:
        if paid.delay and self.budget.quotas.counters:
            tallies().slow_calls.begin(self.lifeline, self._call(paid))
        await io.sleep(aio, paid.delay)

    async def _give_back(self, aio: bool, call: PaidCall, token: int) -> None:
        meters, back = (COST, REQUESTS), Refunded()
        try:
            back = await refunds.of_call(aio, call, self.lifeline, meters, self.route.planned)
            if slot := self._slot(token, call.paid):
                await slot.release(aio)
        finally:
            was_held = tallies().slow_calls.end(self.lifeline)
            tallies().charges.extend(call.final_charges(was_held, meters, back))

    async def _ask(self, aio: bool, token: int, left: float) -> Decision:
        on_outage = self.route.on_outage
        mode = HOLD  # a bucket books a turn. Other limits are asked again when they have room.
        while True:
            call = Call(mode, self.cost, token=token)
            decision = await store().run(aio, self.budget, self.subjects, call, on_outage)
            wants_slot = decision.counter and not decision.counter.rate.period
            pause = _POLL if wants_slot else decision.retry_after or 0
            if decision.allowed or not decision.max_wait or pause > left:
                return decision
            await io.sleep(aio, pause)
            mode, left = HIT, left - pause


@runtime.part
def _retry_times() -> dict[object, tuple[float, float]]:
    """For each refused call: until when its answer is reused, and the time that it may retry at."""
    return {}


async def across_overrides(
    aio: bool, caller: Caller, route: Route, subjects: Subjects, cost: int, refused: Decision
) -> Decision:
    """Where an override or a plan starts or ends before the retry, the limits then decide."""
    account, wait = caller.account, refused.retry_after
    if not (wait and account and account.variant and (edges := account.edges())):
        return refused
    now, call, known = clock.now(), (route, account, subjects, cost), _retry_times()
    reused_until, retry_at = known.get(call, (0, 0))
    if now < min(reused_until, retry_at):  # a flood must not cost Redis a call each
        return replace(refused, retry_after=retry_at - now)
    for edge in (edge for edge in edges if edge > now):
        if edge > now + math.ceil(wait):
            break
        edge = math.ceil(edge * 1000) / 1000
        limits = route.limits_under(plan_of(route.snapshot, caller, edge), caller.variant(edge))
        # Another plan may count others. In an outage, asking would open its shares too soon.
        if refused.degraded or limits.pers != route.limits_for(caller).pers:
            return replace(refused, retry_after=edge - now)
        then = await store().run(aio, limits.budget, subjects, Call(PEEK, cost), at=edge)
        if then.allowed or then.retry_after:
            wait = edge - now + (then.retry_after or 0)
        if len(known) >= _MAX_RETRY_TIMES:
            known.clear()
        known[call] = (now + 1, now + wait)
    return replace(refused, retry_after=wait)
