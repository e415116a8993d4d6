"""Protection for Django's `authenticate()`: only failures count, and guesses cannot overshoot.

Each attempt is charged before the password is checked, and refunded if it was right. Failures are
also counted on their own. So an attempt that finds no room can tell a lockout from a crowd of
attempts still being checked, and waits for those instead of being refused.
"""

import functools
from collections.abc import Callable, Iterator
from dataclasses import replace

from ratelimits.conf import conf
from ratelimits.core import refusals
from ratelimits.core.access import Ruling, check_rules
from ratelimits.core.admission import Origin
from ratelimits.core.mirrors import Mirror
from ratelimits.core.refusals import Refusal
from ratelimits.engine import io
from ratelimits.engine.budget import Budget, Subjects
from ratelimits.engine.decision import Decision
from ratelimits.engine.protocol import CHARGE, HIT, Call
from ratelimits.engine.store import store
from ratelimits.logins import captcha
from ratelimits.logins.bans import LOCKOUTS, Lockout, bans
from ratelimits.logins.failures import exact_budget, with_crowds
from ratelimits.logins.names import Name
from ratelimits.models import Ban, Controls
from ratelimits.policy import live
from ratelimits.subjects import Kind, Subject

ADDRESS, NAME, BROWSER = range(3)
TRIED, FAILED, KNOWN = ":tried", ":failed", ":known"
BROWSERS = 4  # all of a name's known browsers together get this many budgets
_POLL, _POLLS = 0.05, 200


def budget(controls: Controls, group: str, *pers: int) -> Budget:
    rates = {ADDRESS: controls.login_per_address, NAME: controls.login_per_name}
    if BROWSER in pers:
        return _for_known_browser(rates[NAME], group)
    return exact_budget(*((rates[per], per, group) for per in pers))


@functools.lru_cache(maxsize=16)
def _for_known_browser(rate: str, group: str) -> Budget:
    counters = list(exact_budget((rate, BROWSER, group)).counters)
    for own in counters[:1]:
        together = replace(own.rate, amount=own.rate.amount * BROWSERS)
        counters.append(replace(own, per=NAME, group=group + KNOWN, rate=together))
    return Budget(counters)


class Attempt:
    """One check of a password. `begin` it, and unless that refuses, `end` it."""

    def __init__(
        self, name: Name | None, digests: list[str], origin: Origin, browser: str | None
    ) -> None:
        """`digests` are the name's. `browser` is its id, if it has signed in by that name."""
        self._name, self._origin, self._browser = name, origin, browser
        self._names = [Kind.LOGIN_NAME.of(digest) for digest in digests]
        self._paid: Decision | None = None

    async def begin(self, aio: bool, solution: Callable[[str], captcha.Solution]) -> Refusal | None:
        _, snapshot = await live.current(aio)
        pers = [NAME] if self._names else []
        if self._browser:
            pers = [BROWSER]
        elif (
            not snapshot.has_rules
            or check_rules(snapshot, self._origin, None) is not Ruling.UNLIMITED
        ):
            pers.append(ADDRESS)
        self._controls, self._pers = snapshot.controls, pers
        self._tried, self._subjects = self._counted(TRIED)
        if not self._tried.counters or (decision := await self._take_turn(aio)):
            return None
        if await captcha.solved(aio, solution, self._origin.address):
            return None
        return refusals.too_many_failures(decision, captcha=bool(conf().CAPTCHA))

    def _counted(self, group: str) -> tuple[Budget, Subjects]:
        name = self._names[0] if self._names else Subject()
        others = (name, Kind.BROWSER.of(self._browser) if self._browser else "")
        former = [Mirror(name, subject) for subject in self._names[1:]]
        counters = budget(self._controls, group, *self._pers)
        return with_crowds(counters, self._origin.address, others, former)

    @functools.cached_property
    def _failed(self) -> Budget:
        return self._counted(FAILED)[0]

    async def _take_turn(self, aio: bool) -> Decision:
        counting, subjects = store(), self._subjects
        for _ in range(_POLLS):
            decision = await counting.run(
                aio, self._tried, subjects, Call(HIT, 1), on_outage="local"
            )
            if decision.degraded and (known := self._known_lockout()) is not None:
                if decision.allowed:
                    await counting.refund(aio, self._tried, subjects, 1, decision)
                return known
            if decision.allowed:
                self._paid = decision
                break
            settled = await counting.peek(aio, self._failed, subjects, 1)
            if not settled.allowed:
                self._locked_out(settled)
                return max(settled, decision, key=lambda refusal: refusal.retry_after or 0)
            await io.sleep(aio, _POLL)
        return decision

    async def end(self, aio: bool, succeeded: bool | None) -> None:
        """None if the check broke down, which is nobody's failure."""
        paid, self._paid = self._paid, None
        if paid is None:
            return
        if succeeded is False:
            left = await store().run(aio, self._failed, self._subjects, Call(CHARGE, 1))
            if not left.remaining:
                self._locked_out(await store().peek(aio, self._failed, self._subjects, 1))
        else:
            await store().refund(aio, self._tried, self._subjects, 1, paid)

    def _locked_out(self, decision: Decision) -> None:
        """Tell staff of each budget that this peek found spent."""
        self._remember_lockout(decision)
        for reading in decision.readings:
            if not reading.remaining:
                subject = Subject(self._subjects[reading.counter.per])
                kind = Ban.Kind.BROWSER if self._browser else LOCKOUTS[subject.kind]
                related = [other for other in self._subjects if other and other != subject]
                bans().lockout(Lockout(kind, subject, self._name, related, reading.counter))

    # So that a lockout holds through a Redis outage. Each is kept under the subject that is locked
    # out, whatever the attempt's other subjects were.

    def _parts(self) -> Iterator[tuple[Budget, Subjects]]:
        for part in self._failed.parts:
            yield (
                part,
                tuple(s if per == part.first else "" for per, s in enumerate(self._subjects)),
            )

    def _remember_lockout(self, decision: Decision) -> None:
        for part, subjects in self._parts():
            if decision.counter in part.counters and not decision.degraded:
                store().refusals.remember(part, subjects, 1, decision)

    def _known_lockout(self) -> Decision | None:
        known = (store().refusals.standing(*part, 1) for part in self._parts())
        return next((decision for decision in known if decision is not None), None)
