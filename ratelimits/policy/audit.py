"""Turning edits into Change rows. Every model that inherits `Checked` is recorded by itself."""

from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial
from typing import Any

from django.apps import apps
from django.conf import settings
from django.db import transaction
from django.db.models import Model, Q, QuerySet, signals
from django.utils import timezone
from django.utils.translation import gettext as _

from ratelimits import models, runtime
from ratelimits.models.base import Checked
from ratelimits.models.changes import Edit, actor
from ratelimits.models.customers.accounts import moving_in_bulk
from ratelimits.models.users import are_ours
from ratelimits.policy.cache import database
from ratelimits.policy.live import publish
from ratelimits.policy.values import edits, in_words, shortened, summarized, text_of

_OWNERS: dict[type[Model], str] = {models.Account: "account_id", models.Plan: "plan_id"}
_collected: ContextVar[list[models.Change] | None] = ContextVar("ratelimits_changes", default=None)


def watched() -> list[type[Model]]:
    ours = apps.get_app_config("ratelimits").get_models()
    return [model for model in ours if issubclass(model, Checked | models.Ban)]


def record(
    kind: str,
    object_id: object,
    action: str,
    summary: str,
    edits: Iterable[Edit] = (),
    **where: int | None,
) -> None:
    """For an action that saves no row, such as a reset. `where` is account_id or plan_id."""
    _save(_change(kind, object_id, action, summary, edits, **where))


@contextmanager
def collecting() -> Iterator[list[models.Change]]:
    """The changes that are recorded inside the block."""
    changes: list[models.Change] = []
    token = _collected.set(changes)
    try:
        yield changes
    finally:
        _collected.reset(token)


@contextmanager
def comparing(rows: QuerySet[Any]) -> Iterator[None]:
    """Record what the block does to rows of a model that is not watched, such as alerts."""
    table = rows.model._base_manager
    before = {} if rows.model in watched() else table.in_bulk([row.pk for row in rows])
    yield
    after = table.in_bulk(before)
    for pk, old in before.items():
        if found := edits(old, after.get(pk)):
            _save(describe(after.get(pk, old), "changed" if pk in after else "deleted", found))


def describe(row: Any, action: str, found: list[Edit]) -> models.Change:
    """The unsaved record of what was done to a row."""
    is_account, is_plan = isinstance(row, models.Account), isinstance(row, models.Plan)
    return _change(
        row._meta.model_name,
        getattr(row, _id_field(type(row))),
        action,
        _title(row) + (f" ({summarized(found)})" if found and action == "changed" else ""),
        found,
        account_id=row.pk if is_account else getattr(row, "account_id", None),
        plan_id=row.pk if is_plan else None if is_account else getattr(row, "plan_id", None),
    )


def about(rows: QuerySet[Any], since: int) -> list[models.Change]:
    """The changes, with an id above `since`, to these rows and to what belongs to them."""
    recent = models.Change.objects.filter(pk__gt=since).order_by("pk")
    if owner := _OWNERS.get(rows.model):
        return list(recent.filter(Q((f"{owner}__in", rows.order_by().values("pk")))))
    changes = list(recent.filter(kind=rows.model._meta.model_name))
    ids = set(map(str, rows.values_list(_id_field(rows.model), flat=True))) if changes else ()
    return [change for change in changes if change.object_id in ids]


def lookups_of(row: Model) -> dict[str, Any]:
    """The filter on Change that finds what was done to this row, and to what belongs to it."""
    if owner := _OWNERS.get(type(row)):
        return {owner: row.pk}
    return {"kind": row._meta.model_name, "object_id": getattr(row, _id_field(type(row)))}


def latest() -> int:
    """The id to give to `about` later, to learn what has happened since now."""
    ids = models.Change.objects.order_by("-pk").values_list("pk", flat=True)
    return ids.first() or 0


def _id_field(model: type[Model]) -> str:
    return "user_id" if model is models.Membership else "pk"


def _change(
    kind: str, object_id: object, action: str, summary: str, found: Iterable[Edit], **where: Any
) -> models.Change:
    author, named_action = actor.get()
    return models.Change(
        kind=kind,
        object_id=str(object_id)[:64],
        action=named_action or action,
        author=author[:150],
        summary=summary,
        edits=list(found),
        **where,
    )


def _save(change: models.Change) -> None:
    change.at = timezone.now()
    change.save()
    if (collected := _collected.get()) is not None:
        collected.append(change)
    publish(change)


def _record_row(row: Any, change: models.Change, raw: bool = False) -> None:
    if isinstance(row, models.Ban) and row.kind != row.Kind.BAN:
        return
    if raw:  # loaddata may be loading Change rows too, whose ids a new one must not take
        publish(change)
        transaction.on_commit(partial(_save, change), database())
    else:
        _save(change)


def _title(row: Any) -> str:
    if isinstance(row, models.Controls):
        return str(row)
    title = f"{row._meta.verbose_name} {shortened(text_of(row))}"
    if isinstance(row, models.Limit):
        return f"{title} [{text_of(row, 'place')}]"
    return f"{title} [{text_of(row, 'account')}]" if getattr(row, "account_id", None) else title


