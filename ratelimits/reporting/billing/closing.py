"""Closing statements. Every account has one open row, and closing it opens the next."""

import logging
from collections.abc import Sequence
from typing import Any

from django.db import connections
from django.db.models import F
from django.db.models.signals import post_save, pre_delete

from ratelimits.engine import clock
from ratelimits.models import Account, Run, Statement
from ratelimits.reporting.billing import statements
from ratelimits.reporting.billing.periods import timelines
from ratelimits.reporting.billing.statements import AT_ONCE
from ratelimits.reporting.usage import meters
from ratelimits.signals import statement_closed

logger = logging.getLogger("ratelimits")
_DRAFTED = (
    *("slug", "name", "external_id", "ends_at", "due_at"),
    *("closed", "stored_terms", "stored_lines"),
)


def close_due() -> None:
    """Runs may overlap or repeat."""
    while _open_first():
        pass
    while _close_some():
        pass
    _announce()


def _open_first() -> bool:
    new = Account.objects.filter(statements=None).order_by()
    if not (some := list(new.values_list("pk", flat=True)[:AT_ONCE])):
        return False
    with Run.lock():
        _open(list(new.filter(pk__in=some)))
    return True


def _open(accounts: Sequence[Account]) -> None:
    histories = timelines(accounts)
    starts = statements.first_starts(accounts, histories)
    Statement.objects.bulk_create(
        statements.draft(account, histories[account.pk], starts[account.pk]) for account in accounts
    )


def _close_some() -> bool:
    complete = meters.complete_until()
    due = Statement.objects.filter(closed=False, due_at__lte=complete).order_by("due_at", "pk")
    if not due.exists():
        return False
    with Run.lock() as using:
        rows = list(due.select_related("account")[:AT_ONCE])
        histories = timelines(row.account for row in rows if row.account)
        drafts = statements.redraft(rows, histories)
        ended = statements.fill([draft for draft in drafts if draft.ends_at <= complete])
        for statement in ended:
            statement.closed = True
        _rewrite(using, drafts)
        Statement.objects.bulk_create(
            statements.draft(s.account, histories[s.account.pk], s.ends_at.timestamp())
            for s in ended
            if s.account
        )
    return True


def _rewrite(using: str, rows: Sequence[Statement]) -> None:
    """As an upsert, which is many times faster than `bulk_update`."""
    names_key = connections[using].features.supports_update_conflicts_with_target
    Statement.objects.bulk_create(
        rows,
        update_conflicts=True,
        update_fields=_DRAFTED,
        unique_fields=["pk"] if names_key else None,
    )


def _announce() -> None:
    """Each is claimed before it is sent, so that two runs never both send it."""
    untold = Statement.objects.filter(closed=True, due_at__isnull=False)
    if not statement_closed.has_listeners(Statement):
        untold.update(due_at=None)
        return
    while some := list(untold.select_related("account").order_by("due_at", "pk")[:AT_ONCE]):
        for statement in some:
            if untold.filter(pk=statement.pk).update(due_at=None):
                _send(statement)


def _send(statement: Statement) -> None:
    for receiver, result in statement_closed.send_robust(Statement, statement=statement):
        if isinstance(result, Exception):
            logger.error("%r failed on statement %d, of %s.", receiver, statement.pk, statement)


def follow_accounts() -> None:
    post_save.connect(_account_saved, Account)
    pre_delete.connect(_account_deleted, Account)


def _account_saved(instance: Account, **kwargs: Any) -> None:
    if instance.terms_changed:  # its period may now end sooner
        instance.statements.filter(closed=False).update(due_at=F("starts_at"))


def _account_deleted(instance: Account, using: str, **kwargs: Any) -> None:
    """Its last statements close when they would have, so they need what the account knows."""
    history, now = timelines([instance])[instance.pk], clock.now()
    if row := instance.statements.filter(closed=False).first():
        start = row.starts_at.timestamp()
    else:
        start = statements.first_starts([instance], {instance.pk: history})[instance.pk]
    drafts = [statements.draft(instance, history, start)]
    while (start := drafts[-1].ends_at.timestamp()) <= now:
        drafts.append(statements.draft(instance, history, start))
    if row:
        drafts[0].pk = row.pk
    for draft in drafts:
        draft.account = None
    _rewrite(using, drafts)
