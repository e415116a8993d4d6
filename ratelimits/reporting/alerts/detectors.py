"""What each kind of rule finds in the history. The queries do not grow with the findings."""

from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass, field, replace
from datetime import datetime, timedelta
from typing import Any

from django.db.models import Count, Exists, F, Min, OuterRef, Q, QuerySet, Sum
from django.utils.translation import gettext as _

from ratelimits.engine import counters
from ratelimits.engine.rates import Algorithm
from ratelimits.models import Alert, AlertRule, APIKey, Plan, Quota, Refusal, Span, Traffic
from ratelimits.reporting.alerts.events import timestamp
from ratelimits.reporting.alerts.incidents import Finding
from ratelimits.reporting.alerts.wording import line, when
from ratelimits.reporting.usage.batches import OVERLOADED, SHADOW
from ratelimits.reporting.usage.ledger.rows import counter_of
from ratelimits.reporting.usage.quotas import filling, with_counters
from ratelimits.reporting.usage.reports.names import names
from ratelimits.subjects import OTHERS

Kind = AlertRule.Kind
THROTTLED = "rate_limit_exceeded"
IN_USE = timedelta(days=30)
_DAY = timedelta(days=1)
_NAMED = 5  # the most limits, endpoints or clients that an alert lists


def findings(now: datetime) -> Iterator[Finding]:
    rules = AlertRule.objects.filter(enabled=True, kind__in=_DETECTORS).prefetch_related("plans")
    for rule in rules:
        yield from _named(rule, rules, _DETECTORS[rule.kind](rule, now))
    # Keys on plans that no rule covers are watched all the same.
    covered = [_slugs(rule) for rule in rules if rule.kind == Kind.KEY]
    if all(covered):
        others = ~Q(account__plan__slug__in=[slug for slugs in covered for slug in slugs])
        yield from _expiring(AlertRule(kind=Kind.KEY), now, others)


def quota_findings(now: datetime, subjects: Collection[str]) -> Iterator[Finding]:
    """What the quota rules find of these subjects alone."""
    rules = AlertRule.objects.filter(enabled=True, kind=Kind.QUOTA).prefetch_related("plans")
    for rule in rules:
        yield from _named(rule, rules, _quotas(rule, now, subject__in=subjects))


def _named(
    rule: AlertRule, rules: Iterable[AlertRule], found: Iterator[Finding]
) -> Iterator[Finding]:
    """Where another rule could find the same, each title names its own."""
    if all(other == rule or other.kind != rule.kind for other in rules):
        return found
    return (replace(f, title=f"{line(f.title, 195)} ({line(rule)})") for f in found)


def _slugs(rule: AlertRule) -> list[str]:
    return [plan.slug for plan in rule.plans.all()]


def _on_plans(rule: AlertRule, path: str = "plan") -> Q:
    return Q(**{f"{path}__in": slugs}) if (slugs := _slugs(rule)) else Q()


def _plan_names() -> dict[str, str]:
    return dict(Plan.objects.values_list("slug", "name"))


def _window(rule: AlertRule, now: datetime, subject: object) -> Q:
    """The minutes that count: the last few, but none from before the subject's last resolve."""
    start = now - timedelta(minutes=rule.window_minutes)
    resolved = Alert.objects.filter(rule=rule, subject=subject, resolved_at__gte=OuterRef("start"))
    return Q(~Exists(resolved), span=Span.MINUTE, start__gt=start)


def _most(counts: Counter[str]) -> str:
    listed = [(name, count) for name, count in counts.most_common() if name]
    words = [f"{line(name, 80)} ({count:,})" for name, count in listed[:_NAMED]]
    return ", ".join(words + ["…"] * (len(listed) > _NAMED))


def _totals(rows: QuerySet[Refusal], by: str) -> Counter[str]:
    top = rows.values_list(by).annotate(total=Sum("count")).order_by("-total")
    return Counter(dict(top[: _NAMED + 2]))


def _how_many(rule: AlertRule, count: int, minutes: int) -> str:
    words = _("%(count)s, in %(minutes)d of the last %(window)d minutes")
    return words % {"count": f"{count:,}", "minutes": minutes, "window": rule.window_minutes}


