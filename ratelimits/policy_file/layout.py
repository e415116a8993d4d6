"""Which rows and fields a file holds. The fields come from the models, so none can be missed."""

import functools
from typing import Any, NamedTuple

from django.db.models import Model, Q, QuerySet

from ratelimits import models
from ratelimits.models.policy.endpoints import METHODS

# What a rule says of an account belongs to that account, as its overrides and key caps do.
ON_AN_ACCOUNT_ALONE = Q(account__isnull=False, networks="", user_agents="")
# Staff flip these in an emergency, and no deploy may flip them back.
INCIDENT_SWITCHES = ("scale_percent", "shadow_all")


class Section(NamedTuple):
    """Rows that each have a name of their own in the file."""

    title: str
    model: Any
    example: str

    def stored(self) -> QuerySet[Any]:
        rows: QuerySet[Any] = self.model.objects.all()
        return rows.exclude(ON_AN_ACCOUNT_ALONE) if self.model is models.Rule else rows


PLANS = Section("plans", models.Plan, "pro: {name: Pro, limits: [200/minute]}")
ENDPOINTS = Section("endpoints", models.Endpoint, "POST /reports/: {cost: 10}")
RULES = Section("rules", models.Rule, "Scrapers: {networks: 203.0.113.0/24}")
ALERT_RULES = Section("alert_rules", models.AlertRule, "Quotas: {kind: quota}")
SECTIONS = (PLANS, ENDPOINTS, RULES, ALERT_RULES)

# What a row's name or its place in the file already gives, and what is no part of the policy.
_LEFT_OUT: dict[type[Model], tuple[str, ...]] = {
    models.Plan: ("slug",),
    models.Endpoint: ("method", "match"),
    models.Limit: ("plan", "key", "set_by_customer"),  # the last two are for caps on keys
    models.Rule: ("name", "account"),
    models.AlertRule: ("name",),
    models.Controls: INCIDENT_SWITCHES,
}


@functools.cache
def fields_of(model: Any) -> dict[str, Any]:
    found = (*model._meta.concrete_fields, *model._meta.many_to_many)
    fields = {f.name: f for f in found if not f.primary_key and f.name not in _LEFT_OUT[model]}
    return dict(sorted(fields.items(), key=lambda item: item[0] != "rate"))


def name_of(row: Model) -> str:
    return (row.slug if isinstance(row, models.Plan) else str(row)).strip()


def named(model: Any, name: str) -> Any:
    """An unsaved row with this name."""
    if model is not models.Endpoint:
        return model(slug=name, name=name) if model is models.Plan else model(name=name)
    method, *rest = name.split(maxsplit=1) or [""]
    if rest and (method.upper() in METHODS or rest[0].startswith("/") or method.isupper()):
        return model(method=method.upper(), match=rest[0])
    return model(match=name)
