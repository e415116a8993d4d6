"""Alert channels in the admin. A URL or a secret can be typed in, and is never shown again."""

from collections.abc import Iterator
from typing import Any

from django import forms
from django.contrib import admin, messages
from django.core.exceptions import PermissionDenied, ValidationError
from django.db.models import OuterRef, QuerySet, Subquery
from django.http import HttpRequest
from django.utils.decorators import method_decorator
from django.utils.html import escape
from django.utils.translation import gettext_lazy as _
from django.utils.translation import ngettext
from django.views.decorators.debug import sensitive_post_parameters, sensitive_variables

from ratelimits.admin.alerts.sending import SendsTests
from ratelimits.admin.base import PolicyForm
from ratelimits.admin.editing.actions import changed_meanwhile
from ratelimits.admin.editing.attempts import Held
from ratelimits.admin.editing.deleting import Delete
from ratelimits.admin.editing.versions import Conflict
from ratelimits.models import Alert, AlertChannel, AlertRule, Delivery
from ratelimits.models.changes import Edit
from ratelimits.policy.values import HIDDEN
from ratelimits.reporting.alerts.channels import kinds
from ratelimits.reporting.alerts.sending import recipients
from ratelimits.reporting.alerts.sending.recipients import Recipient

SECRETS = AlertChannel.secret_fields
_UNSEEN = forms.PasswordInput({"class": "vTextField", "autocomplete": "new-password"})


class AlertChannelForm(PolicyForm):
    class Meta:
        widgets = {
            "kind": forms.HiddenInput,
            "recipients": forms.Textarea({"rows": 2, "class": "vLargeTextField"}),
            **dict.fromkeys(SECRETS, _UNSEEN),
        }

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        kind = kinds().get(self.instance.kind or self["kind"].value())
        for name in self.fields.keys() & (kind.fields if kind else ()):
            assert kind
            field = self.fields[name]
            field.help_text = escape(kind.fields[name])
            kept = name in SECRETS and bool(self.initial.pop(name, ""))
            field.required = not (kept or name in kind.optional)
            if kept:
                field.widget.attrs["placeholder"] = _("Saved. Leave empty to keep it.")

    def clean(self) -> dict[str, Any]:
        super().clean()
        typed, stored = self.cleaned_data, self.instance
        # Or whoever can edit a channel could have its secret sent to a server of their own.
        moved = stored.secret and typed.get("url") not in (None, "", stored.url)
        if moved and typed.get("secret") == "":
            self.add_error("secret", _("To change the URL, enter the secret again."))
        for name in SECRETS:
            if typed.get(name) == "":
                typed[name] = getattr(stored, name)
        if not self.errors:
            given = {name: typed.get(name, "") for name in recipients.FIELDS}
            channel = AlertChannel(kind=stored.kind or typed["kind"], **given)
            try:
                if typed["enabled"] or not stored.pk or set(self.changed_data) & set(given):
                    recipients.clean(channel)
            except ValidationError as error:
                self.add_error(None, error)
        return typed


class DeleteChannels(Delete):
    @property
    def explanation(self) -> str:
        return " ".join([super().explanation, *_without(self.doomed)])


def _without(channels: list[AlertChannel]) -> Iterator[str]:
    """What is lost while these channels send nothing."""
    ids = [channel.pk for channel in channels]
    for rule in AlertRule.objects.filter(enabled=True, channels__in=ids).distinct():
        if all(to.destination_id in ids for to in recipients.of_rule(rule)):
            yield _('The rule "%(name)s" is left with nobody to tell.') % {"name": rule}
    following = [c.pk for c in channels if Recipient(c.kind).follows_alerts]
    followed = Alert.objects.unresolved().filter(deliveries__destination_id__in=following)
    if count := followed.distinct().count():
        yield ngettext(
            "%(count)d alert that was sent there is not resolved yet. Close it there by hand.",
            "%(count)d alerts that were sent there are not resolved yet. Close them there by hand.",
            count,
        ) % {"count": count}


