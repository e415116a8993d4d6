"""Meters: charging a caller for what is known only after the work."""

import contextlib
import difflib
import hashlib
import json
import logging
import re
import reprlib
from collections.abc import Sequence
from typing import Any, NamedTuple, Self

from ratelimits import schemas
from ratelimits.conf import conf
from ratelimits.engine import clock, io
from ratelimits.engine.budget import Budget, Subjects, budget_of
from ratelimits.engine.counters import Counter, identify
from ratelimits.engine.decision import Decision
from ratelimits.engine.protocol import CHARGE, Call
from ratelimits.engine.rates import Rate
from ratelimits.engine.store import store
from ratelimits.http.admit import limits_of
from ratelimits.models import Account
from ratelimits.policy import live
from ratelimits.policy.accounts import account_caller, account_counters, with_todays_counters
from ratelimits.policy.cache import SQLUnavailable
from ratelimits.policy.callers import Caller
from ratelimits.policy.limits import EffectiveLimits, plan_of
from ratelimits.policy.snapshot import Snapshot
from ratelimits.reporting.notices import notices
from ratelimits.reporting.usage.batches import Amounts, Charge, Estimate
from ratelimits.reporting.usage.tallies import tallies
from ratelimits.reporting.usage.upserts import storable
from ratelimits.subjects import Kind, Subject

logger = logging.getLogger("ratelimits")
MAX_LABEL = 100  # characters; a longer one is cut
_METER = re.compile(r"[a-z][a-z0-9_-]{0,39}")
_ONCE = Budget(identify([Counter(Rate.parse("1/6h"))]))


def read_ticket(text: str) -> dict[str, Any]:
    """Empty if the text is no ticket."""
    with contextlib.suppress(TypeError, ValueError):
        if isinstance(ticket := json.loads(text), dict) and "on" in ticket:
            return ticket
    return {}


class Payer(NamedTuple):
    """Whom units are charged to."""

    counted: Sequence[tuple[Counter, str]]  # each counter with its subject
    subject: str | None = None  # for history; None while limits are off
    plan: str = ""
    schema: str | None = None  # where it was named. The first release's tickets do not say.

    @classmethod
    async def of(cls, aio: bool, who: Any) -> Self:
        if not conf().ENABLED:
            return cls([])
        if isinstance(who, str) and (ticket := read_ticket(who)):
            return await io.blocking(aio, cls.load(ticket).on_todays_terms)
        if isinstance(who, Account):
            return await io.blocking(aio, cls._of_account, who)
        if not hasattr(who, "META"):
            raise TypeError(f"Give a request, a ticket or an Account, not {reprlib.repr(who)}.")
        return cls.under(*await limits_of(aio, who))

    @classmethod
    def under(cls, caller: Caller, limits: EffectiveLimits, subjects: Subjects) -> Self:
        counted = [(c, subjects[c.per]) for c in limits.budget.counters] if subjects else []
        return cls(counted, caller.subject, limits.plan.slug if limits.plan else "", schemas.home())

    @classmethod
    def _of_account(cls, account: Account) -> Self:
        caller = account.pk and account_caller(account.pk)
        if not caller:
            raise Account.DoesNotExist(f"The account {account.slug!r} is not in the database.")
        plan = plan_of(live.policy().current(), caller)
        return cls(
            account_counters(account.pk), caller.subject, plan.slug if plan else "", schemas.home()
        )

    @classmethod
    def load(cls, ticket: dict[str, Any]) -> Self:
        counted = [(Counter.load(counter), subject) for counter, subject in ticket["on"]]
        # The first release's tickets name only the subjects of their counters.
        callers = (s for _, s in counted if not (Kind.KEY.holds(s) or Kind.EVERYONE.holds(s)))
        return cls(counted, *ticket.get("who", [next(callers, None)]))

    @property
    def has_quota(self) -> bool:
        return any(counter.is_quota for counter, _ in self.counted)

    def on_todays_terms(self) -> Self:
        """With the plan and credits that its account has now, which a ticket may be older than."""
        if not (self.subject and Kind.ACCOUNT.holds(self.subject)):
            return self
        with schemas.inside(self.schema), contextlib.suppress(SQLUnavailable, Account.DoesNotExist):
            today = self._of_account(Account(pk=int(Subject(self.subject).id)))
            counted = with_todays_counters(self.counted, self.subject, today.counted)
            return self._replace(counted=counted, plan=today.plan)
        return self

    def tally(self, charge: Charge) -> None:
        with schemas.inside(self.schema):
            tallies().charges.append(charge)

    def dump(self, **more: Any) -> str:
        on = [(counter.dump(), subject) for counter, subject in self.counted if counter.rate.period]
        return json.dumps({"on": on, "who": self[1:], **more})


