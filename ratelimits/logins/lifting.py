"""Finding the bans and lockouts that hold someone, and ending them."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

from django.utils import timezone
from django.utils.translation import gettext as _

from ratelimits.core import addresses
from ratelimits.engine.budget import Budget
from ratelimits.engine.counters import Counter
from ratelimits.engine.protocol import PEEK
from ratelimits.engine.rates import Rate
from ratelimits.engine.store import store
from ratelimits.logins import bans, names
from ratelimits.logins.attempts import FAILED, KNOWN, TRIED
from ratelimits.logins.failures import BAD_KEYS, as_crowd, exact_budget
from ratelimits.models import Ban
from ratelimits.policy import audit, live
from ratelimits.subjects import Kind, Subject

_GROUPS = (bans.REFUSALS, BAD_KEYS, TRIED, FAILED, TRIED + KNOWN, FAILED + KNOWN)
_EVERY_COUNT = Budget(Counter(Rate.parse("1/second"), group=group) for group in _GROUPS)
_BY_NAME = (Ban.Kind.NAME, Ban.Kind.BROWSER)


class Lifted(NamedTuple):
    lifted: list[Ban]
    standing: list[Ban]  # what still keeps the same client out

    def __str__(self) -> str:
        said = [_("Lifted: %s.") % _listed(self.lifted)] if self.lifted else []
        said = said or [_("Nothing was lifted: no ban or lockout matches.")]
        said += [_("Still in force: %s.") % _listed(self.standing)] if self.standing else []
        return " ".join(said)


def _listed(rows: list[Ban], most: int = 10) -> str:
    texts = [f"{ban.label} ({ban.get_kind_display().lower()})" for ban in rows[:most]]
    return ", ".join(texts + [_("%d more") % (len(rows) - most)] * (len(rows) > most))


def subjects_named(who: str) -> list[Subject]:
    """What typed text may stand for: a login name and, if it reads as one, an address or a /48."""
    text, _slash, prefix = who.strip().removesuffix("(unverified)").strip().partition("/")
    address = addresses.parse(text)
    is_address = address.number is not None and prefix in ("", "64", "48")
    spellings = {who, who if is_address else names.without_separators(who)}
    found = [Kind.LOGIN_NAME.of(digest) for name in spellings for digest in names.digests(name)]
    if is_address:
        own = [mirror.on for mirror in address.mirrors] if prefix == "48" else [address.subject]
        found += [*own, *map(addresses.unverified, own), Kind.PROXY.of(address.subject.id)]
    return found


def standing(subjects: Iterable[str]) -> list[Ban]:
    """The bans and lockouts on these subjects, on a name's browsers and on an address's /48.

    A lockout that is not listed comes as a row that is not saved. Raises Unavailable.
    """
    asked = set(subjects)
    return _on(asked | _networks(asked))


def lift(subjects: Iterable[str]) -> Lifted:
    """End what is on these subjects, and start their counts of failures again.

    Raises Unavailable when Redis is down. Bans, which are only rows, have ended even so.
    """
    asked = set(subjects)
    bans.bans().write()
    lifted = [ban for ban in _rows(asked) if ban.kind == Ban.Kind.BAN]
    for ban in lifted:
        ban.delete()
    lockouts = _on(asked)
    asked = asked.union(*map(bans.subjects_of, lockouts))
    for subject in sorted(asked):
        store().reset(_EVERY_COUNT, (subject,))
    for ban in lockouts:
        audit.record("lockout", ban.subject, "lifted", _listed([ban]))
    for ban in _rows(asked):
        ban.delete()

    related = {subject for ban in lockouts for subject in ban.related}
    related |= {ban.subject for ban in _in_force() if asked.intersection(ban.related)}
    return Lifted(lifted + lockouts, _on((related | _networks(asked)) - asked))


def _in_force() -> list[Ban]:
    return list(Ban.objects.filter(expires_at__gt=timezone.now()))


def _rows(subjects: set[str]) -> list[Ban]:
    """Those on the subjects, and on the browsers of the names among them."""
    named = set(filter(Kind.LOGIN_NAME.holds, subjects))
    return [
        ban
        for ban in _in_force()
        if ban.subject in subjects or (ban.kind in _BY_NAME and named.intersection(ban.related))
    ]


def _on(subjects: set[str]) -> list[Ban]:
    found = _rows(subjects)
    for subject in sorted(subjects):
        listed = {ban.kind for ban in found if subject in bans.subjects_of(ban)}
        found += [ban for ban in _counted(Subject(subject)) if ban.kind not in listed]
    return found


def _counted(subject: Subject) -> Iterator[Ban]:
    """The lockouts that Redis holds. The list has only so much room, and no bad keys."""
    controls, kind = live.policy().current().controls, subject.kind
    if kind not in bans.LOCKOUTS:
        return
    label, limits = _("(this name)"), {Ban.Kind.NAME: (controls.login_per_name, 0, FAILED)}
    if kind is not Kind.LOGIN_NAME:
        label, limits = subject.id, {bans.LOCKOUTS[kind]: (controls.login_per_address, 0, FAILED)}
        limits[Ban.Kind.KEYS] = (controls.failed_auth_per_address, 0, BAD_KEYS)
    for lockout, limit in limits.items():
        budget = as_crowd(exact_budget(limit), kind)
        if budget.counters and (wait := store().amend(budget, subject, PEEK, 1).retry_after):
            yield bans.row(lockout, subject, label, wait)


def _networks(subjects: set[str]) -> set[str]:
    texts = (Subject(s).id.partition("/")[0] for s in subjects if Kind.ADDRESS.holds(s))
    networks = {mirror.on for text in texts for mirror in addresses.parse(text).mirrors}
    return {*networks, *map(addresses.unverified, networks)}
