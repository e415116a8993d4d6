"""The record of policy edits: an audit trail for staff, and news for the other processes."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import NamedTuple

from django.db import models
from django.utils import timezone
from django.utils.translation import gettext_lazy as _
from django.utils.translation import gettext_noop

# Stored in English, and translated when shown.
ACTIONS = (
    *(gettext_noop("added"), gettext_noop("changed"), gettext_noop("moved")),
    *(gettext_noop("deleted"), gettext_noop("deactivated"), gettext_noop("expired")),
    *(gettext_noop("issued"), gettext_noop("rotated"), gettext_noop("revoked")),
    *(gettext_noop("imported"), gettext_noop("lifted"), gettext_noop("reset")),
    gettext_noop("reactivated"),
)

actor: ContextVar[tuple[str, str]] = ContextVar("ratelimits_actor", default=("", ""))


@contextmanager
def acting(by: object, action: str = "") -> Iterator[None]:
    """Record edits made inside as the work of `by`, a user or a name."""
    token = actor.set((actor.get()[0] if by is None else str(by), action))
    try:
        yield
    finally:
        actor.reset(token)


class Edit(NamedTuple):
    """One field's old and new value, in words."""

    field: str
    old: str
    new: str


class Change(models.Model):
    """Ids are plain values, so that the record outlives what it speaks of."""

    at = models.DateTimeField(_("when"), default=timezone.now, db_index=True)
    author = models.CharField(_("author"), max_length=150, blank=True)
    action = models.CharField(_("action"), max_length=20)
    kind = models.CharField(_("kind"), max_length=20)  # the model's name, or "user"
    object_id = models.CharField(max_length=64)
    account_id = models.PositiveBigIntegerField(null=True, db_index=True)
    plan_id = models.PositiveBigIntegerField(null=True)
    summary = models.TextField(_("summary"))
    edits = models.JSONField(default=list, db_default=[], blank=True)  # each an Edit

    class Meta:
        verbose_name = _("change")
        verbose_name_plural = _("changes")
        ordering = ("-at", "-pk")
        default_permissions = ("view",)
        indexes = (models.Index(fields=("kind", "object_id"), name="ratelimits_change_of"),)

    def __str__(self) -> str:
        return f"{self.action} {self.summary}"


class Submission(models.Model):
    """An admin form that has been acted on, so that sending it again does nothing."""

    LOCK = "lock"  # the digest of one more row, which every edit by staff locks

    digest = models.CharField(max_length=64, primary_key=True)
    at = models.DateTimeField(default=timezone.now, db_index=True)
    led_to = models.TextField(blank=True)  # the address that its answer redirected to

    class Meta:
        default_permissions = ()
