"""Automatic bans, and the rows that show lockouts to staff. All of it is off the request path."""

import contextlib
import functools
from collections import Counter
from datetime import timedelta
from operator import or_
from typing import NamedTuple

from django.contrib.auth import get_user_model
from django.core.exceptions import FieldError, ValidationError
from django.db import Error
from django.db.models import Q
from django.utils import timezone
from django.utils.translation import gettext as _

from ratelimits import runtime
from ratelimits.engine import io
from ratelimits.engine.budget import Budget
from ratelimits.engine.counters import Counter as EngineCounter
from ratelimits.engine.protocol import CHARGE, Call
from ratelimits.engine.store import store
from ratelimits.logins.failures import exact_budget
from ratelimits.logins.names import Name
from ratelimits.models import Ban
from ratelimits.models.changes import acting
from ratelimits.models.writing import giving_way
from ratelimits.policy import live
from ratelimits.subjects import Kind, Subject

MAX_BANS = 2000  # of each kind
_MAX_NOTED = 10_000
_EACH_SECOND = 50
REFUSALS = ":ban"
LOCKOUTS = {
    Kind.ADDRESS: Ban.Kind.ADDRESS,
    Kind.NETWORK: Ban.Kind.NETWORK,
    Kind.PROXY: Ban.Kind.PROXY,
    Kind.LOGIN_NAME: Ban.Kind.NAME,
}


class Lockout(NamedTuple):
    kind: str
    subject: Subject
    name: Name | None  # that the attempt gave
    related: list[str]  # the attempt's other subjects
    counter: EngineCounter  # that is spent


class Bans:
    def __init__(self) -> None:
        self._refused: Counter[str] = Counter()
        self._lockouts: dict[tuple[str, str], Lockout] = {}
        runtime.every(1, self._in_background, may_block=True)

    def refused(self, address: str) -> None:
        if len(self._refused) < _MAX_NOTED or address in self._refused:
            self._refused[address] += 1

    def lockout(self, lockout: Lockout) -> None:
        if len(self._lockouts) < _EACH_SECOND:
            self._lockouts[lockout.kind, lockout.subject] = lockout

    def _in_background(self) -> None:
        if self._refused or self._lockouts:
            with contextlib.suppress(Error), giving_way():
                self.write()

    def write(self) -> None:
        refused, self._refused = self._refused, Counter()
        lockouts, self._lockouts = self._lockouts, {}
        controls = live.policy().snapshot.controls
        budget = exact_budget((controls.ban_after, 0, REFUSALS))
        for address, count in refused.most_common(_EACH_SECOND) if budget.counters else ():
            if not io.run(store().run(False, budget, (address,), Call(CHARGE, count))).remaining:
                _add(row(Ban.Kind.BAN, address, Subject(address).id, controls.ban_minutes * 60))
                spent = budget.counters[0].rate.amount
                io.run(store().run(False, budget, (address,), Call(CHARGE, spent, times=-1)))
        for lockout in lockouts.values():
            _list(lockout)


def _list(lockout: Lockout) -> None:
    """Unless it has been lifted meanwhile."""
    kind, subject, name, related, counter = lockout
    if wait := io.run(store().peek(False, Budget.alone(counter), (subject,), 1)).retry_after:
        by_name = kind in (Ban.Kind.NAME, Ban.Kind.BROWSER)
        label = _account_named(name) if name and by_name else subject.id
        _add(row(kind, subject, label, wait, related))


def _account_named(name: Name) -> str:
    """A name is shown only if it is an account's, since it may be a mistyped password."""
    users, text = get_user_model(), name.text.strip()[:200]
    columns = {field.name for field in users._meta.concrete_fields}
    fields = columns & {name.field, users.USERNAME_FIELD, users.get_email_field_name()}
    matches = functools.reduce(or_, (Q(**{f"{field}__iexact": text}) for field in fields))
    with contextlib.suppress(FieldError, ValueError, ValidationError):
        if text and (user := users._default_manager.filter(matches).first()):
            return str(user.get_username())[:200]
    if name.field in (users.USERNAME_FIELD, "username", "email"):
        return _("(no such account)")
    return _("(named by %(field)s)") % {"field": name.field[:100]}


def row(
    kind: str, subject: str, label: str, seconds: float, related: list[str] | None = None
) -> Ban:
    until = timezone.now() + timedelta(seconds=seconds)
    return Ban(kind=kind, subject=subject, label=label, expires_at=until, related=related or [])


def subjects_of(ban: Ban) -> set[str]:
    """Those that it is on. A name has a digest for each SECRET_KEY."""
    digests = filter(Kind.LOGIN_NAME.holds, ban.related) if ban.kind == Ban.Kind.NAME else ()
    return {ban.subject, *digests}


def _add(ban: Ban) -> None:
    now, rows = timezone.now(), Ban.objects.filter(kind=ban.kind)
    if rows.filter(subject__in=subjects_of(ban), expires_at__gt=now).exists():
        return
    with acting(_("automatic"), "expired"):
        rows.filter(expires_at__lte=now).delete()
    if rows.count() < MAX_BANS:
        with acting(_("automatic")):
            values = {"label": ban.label, "expires_at": ban.expires_at, "related": ban.related}
            Ban.objects.get_or_create(kind=ban.kind, subject=ban.subject, defaults=values)


bans = runtime.part(Bans)