class Metering(NamedTuple):
    """One payer's use of one meter and label. Only the meter's own counters are in `payer`."""

    payer: Payer
    meter: str
    label: str

    @classmethod
    async def of(cls, aio: bool, who: Any, meter: str, label: str | None) -> Self:
        name = meter.strip().lower() if isinstance(meter, str) else ""
        if not _METER.fullmatch(name):
            raise ValueError(f"A meter's name is up to 40 letters, digits, - and _, not {meter!r}.")
        if not isinstance(label, str | None):
            raise ValueError(f"A label is text, not {label!r}.")
        payer, text = await Payer.of(aio, who), storable((label or "").strip(), MAX_LABEL)
        counted = [pair for pair in payer.counted if pair[0].takes(name, text)]
        if payer.subject and not counted and notices().first(("meter", name)):
            _warn_of_slip(name, (await live.current(aio))[1])
        return cls(payer._replace(counted=counted), name, text)

    def budget(self) -> tuple[Budget, Subjects]:
        return budget_of(self.payer.counted)

    async def add(self, aio: bool, units: int) -> Decision:
        """Charge the limits, whether it fits or not."""
        if not self.payer.counted:
            return Decision(True, at=clock.now() * 1000)
        with schemas.inside(self.payer.schema):
            return await store().run(aio, *self.budget(), Call(CHARGE, units))

    async def is_first(self, aio: bool, key: str) -> bool:
        """As far as Redis remembers. SQL has the last word, and puts the limits right."""
        if not (key and self.payer.counted):
            return True
        with schemas.inside(self.payer.schema):
            return bool(await store().hit(aio, _ONCE, (Kind.RESERVATION.of(key),), 1, 0, "local"))

    def tally(
        self,
        amounts: Amounts,
        key: str = "",
        in_redis: bool = True,
        owed: bool = False,
        estimate: Estimate | None = None,
        extra: Charge | None = None,
    ) -> None:
        counted, subject, plan, _ = self.payer
        usage = None if subject is None else (subject, plan, self.meter, self.label)
        if usage or counted:
            self.payer.tally(Charge(counted, amounts, usage, key, in_redis, owed, estimate, extra))


def _warn_of_slip(meter: str, snapshot: Snapshot) -> None:
    """A meter needs no limit, but one that is nearly a limit's is likely to be mistyped."""
    limited = {limit.meter for limit in snapshot.rows.limits}
    if meter not in limited and (close := difflib.get_close_matches(meter, limited, 1, 0.8)):
        logger.warning("No limit has the meter %r. Did you mean %r?", meter, close[0])


async def charge_to(
    aio: bool, who: Any, units: int, meter: str, label: str | None, idempotency_key: object
) -> Decision:
    """`who` is a request, a ticket or an Account."""
    if idempotency_key == "":
        raise ValueError("An idempotency key cannot be empty. Give None for no key.")
    metering, key = await Metering.of(aio, who, meter, label), ""
    if idempotency_key is not None:
        named = ascii((metering.payer.subject, *metering[1:], str(idempotency_key)))
        key = hashlib.sha256(named.encode()).hexdigest()[:32]
    first, decision = False, Decision(True, at=clock.now() * 1000)
    try:
        first = await metering.is_first(aio, key)
        decision = await metering.add(aio, units if first else 0)
    finally:  # a client that hangs up meanwhile has still used them
        if units:
            metering.tally([(decision.at, units)], key, first, first and decision.owed)
    return decision
