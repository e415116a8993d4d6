"""Which open reservations a repair gives to Redis.

Only those that it may have lost. Any other may just have been settled, and would come back.
"""

from collections.abc import Collection
from typing import NamedTuple

from ratelimits.models import Hold
from ratelimits.reporting.usage.ledger import holds
from ratelimits.reporting.usage.recovery import checkpoints

_RESTORED_WITHIN = 4000  # milliseconds; a restore could swallow an estimate that is made meanwhile


class Exposed(NamedTuple):
    to_raise: list[Hold]
    unplaced: list[Hold]  # of those: Redis has lost data, or been restored, since it was given them


def exposed(using: str, held: Collection[Hold], lost_at: float) -> Exposed:
    """Those from around the last loss, until their subject's checkpoint can account for them."""
    places = {hold: holds.place_of(hold) for hold in held if hold.at <= lost_at + _RESTORED_WITHIN}
    points = checkpoints.of(using, places.values())
    unplaced, subjects = [], set[str]()
    for hold, digest in places.items():
        point = points.get(digest)
        if hold.placed <= lost_at or (point and hold.placed < point.restored_at):
            unplaced.append(hold)
            subjects.add(hold.subject)
        elif point and point.read_at > checkpoints.settled_by():
            subjects.add(hold.subject)
    return Exposed([hold for hold in places if hold.subject in subjects], unplaced)
