"""On Cluster each subject has its own slot, so a call is made in parts, with one answer."""

from collections.abc import Sequence
from dataclasses import replace

from ratelimits.engine.budget import Budget
from ratelimits.engine.decision import Decision, Refunded
from ratelimits.engine.protocol import PEEK, Call


def join(budget: Budget, call: Call, made: Sequence[Decision]) -> Decision:
    """`made` has the decision of each of the budget's parts."""
    mode, cost = call.mode, call.cost
    if refused := [decision for decision in made if not decision]:
        whole = max(refused, key=lambda d: d.retry_after or float("inf"))
        whole.max_wait = min(decision.max_wait for decision in refused)
    else:
        whole = replace(min(made, key=lambda d: d.calls_left(cost)))
        whole.parts = {part.first: d for part, d in zip(budget.parts, made, strict=True)}
        # No part was charged later, and a ticket names its estimate by this time too.
        latest = max(decision.at for decision in made)
        whole.reset_after = max(whole.reset_after - (latest - whole.at) / 1000, 0)
        whole.at = latest
        whole.delay = max(decision.delay for decision in made)
    whole.shadowed = [counter for decision in made for counter in decision.shadowed]
    whole.readings = [r for decision in made for r in decision.readings if mode == PEEK]
    answers = made if whole.allowed or mode == PEEK else refused
    whole.splits = [split for decision in answers for split in decision.splits]
    whole.credits = [credit for decision in answers for credit in decision.credits]
    whole.kept = [units for decision in made for units in decision.kept]
    whole.degraded = any(decision.degraded for decision in made)
    whole.owed = all(decision.owed for decision in made)
    return whole


def join_refunds(done: Sequence[Refunded], paid_at: float) -> Refunded:
    at = min((back.at for back in done), default=paid_at)
    return Refunded(at, [units for back in done for units in back.kept])
