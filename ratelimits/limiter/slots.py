"""Concurrency on a key of your choice."""

import json
from typing import Self

from ratelimits.conf import conf
from ratelimits.core.refusals import of_decision
from ratelimits.engine import io
from ratelimits.engine.budget import Budget
from ratelimits.engine.counters import SLOT_LIFETIME, Counter, identify
from ratelimits.engine.decision import Decision
from ratelimits.engine.protocol import RENEW, Call
from ratelimits.engine.rates import Rate, parse_all
from ratelimits.engine.slots import Held, new_token
from ratelimits.engine.store import store
from ratelimits.exceptions import as_exception
from ratelimits.subjects import Kind

_POLL = 0.05


class Slot:
    """Taken by `with` or `async with`, and freed on the way out unless it was handed off."""

    def __init__(self, subject: str, rate: Rate, timeout: float = 0, token: int = 0) -> None:
        self._subjects, self._rate, self._timeout, self._token = (subject,), rate, timeout, token
        self._held: Held | None = None
        self._handed_for = 0.0
        self.decision = Decision(True, rate.amount)

    def __enter__(self) -> Self:
        return io.run(self._take(False))

    async def __aenter__(self) -> Self:
        return await self._take(True)

    def __exit__(self, error: type[BaseException] | None, *_: object) -> None:
        io.run(self._leave(False, error))

    async def __aexit__(self, error: type[BaseException] | None, *_: object) -> None:
        await self._leave(True, error)

    def hand_off(self, lifetime: float = 3600) -> str:
        """Keep the slot after the block, and return a ticket for `limiter.resume` to free it by.

        If nobody does, it lapses after `lifetime` seconds. If the block raises, it is freed.
        """
        if not 1 <= lifetime <= 7 * 86400:
            raise ValueError("A slot's lifetime is from a second to a week.")
        self._handed_for = lifetime
        return json.dumps([self._subjects[0], str(self._rate), self._held and self._held.token])

    def _budget(self, lifetime: float = SLOT_LIFETIME) -> Budget:
        return Budget(identify([Counter(self._rate, lifetime=lifetime)]))

    async def _take(self, aio: bool) -> Self:
        if self._held:
            raise RuntimeError("This slot is in use. Call limiter.slot() for each block.")
        if not conf().ENABLED:
            return self
        budget, token, left = self._budget(), self._token or new_token(), self._timeout
        if self._token:
            renew = Call(RENEW, 0, token=token)
            self.decision = await store().run(aio, budget, self._subjects, renew)
        else:
            while not (decision := await store().hit(aio, budget, self._subjects, 1, token)):
                if left <= 0 or decision.retry_after is None:
                    raise as_exception(of_decision(decision, 1))
                await io.sleep(aio, _POLL)
                left -= _POLL
            self.decision = decision
        self._held = Held(budget, self._subjects, token, self.decision, self)
        return self

    async def _leave(self, aio: bool, error: type[BaseException] | None) -> None:
        held, self._held = self._held, None
        if held and self._handed_for and not error:
            held.disown()
            budget = self._budget(self._handed_for)
            await store().run(aio, budget, self._subjects, Call(RENEW, 0, token=held.token))
        elif held:
            await held.release(aio)


def slot(key: object, rate: str | Rate, timeout: float = 0) -> Slot:
    """One of `rate`'s slots. Entering raises Refused if none is free within `timeout` seconds."""
    (parsed,) = parse_all([rate])
    if parsed.period:
        raise ValueError(f'A slot needs a rate such as "3 concurrent", not "{parsed}".')
    return Slot(Kind.CUSTOM.of(key), parsed, timeout)


def resume(ticket: str) -> Slot:
    """Take over a slot that was handed off, as in `with limiter.resume(ticket): ...`."""
    subject, rate, token = json.loads(ticket)
    return Slot(subject, Rate.parse(rate), token=token or new_token())
