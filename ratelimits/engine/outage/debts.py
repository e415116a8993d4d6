"""What Redis has missed, and is to be told when it is back."""

import threading
from collections import defaultdict
from typing import NamedTuple

from ratelimits.engine.budget import Budget, Subjects
from ratelimits.engine.counters import COST, REQUESTS, Counter
from ratelimits.engine.outage.shares import Shares
from ratelimits.engine.protocol import CHARGE, Call
from ratelimits.engine.rates import DAY

MAX_DEBTS = 100_000
QUARTER_HOUR = 900  # every calendar window, in any time zone, starts on one


class Debt(NamedTuple):
    counters: list[Counter]
    subject: str
    when: int  # the Unix millisecond at which its units were spent, or 0 if that is not known
    units: int  # below zero for a refund


class Debts:
    """What an outage served that quotas have not seen, and the refunds that Redis has missed."""

    def __init__(self) -> None:
        self._owed: dict[tuple[Counter, str, int], int] = {}
        self._lock = threading.Lock()

    def add(
        self, budget: Budget, subjects: Subjects, cost: int, times: int, at: float, recorded: bool
    ) -> None:
        """Of a call decided without Redis. If `recorded` as owed, the record pays where it can."""
        quarter = QUARTER_HOUR * 1000
        ends = int(at // quarter + 1) * quarter - 1000  # so that none frees early
        for counter in budget.quotas.counters:
            subject = subjects[counter.per]
            held = Shares.record.holds(subject)
            if not (recorded and held):
                when = int(at) if held and times < 0 else ends
                self.owe(counter, subject, when, _units(counter, cost) * times)

    def add_refund(self, budget: Budget, subjects: Subjects, call: Call) -> None:
        """Of what Redis was paid. Slots lapse by themselves."""
        paid = budget.quotas if call.quotas_only else budget
        for counter in (counter for counter in paid.counters if counter.rate.period):
            units = _units(counter, call.cost) * call.times
            self.owe(counter, subjects[counter.per], int(call.since), units)

    def add_unanswered(self, budget: Budget, subjects: Subjects, cost: int) -> None:
        """Take back a charge that timed out, and that Redis may make when it wakes."""
        short = Budget(c.apart() for c in budget.counters if c.rate.period < DAY)
        self.add_refund(short, subjects, Call(CHARGE, cost, -1))
        # The record puts quotas right, with those that the short limits have replaced.
        Shares.record.doubt([(c, subjects[c.per]) for c in budget.counters if c.rate.period])

    def owe(self, counter: Counter, subject: str, when: int, units: int) -> None:
        key = (counter, subject, when)
        with self._lock:
            if units and (key in self._owed or len(self._owed) < MAX_DEBTS):
                self._owed[key] = self._owed.get(key, 0) + units

    def take(self) -> list[Debt]:
        """Those of one family come together, as only all of it can tell the limits it replaced."""
        with self._lock:
            owed, self._owed = self._owed, {}
        alike: dict[object, list[Debt]] = defaultdict(list)
        for (counter, subject, when), units in owed.items():
            family = counter.group, counter.family, counter.family_size
            debts = alike[family, subject, when, units]
            ids = {other.id for other in debts[-1].counters} if debts else set()
            if not ids or counter.id in ids or len(ids) == counter.family_size:
                debts.append(Debt([], subject, when, units))
            debts[-1].counters.append(counter)
        return [debt for debts in alike.values() for debt in debts if debt.units]


def _units(counter: Counter, cost: int) -> int:
    return {COST: cost, REQUESTS: 1}.get(counter.meter, 0)
