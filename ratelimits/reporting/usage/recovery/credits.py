"""Keeping the credits in Redis in step with statements.

Redis draws on them for estimates, and a ledger for final figures, so the two can split the same
use differently between a quota and its credits. The statement goes by the ledger.
"""

import contextlib
from collections.abc import Collection, Mapping

from ratelimits.engine.backends.server import Unavailable
from ratelimits.engine.budget import Budget
from ratelimits.engine.protocol import Restore
from ratelimits.engine.store import store
from ratelimits.models import Quota
from ratelimits.reporting.usage.ledger import Ledger, counter_of, credit_places
from ratelimits.reporting.usage.recovery.checkpoints import Repaired


def realign(
    repairs: Collection[Repaired], reserved: Mapping[str, int], tallied_until: float
) -> None:
    """Take off what Redis has put in the wrong place, or mark its row for the next repair.

    `reserved` has the units of each subject's open estimates.
    """
    raised = {each.row.digest for each in repairs if each.was_short}
    for row, at, used, *_ in repairs:
        counter = counter_of(row.counter)
        if not (counter.credit or counter.credits):
            continue
        most = Ledger.of(row).used(at) + reserved.get(row.subject, 0)
        if used > most and counter.credit:
            row.repair = Quota.Repair.RAISE  # in case it is still in use
            with contextlib.suppress(Unavailable):
                lowered = Restore([(0, most)], idle_since=max(tallied_until * 1000, 1))
                store().restore(Budget.apart(counter), row.subject, lowered)
        elif used > most and raised.intersection(credit_places(counter, row.subject)):
            row.repair = Quota.Repair.REBUILD  # it may hold what its credit has just been given
