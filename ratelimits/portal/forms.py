"""What a manager fills in to issue, cap and rotate keys."""

from datetime import timedelta
from typing import Any

from django import forms
from django.utils import timezone
from django.utils.translation import gettext_lazy as _
from django.utils.translation import ngettext

from ratelimits.core.grants import caps
from ratelimits.core.grants.rights import Grant, earliest
from ratelimits.models.base import read_networks
from ratelimits.models.keys import LIFETIME, OVERLAP
from ratelimits.views import submissions

_LIFETIMES = (30, LIFETIME.days, 365)
_LONGEST = "longest"


def _days(number: int) -> str:
    return ngettext("In %d day", "In %d days", number) % number


class Form(forms.Form):
    def __init__(self, grant: Grant, data: Any) -> None:
        super().__init__(data, label_suffix="")
        self.grant = grant


class SecretForm(Form):
    """Its random token decides the secret, so sending it twice makes one key."""

    def __init__(self, grant: Grant, data: Any) -> None:
        super().__init__(grant, data)
        self.fields[submissions.TOKEN] = forms.CharField(
            min_length=32, widget=forms.HiddenInput, initial=submissions.new_token()
        )


class IssueForm(SecretForm):
    name = forms.CharField(label=_("Name"), max_length=100, help_text=_("What the key is for."))
    scopes = forms.MultipleChoiceField(
        label=_("Scopes"), required=False, widget=forms.CheckboxSelectMultiple
    )
    expires_at = forms.ChoiceField(label=_("Expires"))
    networks = forms.CharField(
        label=_("Allowed networks"),
        required=False,
        max_length=20_000,
        widget=forms.Textarea({"rows": 2, "spellcheck": "false"}),
        help_text=_("Such as 203.0.113.0/24, one on a line. Empty for anywhere."),
    )
    as_user = forms.BooleanField(
        label=_("Acts as me"),
        required=False,
        initial=True,
        help_text=_("Such a key is revoked if you leave the account."),
    )

    def __init__(self, grant: Grant, data: Any) -> None:
        super().__init__(grant, data)
        fields: dict[str, Any] = self.fields
        fields["scopes"].choices = [(scope, scope) for scope in sorted(grant.scopes)]
        if not grant.scopes:
            del fields["scopes"]
        longest = round((grant.until - timezone.now()) / timedelta(days=1)) if grant.until else None
        lifetimes = [days for days in _LIFETIMES if longest is None or days < longest]
        last = _("Never") if longest is None else _days(longest) if longest else _("Within a day")
        fields["expires_at"].choices = [*((n, _days(n)) for n in lifetimes), (_LONGEST, last)]
        fields["expires_at"].initial = LIFETIME.days if LIFETIME.days in lifetimes else _LONGEST

    def clean_expires_at(self) -> Any:
        chosen = self.cleaned_data["expires_at"]
        own = None if chosen == _LONGEST else timezone.now() + timedelta(days=int(chosen))
        return earliest(own, self.grant.until)

    def clean_networks(self) -> Any:
        return read_networks(self.cleaned_data["networks"])

    def clean(self) -> None:
        if not self.errors:
            self.key = self.grant.new_key(**self.cleaned_data)


class RotateForm(SecretForm):
    overlap = forms.TypedChoiceField(
        label=_("The old secret stops working"),
        coerce=lambda days: timedelta(days=int(days)),
        initial=OVERLAP.days,
        choices=lambda: [(0, _("Now")), *((n, _days(n)) for n in (1, OVERLAP.days, 30))],
        help_text=_("It never outlasts its own expiry. If it has leaked, choose Now."),
    )


class CapForm(Form):
    rate = forms.CharField(label=_("Cap"), max_length=80, help_text=_("Such as 1000/day."))
    meter = forms.ChoiceField(label=_("Counting"))

    def __init__(self, grant: Grant, data: Any) -> None:
        super().__init__(grant, data)
        meter: Any = self.fields["meter"]
        meter.choices = [(name, name) for name in caps.meters_of(grant.account)]

    def clean(self) -> None:
        if not self.errors:
            self.cap = caps.read_cap(self.grant.account, **self.cleaned_data)
