"""Drawing statements up, from the usage that SQL holds."""

import itertools
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from datetime import datetime

from django.conf import settings
from django.db.models import Min, QuerySet, Sum
from django.utils import timezone

from ratelimits.conf import conf
from ratelimits.engine import clock
from ratelimits.engine.counters import COST, REQUESTS
from ratelimits.models import Account, Excess, MeterUsage, Statement
from ratelimits.models.billing.statements import Line
from ratelimits.models.history import moment
from ratelimits.reporting.billing.periods import Timeline, timelines
from ratelimits.reporting.usage import collection, meters
from ratelimits.reporting.usage.tallies import tallies

AT_ONCE = 1000  # accounts in one query


def of_account(account: Account, at: datetime | None = None) -> Statement:
    """The one whose period holds this time. An open one has all the usage that has come in."""
    if at is not None and not (
        isinstance(at, datetime) and timezone.is_aware(at) == settings.USE_TZ
    ):
        zone = "with" if settings.USE_TZ else "without"
        raise ValueError(f"`at` must be a datetime {zone} a time zone, not {at!r}.")
    when = at or moment(clock.now())
    account = Account.objects.get(pk=account.pk)  # this instance may be older than its plan
    if closed := account.statements.filter(closed=True, starts_at__lte=when, ends_at__gt=when):
        return closed[0]
    if conf().ENABLED:
        tallies().flush()
        collection.store_waiting()
    return fill([holding([account], when)[0]])[0]


def holding(accounts: Sequence[Account], at: datetime) -> list[Statement]:
    """For each account, the statement whose period holds this time. An open one has no lines."""
    histories, when = timelines(accounts), at.timestamp()
    later = Statement.objects.filter(account__in=accounts).exclude(closed=True, ends_at__lte=at)
    stored = {row.account_id: row for row in later.order_by("-starts_at")}  # the earliest of each
    firsts = first_starts([a for a in accounts if a.pk not in stored], histories)
    found = []
    for account in accounts:
        row, history = stored.get(account.pk), histories[account.pk]
        start = row.starts_at.timestamp() if row else firsts[account.pk]
        if when < start:  # it had no statements yet
            earliest = history.first_start(min(when, history.stretches[0].until - 1))
            found.append(draft(account, history, history.start_of(when, earliest), start))
        elif row and row.closed:
            found.append(row)
        else:
            start = history.start_of(when, start)
            found.append(draft(account, history, start))
            found[-1].pk = row.pk if row and row.starts_at == moment(start) else None
    return found


def first_starts(accounts: Sequence[Account], histories: dict[int, Timeline]) -> dict[int, float]:
    """Where their statements begin: with the period of their first usage, or else this one."""
    rows = MeterUsage.objects.filter(
        subject__in=[account.subject for account in accounts], span=MeterUsage.QUARTER_HOUR
    )
    first_used, now = dict(rows.values_list("subject").annotate(Min("start"))), moment(clock.now())
    return {
        a.pk: histories[a.pk].first_start(min(first_used.get(a.subject, now), now).timestamp())
        for a in accounts
    }


def draft(
    account: Account, history: Timeline, start: float, end_by: float = float("inf")
) -> Statement:
    """Unsaved, and with no lines. `start` and `end_by` are Unix times."""
    end = min(history.end_of(start), end_by)
    return Statement(
        account=account,
        subject=account.subject,
        slug=account.slug,
        name=account.name,
        external_id=account.external_id or "",
        starts_at=moment(start),
        ends_at=moment(end),
        due_at=moment(end),
        stored_terms=list(history.terms(start, end)),
    )


def redraft(rows: Sequence[Statement], histories: dict[int, Timeline]) -> list[Statement]:
    """Open rows, brought up to date with their accounts. The others are as they were."""
    found = []
    for row in rows:
        if row.account and not row.closed:
            found.append(draft(row.account, histories[row.account.pk], row.starts_at.timestamp()))
            found[-1].pk = row.pk
        else:
            found.append(row)
    return found


def current(rows: QuerySet[Statement]) -> Iterator[Statement]:
    """Any number of stored rows, brought up to date."""
    remaining = rows.select_related("account").iterator(AT_ONCE)
    while some := list(itertools.islice(remaining, AT_ONCE)):
        yield from brought_up_to_date(some)


def brought_up_to_date(rows: Sequence[Statement]) -> Sequence[Statement]:
    """Stored rows as they stand now, open ones with their lines."""
    accounts = (row.account for row in rows if row.account and not row.closed)
    return fill(redraft(rows, timelines(accounts)))


def fill(statements: Sequence[Statement]) -> Sequence[Statement]:
    """Give the open ones their lines, in two queries for each period among them."""
    by_period: dict[tuple[datetime, datetime], list[Statement]] = defaultdict(list)
    for statement in statements:
        if not statement.closed:
            by_period[statement.starts_at, statement.ends_at].append(statement)
    for (start, end), alike in by_period.items():
        lines = _lines(start, end, [statement.subject for statement in alike])
        for statement in alike:
            own = lines[statement.subject]
            statement.stored_lines = {meter: vars(line) for meter, line in own.items()}
    return statements


def _lines(start: datetime, end: datetime, subjects: Collection[str]) -> dict[str, dict[str, Line]]:
    # Read first, so that usage which is stored meanwhile can only add to what is included.
    excess = Excess.objects.filter(subject__in=subjects, start__gte=start, start__lt=end)
    by_meter = excess.values_list("subject", "meter")
    past_quota = list(by_meter.annotate(Sum("from_credits"), Sum("overage")))
    lines = {who: defaultdict(Line, {REQUESTS: Line(), COST: Line()}) for who in subjects}
    for subject, meter, label, plan, late, units in meters.between(start, end, subjects):
        line = lines[subject][meter]
        line.used += units
        line.late += units if late else 0
        line.by_plan[plan] = line.by_plan.get(plan, 0) + units
        if label:
            line.by_label[label] = line.by_label.get(label, 0) + units
    for subject, meter, from_credits, overage in past_quota:
        line = lines[subject][meter]
        line.from_credits, line.overage = int(from_credits), int(overage)
    return {subject: dict(own) for subject, own in lines.items()}
