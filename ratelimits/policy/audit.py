"""Turning saves and deletes of policy rows into Change rows."""

from typing import Any

from django.conf import settings
from django.core.exceptions import ObjectDoesNotExist
from django.db.models import Model, signals

from ratelimits import models, process
from ratelimits.models.changes import actor
from ratelimits.policy.cache import database
from ratelimits.policy.live import publish

_WATCHED = (
    models.Plan,
    models.Limit,
    models.Endpoint,
    models.Account,
    models.Membership,
    models.Override,
    models.APIKey,
    models.Rule,
    models.Ban,
    models.Controls,
)


def record(kind: str, object_id: object, action: str, summary: str, **where: int | None) -> None:
    author, named_action = actor.get()
    change = models.Change.objects.using(database()).create(
        kind=kind,
        object_id=str(object_id)[:64],
        action=named_action or action,
        author=author[:150],
        summary=summary,
        **where,
    )
    publish(change)


def _record_row(row: Any, action: str, details: str = "") -> None:
    if isinstance(row, models.Ban) and row.kind != row.Kind.BAN:
        return
    is_account, is_plan = isinstance(row, models.Account), isinstance(row, models.Plan)
    record(
        row._meta.model_name,
        row.user_id if isinstance(row, models.Membership) else row.pk,
        action,
        f"{row._meta.verbose_name} {_text(row)}{details}",
        account_id=row.pk if is_account else getattr(row, "account_id", None),
        plan_id=row.pk if is_plan else None if is_account else getattr(row, "plan_id", None),
    )


def _text(row: Any, field: str | None = None) -> str:
    try:
        value = getattr(row, field) if field else row
        text = "—" if value in (None, "") else str(value)
    except ObjectDoesNotExist:  # in the middle of loaddata, or of a cascading delete
        return "?"
    return text if len(text) <= 120 else f"{text[:120]}…"


def _before_save(sender: type[Model], instance: Any, using: str, **kwargs: Any) -> None:
    rows = sender._default_manager.using(using)
    instance._stored = rows.filter(pk=instance.pk).first() if instance.pk else None


def _saved(instance: Any, **kwargs: Any) -> None:
    before = instance.__dict__.pop("_stored", None)
    if before is None and isinstance(instance, models.Controls):
        before = models.Controls(pk=instance.pk)
    if before is None:
        _record_row(instance, "added")
        return
    edits = [
        f"{field.verbose_name}: {_text(before, field.name)} → {_text(instance, field.name)}"
        for field in instance._meta.concrete_fields
        if field.editable and field.value_from_object(before) != field.value_from_object(instance)
    ]
    _record_row(instance, "changed", f" ({'; '.join(edits)})" if edits else "")
    if isinstance(instance, models.Membership) and before.user_id != instance.user_id:
        _record_row(before, "deleted")


def _deleted(instance: Model, **kwargs: Any) -> None:
    _record_row(instance, "deleted")


def _members_added(instance: Any, action: str, reverse: bool, pk_set: Any, **kwargs: Any) -> None:
    if action == "post_add":  # add() sends no post_save; remove() does send post_delete
        users = [instance.pk] if reverse else pk_set
        for membership in models.Membership.objects.filter(user__in=users).select_related("user"):
            _record_row(membership, "added")


def _user_saved(instance: Any, created: bool, update_fields: Any, **kwargs: Any) -> None:
    if created or (update_fields and update_fields <= {"last_login", "password"}):
        return
    if models.APIKey.objects.using(database()).filter(user=instance, revoked_at=None).exists():
        action = "changed" if getattr(instance, "is_active", True) else "deactivated"
        record("user", instance.pk, action, f"user {_text(instance)}, who has keys")


def _migrated(app_config: Any, **kwargs: Any) -> None:
    if app_config.label == "ratelimits":  # also sent when a test flushes the database
        process.reset()


def connect() -> None:
    for model in _WATCHED:
        signals.pre_save.connect(_before_save, model)
        signals.post_save.connect(_saved, model)
        signals.post_delete.connect(_deleted, model)
    signals.m2m_changed.connect(_members_added, models.Membership)
    signals.post_save.connect(_user_saved, settings.AUTH_USER_MODEL)
    signals.post_migrate.connect(_migrated)
