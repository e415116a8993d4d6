"""The values that go into `decide` and `settle`, and come out of them."""

from collections.abc import Mapping
from enum import Enum, auto
from types import MappingProxyType
from typing import NamedTuple

from ratelimits.core.addresses import UNKNOWN, Address
from ratelimits.core.mirrors import Mirror
from ratelimits.core.refusals import Refusal
from ratelimits.core.routes import Route
from ratelimits.engine.budget import Subjects
from ratelimits.engine.decision import Decision
from ratelimits.engine.slots import Held
from ratelimits.policy.callers import Caller
from ratelimits.policy.limits import EffectiveLimits
from ratelimits.subjects import Subject


class Origin(NamedTuple):
    """What only an adapter can know of a call. Rules, shedding and a few limits need it."""

    address: Address = UNKNOWN
    user_agent: str = ""
    queued_ms: float = 0.0  # how long it waited for a worker, by a trusted proxy's word
    # Whom the limits count that go by the call's content, such as those per account named.
    named: Mapping[object, Subject] = MappingProxyType({})
    mirrors: tuple[Mirror, ...] = ()  # the address's, and those of `named`


NO_ORIGIN = Origin()


class Lifeline:
    """Exists as long as an admission does, so that one which is dropped unsettled still frees its
    concurrency slot, and stops counting as load or as under way."""


class Admission(NamedTuple):
    """The answer to one call. Give it to `settle` exactly once, whether it was refused or not."""

    route: Route
    caller: Caller | None = None  # None where nothing applies, so that nobody was identified
    limits: EffectiveLimits | None = None
    cost: int = 0
    refusal: Refusal | None = None
    decision: Decision | None = None  # of the limits, if they were asked
    subjects: Subjects = ()  # whom they were asked about
    slot: Held | None = None
    lifeline: Lifeline | None = None
    started: float = 0.0  # by time.monotonic()
    deciding: float = 0.0  # seconds


class Outcome(Enum):
    """How a call that was admitted ended."""

    SUCCEEDED = auto()
    FAILED = auto()  # through the caller's fault, as with a 4xx
    CRASHED = auto()  # through the site's, as with a 5xx or an exception
    HUNG_UP = auto()  # the caller left, but the work ran
    REFUSED_LATER = auto()  # by another limit, so the work did not run
