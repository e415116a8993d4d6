"""Concurrency slots that this process holds: renewed while in use, and freed however work ends."""

import secrets
import time
import weakref

from ratelimits import runtime
from ratelimits.engine import io
from ratelimits.engine.budget import Budget, Subjects
from ratelimits.engine.decision import Decision
from ratelimits.engine.protocol import CHARGE, RENEW, Call
from ratelimits.engine.store import store

_MAX_UNFREED = 1000  # the first of an outage are the ones that Redis knows of
_FREE_AGAIN_EVERY = 0.5


def new_token() -> int:
    return 1 + secrets.randbits(51)


class Held:
    """The slots that one decision took, kept for as long as `owner` exists."""

    def __init__(
        self, budget: Budget, subjects: Subjects, token: int, paid: Decision, owner: object
    ) -> None:
        self.budget, self.subjects, self.token, self.paid = budget.slots, subjects, token, paid
        self.owner = weakref.ref(owner)
        self.abandoned = False
        self.renewed = time.monotonic()
        keeper().held[token] = self

    async def release(self, aio: bool) -> None:
        if not self.disown():
            return
        freed = False
        try:
            back = await store().refund(aio, self.budget, self.subjects, 0, self.paid, self.token)
            freed = bool(back.at)
        finally:  # cancelled, or Redis failed: the client must not wait for the slot to lapse
            if not freed and len(keeper().unfreed) < _MAX_UNFREED:
                keeper().unfreed.append(self)

    def keep_for(self, owner: object) -> None:
        self.owner = weakref.ref(owner)

    def abandon(self) -> None:
        """Release within a moment, for callers that can neither block nor await."""
        self.abandoned = True

    def disown(self) -> bool:
        """Stop renewing, and leave the slots taken. True the first time."""
        return keeper().held.pop(self.token, None) is not None


class Keeper:
    def __init__(self) -> None:
        store()  # built first, so closed last
        self.held: dict[int, Held] = {}
        self.unfreed: list[Held] = []
        self._tried = float("-inf")
        runtime.every(0.05, self.tend)

    def tend(self) -> bool:
        """Whether any slot is still held."""
        now = time.monotonic()
        for held in list(self.held.values()):
            if held.abandoned or held.owner() is None:
                io.run(held.release(False))
            elif now - held.renewed >= held.budget.slot_lifetime / 3:
                held.renewed = now
                renew = Call(RENEW, 0, token=held.token)
                io.run(store().run(False, held.budget, held.subjects, renew))
        if self.unfreed and now - self._tried >= _FREE_AGAIN_EVERY:
            self._tried = now
            self._free_again()
        return bool(self.held)

    def _free_again(self) -> None:
        counting = store()
        while self.unfreed and not counting.is_down:
            held = self.unfreed.pop()
            free = Call(CHARGE, 0, times=-1, token=held.token)
            if io.run(counting.run(False, held.budget, held.subjects, free)).degraded:
                self.unfreed.append(held)
                return

    def close(self) -> None:
        for held in list(self.held.values()):
            io.run(held.release(False))
        self._free_again()


keeper = runtime.part(Keeper)
