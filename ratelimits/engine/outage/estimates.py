"""The estimates that one share holds. A task may settle them in a process that has another."""

from collections import deque
from collections.abc import Iterator

from ratelimits.engine.outage.record import Recorded

MAX_ESTIMATES = 1000


class Estimates:
    """No share has been charged more than all of them together, which the record knows.

    So whatever it holds beyond that is estimates that were settled elsewhere.
    """

    def __init__(self, opened: Recorded, held: int) -> None:
        """`held` is what the share started with."""
        self._ends, self._others = opened.ends, opened.spent - held
        self._made: deque[tuple[float, int]] = deque(maxlen=MAX_ESTIMATES)

    def __bool__(self) -> bool:
        return bool(self._made)

    def add(self, at: float, units: int) -> None:
        self._made.append((at, units))

    def settled(self, recorded: Recorded, held: int) -> Iterator[tuple[float, int]]:
        """The times and units to give back, out of a share that holds this many."""
        if recorded.ends != self._ends:
            self._ends, self._others = recorded.ends, 0
        surplus = held - max(recorded.spent - self._others, 0)
        while surplus > 0 and self._made:
            at, units = self._made.popleft()
            if units > surplus:
                self._made.appendleft((at, units - surplus))
            yield at, min(units, surplus)
            surplus -= units
