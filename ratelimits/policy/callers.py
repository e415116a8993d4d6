"""Who is calling, as frozen values, and the queries that read them."""

import functools
import math
import sys
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from django.contrib.auth import get_user_model
from django.core.exceptions import ValidationError
from django.db.models import BooleanField, IntegerField
from django.db.models.expressions import RawSQL
from django.db.models.functions import Coalesce

from ratelimits import models, schemas
from ratelimits.engine import clock
from ratelimits.engine.calendars import Calendar
from ratelimits.engine.counters import Credit
from ratelimits.models.applications import provider_applications
from ratelimits.models.history import moment
from ratelimits.policy.snapshot import Limit
from ratelimits.subjects import Kind, Subject


class Tenant(NamedTuple):
    """What an IDENTIFY function returns: whose budget it is, and the slug of their plan."""

    id: object
    plan: str | None = None
    name: str = ""


class Override(NamedTuple):
    starts: float
    ends: float  # infinity for never
    limit_id: int | None
    amount: int | None
    percent: int | None


class Variant(NamedTuple):
    """How one caller's limits differ from its plan's."""

    calendar: Calendar
    overrides: tuple[Override, ...]
    caps: tuple[Limit, ...] = ()  # its key's
    credits: tuple[tuple[str, tuple[Credit, ...]], ...] = ()  # those unspent, by meter


class Account(NamedTuple):
    id: int
    plan_id: int
    suspended: bool
    variant: Variant | None  # with every override that has not ended; None for most accounts
    next_plan: tuple[float, int] | None = None  # when it moves, and to which

    def plan_at(self, now: float) -> int:
        return self.next_plan[1] if self.next_plan and self.next_plan[0] <= now else self.plan_id

    def edges(self) -> list[float]:
        """The times at which its limits change by themselves, in order."""
        overrides = self.variant.overrides if self.variant else ()
        times = {time for override in overrides for time in (override.starts, override.ends)}
        return sorted(times | {self.next_plan[0]} if self.next_plan else times)

    def variant_at(self, now: float) -> Variant | None:
        if not (self.variant and self.variant.overrides):
            return self.variant
        current = tuple(o for o in self.variant.overrides if o.starts <= now < o.ends)
        return self.variant._replace(overrides=current)


class Key(NamedTuple):
    id: int
    name: str
    hint: str
    lineage: int
    scopes: frozenset[str]
    networks: str
    expires: float  # 0 once it is revoked or its user is deactivated
    caps: tuple[Limit, ...] = ()

    def row(self, caller: "Caller") -> models.APIKey:
        """The model instance, with no query until a field that is not kept here is read."""
        assert caller.account
        known = {"id": self.id, "account_id": caller.account.id, "name": self.name}
        known |= {"user_id": caller.user_id, "scopes": sorted(self.scopes), "hint": self.hint}
        return models.APIKey.from_db(None, list(known), list(known.values()))


@dataclass(slots=True)
class Caller:
    subject: Subject  # whose budget: an account's, a tenant's, a user's or an address's
    account: Account | None = None
    key: Key | None = None
    user_id: Any = None
    tenant: Tenant | None = None
    displaced: Account | None = None  # by the tenant. Rules on it still apply.
    in_crowd: bool = False  # an address that comes under a wider ceiling too
    # The same for all callers who get the same limits. None where overrides or a next plan
    # make those depend on the time, or where the caller is refused anyway.
    tier: object = field(init=False, compare=False)

    def __post_init__(self) -> None:
        if self.account is None:
            self.tier = (self.tenant.plan,) if self.tenant else self.user_id is not None
        elif self.account.variant is None:
            self.tier = None if self.account.suspended else sys.intern(str(self.account.plan_id))
        else:
            changing = self.account.variant.overrides or self.account.next_plan
            steady = not (self.account.suspended or changing)
            self.tier = (self.account.plan_id, self.account.variant) if steady else None
        if self.key and self.key.caps and self.tier is not None:
            self.tier = (self.tier, self.key.caps)

    def variant(self, at: float | None = None) -> Variant | None:
        account = self.account
        variant = account.variant_at(at or clock.now()) if account and account.variant else None
        if self.key and self.key.caps:
            return (variant or _PLAIN)._replace(caps=self.key.caps)
        return variant

    def as_tenant(self, tenant: Tenant) -> "Caller":
        return Caller(Kind.TENANT.of(tenant.id), None, self.key, self.user_id, tenant, self.account)


