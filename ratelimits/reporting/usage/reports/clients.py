"""The account, user, tenant or address behind a subject, and the counters that are its own."""

import contextlib
import re
from collections import defaultdict
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from django.contrib.auth import get_user_model
from django.core.exceptions import ValidationError
from django.db.models import F

from ratelimits.engine import io
from ratelimits.engine.budget import Budget
from ratelimits.engine.counters import Counter
from ratelimits.engine.decision import Reading
from ratelimits.engine.store import store
from ratelimits.models import Account, APIKey, Membership, Span, Usage
from ratelimits.policy.accounts import all_limits
from ratelimits.policy.cache import database
from ratelimits.policy.callers import Caller, Tenant, read_accounts, read_users
from ratelimits.policy.limits import EffectiveLimits, subject_of
from ratelimits.policy.live import policy
from ratelimits.reporting.usage.reports.names import names
from ratelimits.subjects import Kind, Subject

_SUBJECT = re.compile(r"a[1-9][0-9]{0,17}|[uti].{1,99}")


def is_subject(text: str) -> bool:
    """Whether it could name one client."""
    return bool(_SUBJECT.fullmatch(text)) and text.isprintable()


class Count(NamedTuple):
    """One counter of one subject. The subject is None where this client has no one count."""

    counter: Counter
    subject: str | None
    whose: str = ""  # the key or the member, where a limit counts each by itself


@dataclass(frozen=True)
class Client:
    subject: str
    name: str
    caller: Caller | None  # None once its account or user has been deleted
    effective: EffectiveLimits | None
    account: Account | None = None  # its own row or, for a user, the one they are a member of

    @classmethod
    def find(cls, subject: str) -> "Client":
        caller, account = _caller(subject), None
        if caller and caller.account:
            account = Account.objects.using(database()).filter(pk=caller.account.id).first()
        effective = all_limits(policy().current(), caller) if caller else None
        return cls(subject, names([subject])[subject], caller, effective, account)

    @property
    def own_account(self) -> Account | None:
        return self.account if Kind.ACCOUNT.holds(self.subject) else None

    @property
    def change_key(self) -> tuple[str, str]:
        """The kind and object id of a Change that is about this client."""
        if Kind.ACCOUNT.holds(self.subject):
            return "account", Subject(self.subject).id
        return "user", Subject(self.subject).id if Kind.USER.holds(self.subject) else self.subject

    def counts(self, most: int | None = None) -> list[Count]:
        """`most` bounds how many keys and members are listed for a limit that counts each."""
        effective, caller = self.effective, self.caller
        if not (effective and caller):
            return []
        parts = {per: self._parts(per, most) for per in effective.pers}
        found = []
        for counter in effective.budget.counters:
            per = effective.pers[counter.per]
            if per == "ip":
                found.append(
                    Count(counter, self.subject if Kind.ADDRESS.holds(self.subject) else None)
                )
            else:
                found.append(Count(counter, subject_of(per, caller, "")))
                found += [Count(counter, *part) for part in parts[per]]
        return found

    def own_counts(self, most: int | None = None) -> list[tuple[Counter, str]]:
        """What a reset forgets: nothing that is shared with others, and no slot that is held."""
        return [
            (counter, subject)
            for counter, subject, whose in self.counts(most)
            if subject and counter.rate.period and (whose or subject == self.subject)
        ]

    def _parts(self, per: str, most: int | None) -> list[tuple[str, str]]:
        if not (account := self.own_account):
            return []
        keys = APIKey.objects.filter(account=account, revoked_at=None)
        keys = keys.order_by(F("last_used_at").desc(nulls_last=True), "-pk")
        if per == "key":
            return list(
                {Kind.KEY.of(key.lineage or key.pk): key.name for key in keys[:most]}.items()
            )
        if per == "user":
            members = Membership.objects.filter(account=account).select_related("user")
            keyed = keys.filter(user__isnull=False).select_related("user")
            rows: list[Any] = [*keyed[:most], *members.order_by("-pk")[:most]]
            return list({Kind.USER.of(r.user_id): str(r.user.get_username()) for r in rows}.items())
        return []


def readings(counts: list[Count]) -> dict[Count, Reading] | None:
    """The live use, of credits too, in one Redis call for each subject. None if that fails."""
    by_subject: dict[str, list[Count]] = defaultdict(list)
    for count in counts:
        if count.subject:
            by_subject[count.subject].append(count)
    found: dict[Count, Reading] = {}
    for subject, own in by_subject.items():
        budget = Budget(replace(count.counter, per=0) for count in own)
        decision = io.run(store().peek(False, budget, (subject,)))
        if decision.degraded:
            return None
        found.update(zip(own, decision.readings, strict=True))
        found.update((Count(credit.counter, subject), credit) for credit in decision.credits)
    return found


def _caller(stored: str) -> Caller | None:
    subject = Subject(stored)
    kind, rest = subject.kind, subject.id
    if kind is Kind.ACCOUNT:
        return dict(read_accounts(database(), [int(rest)])).get(int(rest))
    if kind is Kind.USER:
        users = get_user_model()._default_manager.values_list("pk", flat=True)
        with contextlib.suppress(ValidationError, ValueError):
            return next((found for _, found in read_users(database(), users.filter(pk=rest))), None)
        return None
    if kind is Kind.TENANT:  # only its requests say which plan it is on
        seen = Usage.objects.filter(subject=subject, span__in=Span.values).order_by("-start", "-pk")
        return Caller(subject, tenant=Tenant(rest, seen.values_list("plan", flat=True).first()))
    return Caller(subject)
