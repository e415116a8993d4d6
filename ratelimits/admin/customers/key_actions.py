"""Rotating and revoking keys, and the page that shows a new key's secret."""

from datetime import timedelta
from typing import Any

from django import forms
from django.contrib import messages
from django.http import HttpRequest, HttpResponse
from django.shortcuts import redirect
from django.urls import reverse
from django.utils.translation import gettext_lazy as _
from django.utils.translation import ngettext
from django.views.decorators.debug import sensitive_variables

from ratelimits.admin.editing.actions import Action
from ratelimits.admin.editing.pages import ModelAdmin
from ratelimits.conf import conf
from ratelimits.models import APIKey, Submission, tokens
from ratelimits.models.keys import OVERLAP
from ratelimits.policy.values import in_words
from ratelimits.preview import State
from ratelimits.views import submissions


@sensitive_variables()
def show_secret(admin: ModelAdmin, request: HttpRequest, secret: str, **context: Any) -> Any:
    """Rendered here and now, so that no later failure can report the template's context."""
    key = APIKey.objects.get(digest=tokens.digest(secret))
    onward = _home(admin)
    if admin.has_view_or_change_permission(request, key):
        onward = admin.url("apikey_change", key.pk)
    context |= {"key": key, "secret": secret, "onward": onward}
    context["header"] = conf().API_KEY_HEADER
    return admin.render(request, "apikey/secret", _("Copy the key now"), context).render()


@sensitive_variables()
def show_secret_again(admin: ModelAdmin, request: HttpRequest, **context: Any) -> Any:
    key, secret = submissions.issued_key(request)
    if key is None or not admin.has_add_permission(request):
        return None
    if secret:
        return show_secret(admin, request, secret, **context)
    text = _("That form has already issued the key %s, whose secret cannot be shown again.")
    messages.warning(request, text % key)
    return redirect(_home(admin))


def _home(admin: ModelAdmin) -> str:
    """A page that opens for staff who may issue keys, but not see them."""
    return reverse("admin:app_list", args=["ratelimits"], current_app=admin.admin_site.name)


class Rotate(Action):
    name = "rotate"
    title, button = _("Rotate the key"), _("Rotate")

    overlap = forms.TypedChoiceField(
        label=_("The old key keeps working for"),
        coerce=lambda hours: timedelta(hours=int(hours)),
        choices=(
            (0, _("no time: it stops now")),
            (1, _("an hour")),
            (24, _("a day")),
            (7 * 24, _("7 days")),
            (30 * 24, _("30 days")),
        ),
        initial=OVERLAP // timedelta(hours=1),
    )

    @property
    def explanation(self) -> str:
        text = _(
            "A new key replaces this one. It has the same account, user, scopes, networks, "
            "lifetime and budget."
        )
        if not self.row.expires_at:
            return str(text)
        ends = _("The old key expires at %s, and no overlap makes it last longer.")
        return f"{text} {ends % in_words(self.row.expires_at)}"

    def allowed(self) -> bool:
        admin: Any = self.admin
        return bool(
            admin.has_add_permission(self.request) and admin.may_hold(self.request, self.row)
        )

    def obstacles(self) -> list[str]:
        if self.row.revoked_at:
            return [str(_("A revoked key cannot be rotated. Issue a new one."))]
        if self.row.rotated_at:
            return [str(_("This key has been rotated already. Rotate its successor."))]
        return []

    @sensitive_variables()
    def perform(self) -> None:
        overlap, seed = self.cleaned_data["overlap"], submissions.seed(self.request)
        self._secret = self.rows.get().rotate(overlap, self.request.user, seed)[1]
        self.admin.log_change(self.request, self.row, str(_("Rotated.")))

    def _old_key(self) -> dict[str, Any]:
        old = self.rows.get()
        overlap = self.cleaned_data["overlap"] if self.is_valid() else timedelta(0)
        return {"old": old, "cut_short": old.expires_at < old.rotated_at + overlap}

    def response(self) -> Any:
        return show_secret(self.admin, self.request, vars(self).pop("_secret"), **self._old_key())

    def repeated(self, first: Submission) -> HttpResponse:
        again = show_secret_again(self.admin, self.request, **self._old_key())
        return again or super().repeated(first)


class Revoke(Action):
    name = "revoke"
    title, button = _("Revoke for good?"), _("Yes, revoke")
    explanation = _("A revoked key stops working at once, and cannot be brought back.")

    def allowed(self) -> bool:
        """Even for a key whose user has more rights, since stopping it gains nothing."""
        return self.admin.has_change_permission(self.request)

    def obstacles(self) -> list[str]:
        return [] if self.rows.filter(revoked_at=None).exists() else [str(_("Revoked already."))]

    def expected(self, before: State) -> State:
        return before.without(self.rows.only("pk"))

    def perform(self) -> None:
        self._keys = list(self.rows.filter(revoked_at=None))
        for key in self._keys:
            key.revoke(by=self.request.user)
            self.admin.log_change(self.request, key, str(_("Revoked.")))

    def outcome(self) -> str:
        stored = APIKey.objects.in_bulk([key.pk for key in self._keys])
        count = sum(bool(key.revoked_at) for key in stored.values())
        return ngettext("%d key was revoked.", "%d keys were revoked.", count) % count