@dataclass
class _Breakdown:
    plans: Counter[str] = field(default_factory=Counter)
    limits: Counter[str] = field(default_factory=Counter)
    endpoints: Counter[str] = field(default_factory=Counter)


def _chronic(rule: AlertRule, now: datetime) -> Iterator[Finding]:
    window = _window(rule, now, OuterRef("subject"))
    refusals = Refusal.objects.filter(window, _on_plans(rule), code=THROTTLED)
    clients: Any = (
        refusals.exclude(subject=OTHERS)
        .values_list("subject")
        .annotate(total=Sum("count"), minutes=Count("start", distinct=True), since=Min("start"))
        .filter(total__gte=rule.refusals, minutes__gte=rule.active_minutes)
        .order_by("-total", "subject")
    )
    if not clients:
        return
    subjects = [client[0] for client in clients]
    breakdowns: dict[str, _Breakdown] = defaultdict(_Breakdown)
    parts = refusals.filter(subject__in=subjects).values_list(
        "subject", "plan", "limit", "endpoint"
    )
    for subject, plan, limit, endpoint, count in parts.annotate(Sum("count")).order_by():
        breakdowns[subject].plans[plan] += count
        breakdowns[subject].limits[limit] += count
        breakdowns[subject].endpoints[endpoint] += count
    named, plans = names(subjects), _plan_names()
    for subject, total, minutes, since in clients:
        name, breakdown = line(named[subject]), breakdowns[subject]
        details = [
            (_("Client"), name),
            (
                _("Plan"),
                ", ".join(plans.get(slug, slug) for slug in sorted(breakdown.plans) if slug),
            ),
            (_("Limit"), _most(breakdown.limits)),
            (_("Endpoints"), _most(breakdown.endpoints)),
            (_("Refusals"), _how_many(rule, total, minutes)),
        ]
        title = _("%(name)s keeps being throttled") % {"name": name}
        figures = {"client": name, "refusals": total, "minutes": minutes}
        yield Finding(rule, title, details, subject, since=since, figures=figures)


def _surge(rule: AlertRule, now: datetime) -> Iterator[Finding]:
    recent = Traffic.objects.filter(_window(rule, now, subject=""), refused__gt=0)
    minutes = [
        minute
        for minute in recent.order_by("start")
        if minute.refused * 100 >= rule.refused_percent * _requests(minute)
    ]
    refused = sum(minute.refused for minute in minutes)
    if len(minutes) < rule.active_minutes or refused < rule.refusals:
        return
    rows = Refusal.objects.filter(span=Span.MINUTE, start__in=[m.start for m in minutes])
    rows = rows.exclude(code__in=(SHADOW, OVERLOADED))
    clients = _totals(rows.exclude(subject=OTHERS), "subject")
    named = names(list(clients))
    details = [
        (_("Refusals"), _how_many(rule, refused, len(minutes))),
        (_("Clients"), _most(Counter({named[s]: count for s, count in clients.items()}))),
        (_("Limit"), _most(_totals(rows, "limit"))),
        (_("Endpoints"), _most(_totals(rows, "endpoint"))),
    ]
    share = refused * 100 // sum(map(_requests, minutes))
    title = _("Surge of refusals: %(share)d%% of all requests") % {"share": share}
    figures = {"refusals": refused, "minutes": len(minutes), "percent": share}
    yield Finding(rule, title, details, since=minutes[0].start, figures=figures)


def _requests(minute: Traffic) -> int:
    return minute.allowed + minute.refused + minute.shed


