"""Whose the quotas in SQL are, and so which terms they are on, with no request to tell."""

from collections import defaultdict
from collections.abc import Collection, Iterator

from django.db.models import Max, Q
from django.db.models.functions import Coalesce

from ratelimits.models import APIKey, Membership, PastTerms, Quota, Span, Usage
from ratelimits.policy.callers import Caller, Tenant, read_accounts, read_keys, read_users
from ratelimits.policy.limits import plan_of, subject_of
from ratelimits.policy.live import policy
from ratelimits.reporting.usage.ledger import Ledger
from ratelimits.reporting.usage.ledger.rows import BySubject, counter_of
from ratelimits.reporting.usage.upserts import chunks
from ratelimits.subjects import Kind, Subject


def subjects_of(accounts: Collection[int]) -> dict[str, int]:
    """Each subject that these accounts' limits can count, with its account."""
    keys = APIKey.objects.filter(account__in=accounts)
    lineages = keys.values_list(Coalesce("lineage", "pk", output_field=APIKey._meta.pk), "account")
    members = Membership.objects.filter(account__in=accounts).values_list("user", "account")
    return {
        **{Kind.ACCOUNT.of(pk): pk for pk in accounts},
        **{Kind.KEY.of(lineage): account for lineage, account in lineages},
        **{Kind.USER.of(user): account for user, account in members},
    }


def with_callers(using: str, stored: BySubject) -> Iterator[tuple[str, Caller, list[Quota]]]:
    """Each subject's rows, one group at a time, and a caller that is on their terms.

    Without those of a deleted account, key or plan, and of a key or user that calls for a tenant.
    """
    snapshot = policy().current()
    callers = _read_callers(using, [subject for subject, rows in stored.items() if rows])
    accounts = [caller.account.id for caller in callers.values() if caller.account]
    past = PastTerms.objects.using(using).filter(account__in=accounts)
    had = set(past.values_list("account", "plan"))
    seen_on = _tenants_plans(using, [subject for subject in stored if Kind.TENANT.holds(subject)])
    for subject, rows in stored.items():
        for own in _by_group(rows):
            caller, kind = callers.get(subject), Subject(subject).kind
            if caller and kind is Kind.ACCOUNT:
                yield subject, caller, own
                continue
            slug = seen_on.get(subject) or max(own, key=lambda row: Ledger.of(row).latest).plan
            last = snapshot.by_slug.get(slug)
            if last and kind in (Kind.TENANT, Kind.EVERYONE):
                yield subject, Caller(Subject(subject), tenant=Tenant("", last.slug)), own
            elif caller:
                has_left = last and caller.account and (caller.account.id, last.id) in had
                if has_left or last in (None, plan_of(snapshot, caller)):
                    yield subject, caller, own


def _tenants_plans(using: str, tenants: Collection[str]) -> dict[str, str]:
    """The slug that each last called under, if that was lately. The plan may have no quota."""
    recent = Usage.objects.using(using).filter(subject__in=tenants, span=Span.MINUTE)
    seen = recent.values_list("subject", "plan").annotate(last=Max("start")).order_by("last")
    return {subject: plan for subject, plan, _ in seen}


def _by_group(rows: list[Quota]) -> list[list[Quota]]:
    groups = defaultdict(list)
    for row in rows:
        groups[counter_of(row.counter).group].append(row)
    return list(groups.values())


def _read_callers(using: str, subjects: Collection[str]) -> dict[str, Caller]:
    """For those that are an account, a key or a user."""
    accounts, keys, users = (
        [Subject(subject).id for subject in subjects if kind.holds(subject)]
        for kind in (Kind.ACCOUNT, Kind.KEY, Kind.USER)
    )
    owners = read_accounts(using, [*map(int, accounts)])
    found: dict[str, Caller] = {caller.subject: caller for _, caller in owners}
    chains = APIKey.objects.using(using).filter(Q(pk__in=keys) | Q(lineage__in=keys))
    for digests in chunks([*filter(None, chains.values_list("digest", flat=True))]):
        found |= {subject_of("key", caller, ""): caller for _, caller in read_keys(using, digests)}
    return found | {Kind.USER.of(pk): caller for pk, caller in read_users(using, users)}
