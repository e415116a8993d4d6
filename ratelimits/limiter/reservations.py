"""Reservations: charging an estimate before the work, and the real figure after it."""

import reprlib
import secrets
from dataclasses import replace
from typing import Any, Self

from ratelimits import schemas
from ratelimits.conf import conf
from ratelimits.core import refunds
from ratelimits.core.refusals import of_decision
from ratelimits.engine import clock, io
from ratelimits.engine.counters import COST
from ratelimits.engine.decision import Decision, Refunded
from ratelimits.engine.store import store
from ratelimits.exceptions import as_exception
from ratelimits.http.admissions import django_request, under_way
from ratelimits.http.meters import Metering, Payer, read_ticket
from ratelimits.limiter.rates import check_units
from ratelimits.models import Account
from ratelimits.reporting.usage.batches import Charge, Estimate
from ratelimits.reporting.usage.slow_calls import SLOW_AFTER, is_still_owed
from ratelimits.reporting.usage.tallies import tallies


class Reservation:
    """An estimate that the limits hold. `settle` replaces it with the real figure, once.

    It comes back when its `with` block, request or process ends, unless a task has its ticket.
    """

    def __init__(self, metering: Metering, units: int, decision: Decision, name: str = "") -> None:
        self._metering, self._units, self.decision = metering, units, decision
        self._in_force = metering
        self._today = metering.payer.counted  # its payer's counters, after any edits
        self._name = name  # it has one once a task may settle it
        self._settled = False

    @property
    def ticket(self) -> str:
        """For `limiter.settle` in a task."""
        if self._units and not self._name:  # it may now outlive this process
            self._metering.tally([], estimate=self._estimate.unclaim())
        self._name, paid = self._name or secrets.token_hex(8), self.decision
        each = [(per, d.at, d.degraded) for per, d in (paid.parts or {0: paid}).items()]
        payer, meter, label = self._metering
        held = {"paid": [self._units, self._name, each], "owed": paid.owed}
        return payer.dump(**held, meter=meter, label=label)

    @property
    def _estimate(self) -> Estimate:
        made = Estimate.begin(self._metering.payer.counted, self.decision, self._units)
        return made._replace(claimed=0) if self._name else made

    def settle(self, units: int) -> None:
        io.run(self._settle(False, units))

    async def asettle(self, units: int) -> None:
        await self._settle(True, units)

    async def _settle(self, aio: bool, units: int) -> None:
        check_units(units)
        again, self._settled = self._settled, True
        if not again:
            await self._end(aio, units)

    async def release(self, aio: bool) -> None:
        """Give the estimate back. A later `settle` then charges its whole figure."""
        if not (self._settled or self._name) and self._units:
            await self._end(aio, 0)

    async def _end(self, aio: bool, units: int) -> None:
        """What the estimate covered counts when it was reserved, and the rest from now."""
        estimate, held, self._units = self._estimate, self._units, 0
        covered, now = min(units, held), clock.now() * 1000
        more, first, back = Decision(True, at=now), False, Refunded()
        owed = self.decision.owed and self._is_still_owed()
        try:
            if units != held and (self._name or now - self.decision.at >= SLOW_AFTER * 1000):
                await self._follow_edits(aio)
            first = await self._metering.is_first(aio, self._name)
            if covered == held:
                back = Refunded(now)
            elif first:
                back = await self._give_back(aio, held - units, owed)
            if first and units > held:
                more = await self._in_force.add(aio, units - held)
        finally:  # a client that hangs up meanwhile has still used them
            ended = estimate.end(held - covered, back, owed)
            # A quota bills the rest on its own terms, and hands it on to any that has replaced it.
            billed = self._metering if self._metering.payer.has_quota else self._in_force
            rest, since = None, ended.at if billed is self._metering else 0
            if units > held:
                amounts = [(more.at, units - held)]
                rest = Charge(billed.payer.counted, amounts, owed=more.owed, reserved_at=since)
            if rest and billed != self._in_force:  # or SQL would go on with the old terms
                self._in_force.payer.tally(Charge(self._in_force.payer.counted, [(more.at, 0)]))
            self._tally(covered, first, ended, rest)

    def _tally(self, covered: int, in_redis: bool, ended: Estimate, extra: Charge | None) -> None:
        estimate = ended if ended.units else None
        self._metering.tally(
            [(ended.at, covered)], self._name, in_redis, ended.owed, estimate, extra
        )

    def _is_still_owed(self) -> bool:
        with schemas.inside(self._metering.payer.schema):
            return is_still_owed(self.decision)

    async def _follow_edits(self, aio: bool) -> None:
        """It may have outlived the limits that took its estimate."""
        held = self._metering
        today = await io.blocking(aio, held.payer.on_todays_terms)
        self._metering = held = held._replace(payer=_on_calendar_of(today, held.payer))
        self._today = [pair for pair in today.counted if pair[0].takes(held.meter, held.label)]
        in_force = refunds.limits_in_force(held.payer.counted, self._today)
        self._in_force = held._replace(payer=held.payer._replace(counted=in_force))

    async def _give_back(self, aio: bool, units: int, owed: bool) -> Refunded:
        if not (held := self._metering.payer.counted):
            return Refunded(self.decision.at)
        asked = self._metering.budget()[1]
        with schemas.inside(self._metering.payer.schema):
            return await refunds.give_back(
                aio, held, self._today, units, self.decision, asked, owed
            )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        io.run(self.release(False))

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *error: object) -> None:
        await self.release(True)