def _quotas(rule: AlertRule, now: datetime, **only: object) -> Iterator[Finding]:
    rows = Quota.objects.filter(_on_plans(rule), amount__gt=0, **only).order_by("-used", "pk")
    near = with_counters(filling(rows, rule.quota_percent, now))
    quotas = [(q, c) for q, c in near if q.amount and q.used * 100 >= q.amount * rule.quota_percent]
    if not quotas:
        return
    named, plans = names([quota.subject for quota, _counter in quotas]), _plan_names()
    for quota, counter in quotas:
        spent = quota.used >= quota.amount
        words = {
            "name": line(named[quota.subject]),
            "limit": quota.limit,
            "percent": quota.used * 100 // quota.amount,
            "used": f"{quota.used:,}",
            "amount": f"{quota.amount:,}",
        }
        title = (
            _("%(name)s has used 100%% of the quota of %(limit)s")
            if spent
            else _("%(name)s has used %(percent)d%% of the quota of %(limit)s")
        )
        details = [
            (_("Client"), words["name"]),
            (_("Plan"), plans.get(quota.plan, quota.plan)),
            (_("Limit"), quota.limit),
            (_("Used"), _("%(used)s of %(amount)s") % words),
            (_("Starts again"), when(quota.ends_at)),
            (_("Past the quota"), _past(counter or counter_of(quota.counter))),
        ]
        # Only a calendar has periods to tell apart. Any other quota's end moves with each charge.
        periodic = counter_of(quota.counter).rate.algorithm is Algorithm.FIXED_WINDOW
        which = (quota.limit_id, quota.limit, periodic and quota.ends_at.timestamp())
        figures = {
            "client": words["name"],
            "limit": quota.limit,
            "used": quota.used,
            "amount": quota.amount,
            "percent": words["percent"],
            "resets_at": timestamp(quota.ends_at),
        }
        yield Finding(
            rule, title % words, details, quota.subject, which, escalated=spent, figures=figures
        )


def _past(quota: counters.Counter) -> str:
    if quota.overage is None:
        then = _("Calls are served as overage.")
    elif quota.overage:
        then = _("Up to %s more are served as overage, and then calls are refused.")
        then %= f"{quota.overage:,}"
    else:
        then = _("Calls are refused until it starts again.")
    has_credits = any(credit.units for credit in quota.credits)
    return _("Credits pay while they last. %s") % then if has_credits else then


def _keys(rule: AlertRule, now: datetime) -> Iterator[Finding]:
    return _expiring(rule, now, _on_plans(rule, "account__plan__slug"))


def _expiring(rule: AlertRule, now: datetime, chosen: Q) -> Iterator[Finding]:
    # A rotated key is meant to expire, so it matters only if it is still in use at the very end.
    in_use = Q(rotated_at=None, last_used_at__gt=now - IN_USE) | (
        Q(last_used_at__gt=F("rotated_at"))
        & Q(last_used_at__gt=F("expires_at") - 2 * _DAY, expires_at__lte=now + _DAY)
    )
    soon = Q(expires_at__gt=now, expires_at__lte=now + rule.days_before * _DAY)
    keys = APIKey.objects.filter(chosen, in_use, soon, revoked_at=None, account__suspended=False)
    for key in keys.select_related("account__plan").order_by("expires_at", "pk"):
        assert key.expires_at and key.last_used_at
        title = _('The key "%(key)s" of %(name)s expires on %(time)s') % {
            "key": line(key.name),
            "name": line(key.account),
            "time": when(key.expires_at),
        }
        advice = (
            _("It has been rotated, but the client still uses it. Ask them to switch.")
            if key.rotated_at
            else _("Rotate it and give the client the new secret, or put off its expiry.")
        )
        details = [
            (_("Client"), key.account),
            (_("Plan"), key.account.plan),
            (_("Key"), key),
            (_("Last used"), when(key.last_used_at)),
            (_("What to do"), advice),
        ]
        which = (key.pk, key.expires_at.timestamp(), bool(key.rotated_at))
        figures = {
            "client": line(key.account),
            "key": line(key.name),
            "expires_at": timestamp(key.expires_at),
        }
        yield Finding(rule, title, details, key.account.subject, which, figures=figures)


_DETECTORS: dict[str, Callable[[AlertRule, datetime], Iterator[Finding]]] = {
    Kind.CHRONIC: _chronic,
    Kind.SURGE: _surge,
    Kind.QUOTA: _quotas,
    Kind.KEY: _keys,
}
