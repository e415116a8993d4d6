"""The whole policy at one moment, callers included, as plain values."""

import copy
from collections import defaultdict
from collections.abc import Collection, Iterable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from django.db.models import Case, Model, Q, When

from ratelimits import models
from ratelimits.policy.cache import database
from ratelimits.policy.callers import Variant, read_accounts
from ratelimits.policy.limits import applies_to
from ratelimits.policy.snapshot import Rows, Snapshot
from ratelimits.reporting.usage.upserts import chunks


def limit_changed_by(override: models.Override, plan_id: int, snapshot: Snapshot) -> int | None:
    """The id of the limit on that plan, or on every plan, that an override of one limit changes."""
    limits = (x for x in snapshot.limit_by_id.values() if x.plan_id in (None, plan_id))
    return next((x.id for x in limits if applies_to(snapshot, override.limit_id, x)), None)


class Account(NamedTuple):
    name: str
    plan_id: int
    suspended: bool
    billing_day: int
    time_zone: str


class Key(NamedTuple):
    name: str
    account_id: int
    user_id: Any
    scopes: list[str]
    networks: str


@dataclass(frozen=True)
class State:
    """All but the snapshot are by id. Rows that have ended or been spent are left out."""

    snapshot: Snapshot
    rules: dict[int, models.Rule]
    accounts: dict[int, Account]
    next_plans: dict[int, int]  # of the accounts whose change of plan is still to come
    overrides: dict[int, models.Override]
    variants: dict[int, Variant | None]  # of the accounts that have overrides
    credits: dict[int, models.Credit]
    members: dict[Any, int]  # each user's account
    keys: dict[int, Key]
    caps: dict[int, models.Limit]  # on single keys

    @classmethod
    def read(cls, only_accounts: Collection[int] | None = None) -> "State":
        """`only_accounts` saves time when an edit can touch no others."""
        using, now = database(), models.history.now()

        def rows(model: Any, account: str = "") -> Any:
            found = model.objects.all()
            if account and only_accounts is not None:
                found = found.filter(**{f"{account}__in": only_accounts})
            return found.order_by() if account else found

        def by_id(value: Any, found: Any, *fields: Any) -> dict[int, Any]:
            return {row[0]: value._make(row[1:]) for row in found.values_list("pk", *fields)}

        unexpired = ~Q(expires_at__lte=now)
        overrides = rows(models.Override, "account").lasting_past(now)
        overrides = overrides.select_related("limit").in_bulk()
        overridden = chunks(list({override.account_id for override in overrides.values()}))
        keys = rows(models.APIKey, "account").filter(unexpired, revoked_at=None)
        accounts = rows(models.Account, "pk")
        plan = Case(When(next_plan_at__lte=now, then="next_plan"), default="plan")
        caps = rows(models.Limit, "key__account").filter(key__isnull=False)
        return cls(
            snapshot=Snapshot(Rows.read(using)),
            rules=rows(models.Rule).filter(unexpired).in_bulk(),
            accounts=by_id(
                Account, accounts, "name", plan, "suspended", "billing_day", "time_zone"
            ),
            next_plans=dict(accounts.filter(next_plan_at__gt=now).values_list("pk", "next_plan")),
            overrides=overrides,
            variants={pk: c.variant() for ids in overridden for pk, c in read_accounts(using, ids)},
            credits=rows(models.Credit, "account").unspent().in_bulk(),
            members=dict(rows(models.Membership, "account").values_list("user", "account")),
            keys=by_id(Key, keys, *Key._fields),
            caps=caps.in_bulk(),
        )

    def without(self, rows: Iterable[Model]) -> "State":
        """As it would be with these rows deleted. Name those that would go with them too."""
        gone = set(rows)
        ids: dict[type[Model], set[Any]] = defaultdict(set)
        for row in gone:
            ids[type(row)].add(row.user_id if isinstance(row, models.Membership) else row.pk)

        def kept(model: type[Model], table: dict[Any, Any]) -> dict[Any, Any]:
            return {pk: value for pk, value in table.items() if pk not in ids[model]}

        variants = dict(self.variants)
        for row in gone:
            if isinstance(row, models.Override) and (variant := variants.get(row.account_id)):
                this = (row.starts_at.timestamp(), row.amount, row.percent)
                others = (o for o in variant.overrides if (o.starts, o.amount, o.percent) != this)
                variants[row.account_id] = variant._replace(overrides=tuple(others))
        tables = {
            name: getattr(self.snapshot.rows, name) for name in ("plans", "limits", "endpoints")
        }
        left: Any = {
            name: [row for row in rows if row not in gone] for name, rows in tables.items()
        }
        return replace(
            self,
            snapshot=Snapshot(replace(self.snapshot.rows, **left)),
            rules=kept(models.Rule, self.rules),
            accounts=kept(models.Account, self.accounts),
            overrides=kept(models.Override, self.overrides),
            variants=variants,
            credits=kept(models.Credit, self.credits),
            members=kept(models.Membership, self.members),
            keys=kept(models.APIKey, self.keys),
            caps=kept(models.Limit, self.caps),
        )

    def moved(self, account_ids: Iterable[int], plan: models.Plan) -> "State":
        """As it would be with these accounts on that plan."""
        accounts = dict(self.accounts)
        for pk in accounts.keys() & account_ids:
            accounts[pk] = accounts[pk]._replace(plan_id=plan.pk)
        return replace(self, accounts=accounts)

    def with_default(self, kind: str, plan: models.Plan) -> "State":
        """As it would be with that plan as the default for "anonymous" or "users"."""
        plans = [copy.copy(row) for row in self.snapshot.rows.plans]
        for row in plans:
            if row == plan or row.default_for == kind:
                row.default_for = kind if row == plan else None
        return replace(self, snapshot=Snapshot(replace(self.snapshot.rows, plans=plans)))

    def is_idle(self, override: models.Override) -> bool:
        """Whether it is of a limit that its account's plan has nothing like."""
        plan_id = self.accounts[override.account_id].plan_id
        return bool(override.limit_id) and not limit_changed_by(override, plan_id, self.snapshot)

    def name_of(self, account_id: int) -> str:
        return self.accounts[account_id].name if account_id in self.accounts else ""
