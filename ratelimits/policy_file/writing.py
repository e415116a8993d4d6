"""The stored policy as a file: in one order whatever the ids, and with no default spelt out."""

from collections import defaultdict
from typing import Any

from django.db.models import Model

from ratelimits.engine.rates import InvalidRate
from ratelimits.models import Controls, Limit
from ratelimits.policy_file import syntax
from ratelimits.policy_file.layout import SECTIONS, fields_of, name_of
from ratelimits.policy_file.values import written, written_default


def export() -> str:
    limits = {
        owner: [_limit(limit) for limit in sorted(own, key=_order)]
        for owner, own in limits_by_owner().items()
    }
    sections: dict[str, Any] = {"limits": limits[None]} if None in limits else {}
    for section in SECTIONS:
        if rows := sorted(section.stored(), key=name_of):
            sections[section.title] = {
                name_of(row): _fields(row) | ({"limits": limits[row]} if row in limits else {})
                for row in rows
            }
    return syntax.dump(sections | {"controls": _fields(Controls.load())})


def limits_by_owner() -> dict[Model | None, list[Limit]]:
    """A file lists a limit under its plan, or else its endpoint, or else at the top."""
    found: dict[Model | None, list[Limit]] = defaultdict(list)
    for limit in Limit.objects.site_wide().select_related("plan", "endpoint"):
        found[limit.plan or limit.endpoint].append(limit)
    return dict(found)


def _fields(row: Model) -> dict[str, Any]:
    return {
        name: value
        for name, field in fields_of(type(row)).items()
        if (value := written(field, row)) != written_default(field)
    }


def _limit(limit: Limit) -> dict[str, Any] | str:
    fields = _fields(limit)
    if not limit.plan:
        fields.pop("endpoint", None)
    return fields.get("rate", "") if fields.keys() <= {"rate"} else fields


def _order(limit: Limit) -> tuple[Any, ...]:
    try:
        period = limit.parsed.period
    except InvalidRate:
        period = 0
    return str(limit.endpoint or ""), period, limit.identity