class _AlreadyRecorded(Reservation):
    """From a ticket of the first release, whose quotas in SQL hold the estimate too."""

    def _tally(self, covered: int, in_redis: bool, ended: Estimate, extra: Charge | None) -> None:
        if in_redis:
            super()._tally(covered, in_redis, ended._replace(units=0), extra)
            tallies().charges.append(Charge(ended.counted, [(ended.at, ended.units)]))


def reserve(who: Any, units: int, meter: str = COST, label: str | None = "") -> Reservation:
    """Charge an estimate now. Raises Refused if it does not fit."""
    return io.run(_reserve(False, who, units, meter, label))


async def areserve(who: Any, units: int, meter: str = COST, label: str | None = "") -> Reservation:
    return await _reserve(True, who, units, meter, label)


async def _reserve(aio: bool, who: Any, units: int, meter: str, label: str | None) -> Reservation:
    check_units(units)
    metering = await Metering.of(aio, who, meter, label)
    if not metering.payer.counted:
        return Reservation(metering, units, Decision(True, at=clock.now() * 1000))
    with schemas.inside(metering.payer.schema):
        decision = await store().hit(aio, *metering.budget(), units)
        if decision and decision.degraded and not decision.owed:  # no refund would know its time
            store().debts.add_unanswered(*metering.budget(), units)
        if decision and decision.degraded:
            store().shares.note_estimate(*metering.budget(), decision.at, units)
    if not decision.allowed:
        raise as_exception(of_decision(decision, units, charged_to=metering.meter))
    reservation = Reservation(metering, units, decision)
    if units:
        metering.tally([], estimate=Estimate.begin(metering.payer.counted, decision, units))
    if not isinstance(who, str | Account) and (admissions := under_way(django_request(who))):
        admissions.releases.append(reservation.release)
    return reservation


def settle(ticket: str, units: int) -> None:
    """Settle the reservation whose `ticket` this is."""
    if "paid" not in (held := read_ticket(ticket)):
        raise ValueError(f"{reprlib.repr(ticket)} is not a reservation's ticket.")
    reserved, name, each = held["paid"]
    owed = held.get("owed", False)
    parts = {per: Decision(True, at=at, degraded=lone, owed=owed) for per, at, lone in each}
    decision = max(parts.values(), key=lambda part: part.at)
    if len(parts) > 1:
        decision = replace(decision, degraded=any(p.degraded for p in parts.values()), parts=parts)
    payer = Payer.load(held) if conf().ENABLED else Payer([])  # on the terms that it was held on
    if "meter" in held:
        metering = Metering(payer, held["meter"], held["label"])
        Reservation(metering, reserved, decision, name).settle(units)
    elif payer.counted:
        metering = Metering(payer, payer.counted[0][0].meter, "")
        _AlreadyRecorded(metering, reserved, decision, name).settle(units)


def _on_calendar_of(today: Payer, held: Payer) -> Payer:
    """A window that the real figure opens must follow the account's present calendar."""
    calendars = {(c.id, subject): c.calendar for c, subject in today.counted}
    counted = [
        (replace(c, calendar=calendars.get((c.id, subject), c.calendar)), subject)
        for c, subject in held.counted
    ]
    return held._replace(counted=counted)
