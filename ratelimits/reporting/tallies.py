"""Counting what was served. A request appends one tuple; a thread adds them up and sends them."""

from collections import deque
from collections.abc import Iterable

from ratelimits.engine.counters import Counter
from ratelimits.policy.callers import Caller
from ratelimits.policy.terms import Terms
from ratelimits.process import Every, per_process

ALLOWED, SHADOW, OVERLOADED = "", "shadow", "overloaded"

# When (Unix ms), who, the endpoint's label, the terms, their subjects, the outcome (ALLOWED or a
# refusal's code), the counter that refused, units charged, whether the answer was a 5xx, seconds
# to answer, seconds to decide. A SHADOW event comes beside its request's own.
Event = tuple[
    float, Caller, str, Terms | None, tuple[str, ...], str, Counter | None, int, bool, float, float
]


class Tallies:
    def __init__(self) -> None:
        self.events: deque[Event] = deque(maxlen=200_000)
        self._pulse = Every(0.05, self.flush)

    def charged(self, counters: Iterable[tuple[Counter, str]]) -> None:
        """Note (counter, subject) pairs that were charged outside a request's own decision."""

    def flush(self) -> None:
        self.events.clear()

    def close(self) -> None:
        self._pulse.stop()
        self.flush()


tallies = per_process(Tallies)