def _stored(row: Any) -> Any:
    return type(row)._base_manager.filter(pk=row.pk).first() if row.pk else None


def _before_save(instance: Any, using: str, **kwargs: Any) -> None:
    if using == database():
        instance._stored = _stored(instance)


def _saved(instance: Any, using: str, raw: bool, **kwargs: Any) -> None:
    if using != database():
        return
    before, after = vars(instance).pop("_stored", None), _stored(instance)
    if before is None and isinstance(after, models.Controls):
        before = models.Controls(pk=after.pk)
    _record_row(after, describe(after, "changed" if before else "added", edits(before, after)), raw)
    owner = "user_id" if isinstance(after, models.Membership) else "account_id"
    if getattr(before, owner, None) not in (None, getattr(after, owner, None)):
        # Whoever had it must hear of that too.
        _record_row(before, describe(before, "moved", edits(before, after)), raw)


def _before_delete(instance: Any, using: str, **kwargs: Any) -> None:
    """Described now, while the rows that go with it can still be named."""
    if using == database():
        instance._deletion = describe(instance, "deleted", edits(instance, None))


def _deleted(instance: Any, **kwargs: Any) -> None:
    if change := vars(instance).pop("_deletion", None):
        _record_row(instance, change)


def _members_added(instance: Any, action: str, reverse: bool, pk_set: Any, **kwargs: Any) -> None:
    if action == "post_add":  # add() sends no post_save; remove() does send post_delete
        users = [instance.pk] if reverse else pk_set
        members = models.Membership.objects.filter(user__in=users)
        for membership in members.select_related("user", "account"):
            _save(describe(membership, "added", edits(None, membership)))


def _list_changed(sender: Any, instance: Any, action: str, reverse: bool, **kwargs: Any) -> None:
    """For a many-to-many field, such as an alert rule's plans."""
    if reverse or kwargs["using"] != database():
        return
    field = next(f for f in instance._meta.many_to_many if f.remote_field.through is sender)
    listed = ", ".join(map(str, getattr(instance, field.name).using(database())))
    if action.startswith("pre_"):
        instance._listed = listed
    elif (old := vars(instance).pop("_listed")) != listed:
        change = describe(instance, "changed", [Edit(str(field.verbose_name), old, listed)])
        # loaddata sets such lists too, and it names no author.
        _record_row(instance, change, raw=not change.author)


def _moving_in_bulk(accounts: QuerySet[Any], plan: models.Plan, **kwargs: Any) -> None:
    """Each account gets an entry. Processes hear only of the sums, one for each plan left."""
    moving = list(accounts.order_by().values_list("pk", "name", "plan", "plan__name"))
    each, noun, field = [], str(models.Account._meta.verbose_name), _("plan")
    for pk, name, _old_id, old in moving:
        found = [Edit(field, old, plan.name)]
        summary = f"{noun} {shortened(name)} ({summarized(found)})"
        each.append(_change("account", pk, "moved", summary, found, account_id=pk))
    models.Change.objects.bulk_create(each, batch_size=2000)
    for (old_id, old), count in Counter(row[2:] for row in moving).items():
        summary = _("%(count)s accounts (plan: %(old)s → %(new)s)")
        summary %= {"count": f"{count:,}", "old": old, "new": plan.name}
        record("accounts", old_id, "moved", summary, [Edit(field, old, plan.name)], plan_id=old_id)


def _user_saved(instance: Any, created: bool, update_fields: Any, **kwargs: Any) -> None:
    if created or kwargs["raw"] or (update_fields and update_fields <= {"last_login", "password"}):
        return
    if not are_ours():
        return
    if not models.APIKey.objects.filter(user=instance, revoked_at=None).exists():
        return
    active = getattr(instance, "is_active", True)
    action = "reactivated" if active else "deactivated"
    past = models.Change.objects.filter(kind="user", object_id=str(instance.pk))
    last = past.filter(action__endswith="activated").order_by("-pk").values_list("action").first()
    if action == "deactivated" or last == ("deactivated",):  # no other edit matters to a key
        edit = Edit("active", in_words(not active), in_words(active))
        record("user", instance.pk, action, f"user {instance}, who has keys", [edit])


def _migrated(app_config: Any, **kwargs: Any) -> None:
    if app_config.label == "ratelimits":  # also sent when a test flushes the database
        runtime.reset_schema()


def connect() -> None:
    for model in watched():
        signals.pre_save.connect(_before_save, model)
        signals.post_save.connect(_saved, model)
        signals.pre_delete.connect(_before_delete, model)
        signals.post_delete.connect(_deleted, model)
        for field in model._meta.many_to_many:
            through = field.remote_field.through
            receiver = _members_added if through is models.Membership else _list_changed
            signals.m2m_changed.connect(receiver, through)
    signals.post_save.connect(_user_saved, settings.AUTH_USER_MODEL)
    moving_in_bulk.connect(_moving_in_bulk)
    signals.post_migrate.connect(_migrated)