_ACCOUNT = (
    "id",
    "plan_id",
    "suspended",
    "time_zone",
    "billing_day",
    "next_plan_at",
    "next_plan_id",
)
# Most callers have no override, credit or cap, and their first call then takes one query. These
# are plain SQL because the ORM takes longer to build a subquery than the database does to run it.
_HAS_TERMS = RawSQL(
    "EXISTS (SELECT 1 FROM ratelimits_override WHERE account_id = ratelimits_account.id)"
    " OR EXISTS (SELECT 1 FROM ratelimits_credit WHERE account_id = ratelimits_account.id)",
    (),
    BooleanField(),
)
_MAY_HAVE_CAPS = RawSQL(  # they hold for a whole chain of rotations
    "ratelimits_apikey.lineage IS NOT NULL OR ratelimits_apikey.rotated_at IS NOT NULL"
    " OR EXISTS (SELECT 1 FROM ratelimits_limit WHERE key_id = ratelimits_apikey.id)",
    (),
    BooleanField(),
)
_ITS_ACCOUNT: tuple[Any, ...] = (*(f"account__{name}" for name in _ACCOUNT), _HAS_TERMS)
_NO_SCOPES: frozenset[str] = frozenset()
_NO_CREDIT = (Credit(0, 0),)
_PLAIN = Variant(Calendar(), ())


def read_keys(using: str, digests: Collection[str]) -> Iterator[tuple[str, Caller]]:
    fields = ["digest", "pk", "name", "hint", "lineage", "scopes", "networks", "expires_at"]
    keys = models.APIKey.objects.using(using).filter(digest__in=digests).order_by()
    rows = list(keys.values_list(*fields, "revoked_at", "user_id", *_ITS_ACCOUNT, _MAY_HAVE_CAPS))
    accounts = _accounts(using, {row[10:-1] for row in rows})
    capped = {row[4] or row[1] for row in rows if row[-1]}
    caps = _caps(using, capped) if capped else {}
    active = _active_users(using, {row[9] for row in rows} - {None})
    for digest, pk, name, hint, lineage, scopes, networks, expiry, revoked, user_id, *rest in rows:
        expires = expiry.timestamp() if expiry else float("inf")
        if revoked or (user_id is not None and user_id not in active):
            expires = 0
        lineage, scopes = lineage or pk, frozenset(scopes) or _NO_SCOPES
        key = Key(pk, name, hint, lineage, scopes, networks, expires, caps.get(lineage, ()))
        yield digest, Caller(Kind.ACCOUNT.of(rest[0]), accounts[rest[0]], key, user_id)


def read_users(using: str, user_ids: Collection[Any]) -> Iterator[tuple[Any, Caller]]:
    members = models.Membership.objects.using(using).filter(user__in=user_ids)
    rows = {str(row[0]): row[1:] for row in members.values_list("user_id", *_ITS_ACCOUNT)}
    accounts = _accounts(using, set(rows.values()))
    for user_id in user_ids:
        if row := rows.get(str(user_id)):
            yield user_id, Caller(Kind.ACCOUNT.of(row[0]), accounts[row[0]], None, user_id)
        else:
            yield user_id, Caller(Kind.USER.of(user_id), None, None, user_id)


def read_applications(using: str, ids: Collection[Any]) -> Iterator[tuple[Any, Caller]]:
    with schemas.inside(schemas.home()):
        rows = provider_applications().filter(pk__in=ids)
        known = list(rows.values_list("pk", "client_id", "name"))
    tied = models.OAuthApplication.objects.using(using).filter(client_id__in=[r[1] for r in known])
    owners = {row[0]: row[1:] for row in tied.values_list("client_id", *_ITS_ACCOUNT)}
    accounts = _accounts(using, set(owners.values()))
    for pk, client_id, name in known:
        if owner := owners.get(client_id):
            yield pk, Caller(Kind.ACCOUNT.of(owner[0]), accounts[owner[0]])
        else:
            yield pk, lone_application(pk, name or client_id)