@admin.register(AlertChannel)
class AlertChannelAdmin(SendsTests):
    form = AlertChannelForm
    delete_action = DeleteChannels
    list_display = ("name", "label", "used_by", "last_message", "enabled")

    def get_queryset(self, request: HttpRequest) -> QuerySet[AlertChannel]:
        last = Delivery.objects.filter(destination_id=OuterRef("pk"), attempts__gt=0)[:1]
        outcome = {f"last_{name}": Subquery(last.values(name)) for name in ("state", "error")}
        rows: QuerySet[AlertChannel] = super().get_queryset(request).annotate(**outcome)
        return rows.prefetch_related("rules")

    def lookup_allowed(self, lookup: str, value: str, request: Any = None) -> bool:
        """Filtering the list by `secret__startswith` would give a secret away."""
        return not lookup.startswith(SECRETS) and super().lookup_allowed(lookup, value, request)

    def get_fields(self, request: HttpRequest, obj: AlertChannel | None = None) -> Any:
        kind = kinds().get(obj.kind if obj else _chosen(request))
        editable = obj is None or self.has_change_permission(request, obj)
        own = [name for name in (kind.fields if kind else ()) if editable or name not in SECRETS]
        events = ["customer_events"] if kind is kinds()["webhook"] else []
        return ["label" if obj else "kind", "name", *own, "is_default", *events, "enabled"]

    def get_readonly_fields(self, request: HttpRequest, obj: AlertChannel | None = None) -> Any:
        return ["label"] if obj else []

    @method_decorator(sensitive_post_parameters(*SECRETS))
    @sensitive_variables()
    def changeform_view(self, request: HttpRequest, *args: Any, **kwargs: Any) -> Any:
        return super().changeform_view(request, *args, **kwargs)

    def add_view(self, request: HttpRequest, form_url: str = "", extra_context: Any = None) -> Any:
        """The kind is chosen first, since it decides what there is to fill in."""
        if kind := kinds().get(_chosen(request)):
            title = _("Add a channel: %(kind)s") % {"kind": kind.label}
            return super().add_view(request, form_url, {"title": title, **(extra_context or {})})
        if not self.has_add_permission(request):
            raise PermissionDenied
        return self.render(request, "alertchannel/kinds", _("Add a channel"), {"kinds": kinds()})

    def save_form(self, request: HttpRequest, form: Any, change: bool) -> Any:
        """The form's version cannot hold a secret, so a colleague's new one is found in Changes."""
        typed = {str(form[name].label) for name in SECRETS if name in form.changed_data}
        meanwhile = changed_meanwhile(request, AlertChannel.objects.filter(pk=form.instance.pk))
        theirs = {Edit(*edit).field.lower() for change in meanwhile for edit in change.edits}
        if both := sorted(label for label in typed if label.lower() in theirs):
            raise Held(conflicts=[Conflict(label, HIDDEN, HIDDEN, True) for label in both])
        return super().save_form(request, form, change)

    def report(self, request: HttpRequest, row: AlertChannel) -> None:
        if not row.enabled:
            for text in _without([row]):
                messages.warning(request, text)

    def test_recipients(self, row: AlertChannel | None) -> list[Recipient]:
        return recipients.of_channel(row) if row else []

    @admin.display(description=_("kind"), ordering="kind")
    def label(self, channel: AlertChannel) -> str:
        return str(kinds()[channel.kind].label) if channel.kind in kinds() else channel.kind

    @admin.display(description=_("gets"))
    def used_by(self, channel: AlertChannel) -> str:
        default = [str(_("alerts that have no rule"))] * channel.is_default
        return ", ".join([*map(str, channel.rules.all()), *default]) or str(_("Nothing yet"))

    @admin.display(description=_("last message"))
    def last_message(self, channel: Any) -> str:
        state = Delivery.State(channel.last_state).label if channel.last_state else _("None yet")
        return f"{state}: {channel.last_error}" if channel.last_error else str(state)


def _chosen(request: HttpRequest) -> str:
    return request.POST.get("kind") or request.GET.get("kind", "")
