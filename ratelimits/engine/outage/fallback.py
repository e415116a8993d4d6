"""Deciding a call that Redis could not."""

from ratelimits.conf import conf
from ratelimits.engine import clock
from ratelimits.engine.backends.local import Local
from ratelimits.engine.backends.server import Server, Unavailable
from ratelimits.engine.budget import Budget, Subjects
from ratelimits.engine.decision import Decision
from ratelimits.engine.outage.debts import Debts
from ratelimits.engine.outage.shares import Shares, share
from ratelimits.engine.protocol import CHARGE, HIT, HOLD, LEASE, Call
from ratelimits.engine.refusals import Refusals
from ratelimits.engine.scripts import SCRIPT


class Fallback:
    def __init__(
        self, server: Server | None, local: Local, prefix: str, refusals: Refusals
    ) -> None:
        self._server, self._local, self._prefix, self._refusals = server, local, prefix, refusals
        self.shares = Shares(local, prefix, refusals)
        self.debts = Debts()

    @property
    def processes(self) -> int:
        """How many were deciding lately; 1 if nothing has said."""
        return (self._server and self._server.processes) or self.shares.processes or 1

    def decide(
        self,
        failure: Unavailable,
        budget: Budget,
        subjects: Subjects,
        call: Call,
        on_outage: str | None,
    ) -> Decision:
        sent, call = call, call.unleased()
        asks, on_outage = call.mode in (HIT, HOLD), on_outage or conf().ON_OUTAGE
        if asks and on_outage != "local":
            allowed = on_outage == "allow" or all(c.shadow for c in budget.counters)
            wait = None if allowed else 1.0
            decision = Decision(allowed, 0, wait, at=clock.now() * 1000, degraded=True)
        elif asks and (known := self._refusals.standing(budget, subjects, call.cost)) is not None:
            decision, known.degraded = known, True
        elif call.times < 0:  # of what Redis was paid, only a quota's share knows
            timed = budget.only(lambda counter: counter.rate.period)
            decision = self._locally(timed, subjects, call._replace(quotas_only=True))
            self.shares.note_refund(budget, subjects)
        else:
            decision = self._locally(budget, subjects, call)
        if asks and failure.maybe_ran and (sent.mode == LEASE or not decision.allowed):
            self.debts.add_unanswered(budget, subjects, call.cost)
        elif decision.allowed and (asks or call.mode == CHARGE) and not failure.maybe_ran:
            decision.owed = call.times > 0
            if decision.owed:
                self.debts.add(budget, subjects, call.cost, call.times, decision.at, recorded=True)
            else:
                self.debts.add_refund(budget, subjects, call)
        elif decision.allowed and call.mode in (HIT, HOLD, CHARGE) and call.times > 0:
            # Whether Redis has run it, no raise can tell behind a hold.
            Shares.record.doubt([(c, subjects[c.per]) for c in budget.quotas.counters])
        return decision

    def refund(self, budget: Budget, subjects: Subjects, call: Call, owed: bool) -> None:
        """Of a call that was itself decided here. `owed` is from its Decision."""
        self.debts.add(budget, subjects, call.cost, call.times, call.since, recorded=owed)
        self._locally(budget, subjects, call)

    def free_share(self, budget: Budget, subjects: Subjects, cost: int, paid_at: float) -> None:
        """Of a charge from an outage that Redis has refunded. The next outage may use its share."""
        if budget.counters:
            self._locally(budget, subjects, Call(CHARGE, cost, -1, paid_at))

    def _locally(self, budget: Budget, subjects: Subjects, call: Call) -> Decision:
        spec = share(budget, self.processes, call.cost).spec(clock.now())
        reply = self._local.script(SCRIPT, budget.keys(self._prefix, subjects), spec, call.pack())
        decision = budget.read(reply, call.mode)
        decision.degraded, decision.withheld = True, 0  # that is of the share
        return decision