def lone_application(id: object, name: str = "") -> Caller:
    """An OAuth2 application with no account has a budget of its own. It is no signed-in user."""
    tenant = Tenant(f"application:{id}", None, name)
    return Caller(Kind.TENANT.of(tenant.id), tenant=tenant)


def read_accounts(using: str, ids: Collection[int]) -> Iterator[tuple[int, Caller]]:
    rows = models.Account.objects.using(using).filter(pk__in=ids)
    accounts = _accounts(using, set(rows.values_list(*_ACCOUNT, _HAS_TERMS)))
    return ((pk, Caller(Kind.ACCOUNT.of(pk), account)) for pk, account in accounts.items())


def _accounts(using: str, rows: Collection[tuple[Any, ...]]) -> dict[int, Account]:
    ids, accounts = [row[0] for row in rows if row[-1]], {}
    overrides, credits = (_overrides(using, ids), _credits(using, ids)) if ids else ({}, {})
    for pk, plan_id, suspended, time_zone, billing_day, moves_at, moves_to, _ in rows:
        variant = Variant(
            calendar_of(time_zone, billing_day),
            tuple(overrides.get(pk, ())),
            credits=tuple(credits.get(pk, {}).items()),
        )
        next_plan = (moves_at.timestamp(), moves_to) if moves_at and moves_to else None
        plain = variant == _PLAIN and not next_plan
        accounts[pk] = Account(pk, plan_id, suspended, None if plain else variant, next_plan)
    return accounts


def _overrides(using: str, ids: Collection[int]) -> dict[int, list[Override]]:
    overrides: dict[int, list[Override]] = {}
    rows = models.Override.objects.using(using).filter(account__in=ids)
    for o in rows.lasting_past(moment(clock.now() - 60)).order_by("starts_at", "pk"):
        times = (o.starts_at.timestamp(), o.ends_at.timestamp() if o.ends_at else math.inf)
        overrides.setdefault(o.account_id, []).append(
            Override(*times, o.limit_id, o.amount, o.percent)
        )
    return overrides


def _credits(using: str, ids: Collection[int]) -> dict[int, dict[str, tuple[Credit, ...]]]:
    """A meter whose credits are all gone has an empty one, so its clients are told to buy more."""
    rows = models.Credit.objects.using(using).filter(account__in=ids)
    credits: dict[int, dict[str, tuple[Credit, ...]]] = {}
    for account_id, meter in rows.order_by("meter").values_list("account", "meter").distinct():
        credits.setdefault(account_id, {})[meter] = _NO_CREDIT
    for row in rows.unspent() if credits else ():
        own = credits.setdefault(row.account_id, {})
        own[row.meter] = (*(c for c in own.get(row.meter, ()) if c.units), credit_of(row))
    return credits


def credit_of(row: models.Credit) -> Credit:
    return Credit(row.pk, row.units, row.expires_at.timestamp() if row.expires_at else None)


def _caps(using: str, lineages: Collection[int]) -> dict[int, tuple[Limit, ...]]:
    caps: dict[int, tuple[Limit, ...]] = {}
    rows = models.Limit.objects.on_keys(lineages).using(using)
    for row in rows.annotate(lineage=Coalesce("key__lineage", "key", output_field=IntegerField())):
        if cap := Limit.of(row):
            caps[row.lineage] = (*caps.get(row.lineage, ()), cap)
    return caps


@functools.lru_cache(maxsize=4096)
def calendar_of(time_zone: str, billing_day: int) -> Calendar:
    """UTC where a row written past `save()` names no real time zone or day."""
    row = models.Account(time_zone=time_zone)
    try:
        row.clean()
    except ValidationError:
        row.time_zone = "UTC"
    return Calendar(row.time_zone, max(billing_day, 1))


def _active_users(using: str, ids: Collection[Any]) -> set[Any]:
    """`is_active` may be a field, a property or absent, so whole rows are read."""
    users = get_user_model()._default_manager.using(using).filter(pk__in=ids) if ids else ()
    with schemas.inside(schemas.home()):
        return {user.pk for user in users if getattr(user, "is_active", True)}
