"""Keeping the credits in Redis in step with statements.

Redis draws on them for estimates, and a ledger for final figures, so the two can split the same
use differently between a quota and its credits. The statement goes by the ledger.
"""

import contextlib
from collections.abc import Collection, Mapping

from ratelimits.engine.backends.server import Unavailable
from ratelimits.engine.budget import Budget
from ratelimits.engine.protocol import PEEK, Restore
from ratelimits.engine.store import store
from ratelimits.models import Quota
from ratelimits.reporting.usage import meters
from ratelimits.reporting.usage.ledger import Ledger, counter_of, credit_places, posting
from ratelimits.reporting.usage.recovery.checkpoints import Repaired


def realign(using: str, repairs: Collection[Repaired], reserved: Mapping[str, int]) -> None:
    """Take off what Redis has put in the wrong place, or mark its row for the next repair.

    `reserved` has the units of each subject's open estimates.
    """
    raised = {each.row.digest for each in repairs if each.was_short}
    too_high: list[tuple[Quota, int]] = []
    for row, at, used, *_ in repairs:
        counter, had_refund = counter_of(row.counter), row.reset_token is not None
        if had_refund and (counter.credit or counter.credits):
            most = Ledger.of(row).used(at) + reserved.get(row.subject, 0)
            if used > most and counter.credit:
                row.repair = Quota.Repair.RAISE  # until it can be lowered
                too_high.append((row, most))
            elif used > most and raised.intersection(credit_places(row)):
                row.repair = Quota.Repair.REBUILD  # it may hold what its credit has just been given
    if too_high:
        with contextlib.suppress(Unavailable):
            _lower(using, too_high, reserved)


def _lower(using: str, credits: Collection[tuple[Quota, int]], reserved: Mapping[str, int]) -> None:
    """Only those whose every draw has been tallied, however slow the call."""
    stored = posting.rows_of(using, {row.subject for row, _ in credits})
    idle_since = max(meters.complete_until().timestamp() * 1000, 1)
    for row, most in credits:
        who = row.subject
        quotas = (q for q in stored[who] if row.digest in credit_places(q))
        if not any(_is_ahead(quota, reserved.get(who, 0)) for quota in quotas):
            lowered = Restore([(0, most)], lower_if_idle_since=idle_since)
            store().restore(Budget.apart(counter_of(row.counter)), who, lowered)


def _is_ahead(quota: Quota, reserved: int) -> bool:
    """Whether Redis has use that the ledger lacks, and so was right to draw on credits sooner."""
    ledger = Ledger.of(quota)
    seen = store().amend(Budget.apart(ledger.in_redis), quota.subject, PEEK)
    return seen.readings[0].used > ledger.used(seen.at) + reserved
