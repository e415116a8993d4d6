"""What every page of ours inherits.

An edit is never lost and never made twice, shows its harm first, and is recorded with its author.
The parts are in `editing/`.
"""

from typing import Any

from django import forms
from django.contrib.admin.utils import unquote
from django.core.exceptions import NON_FIELD_ERRORS
from django.forms.utils import ErrorList
from django.http import HttpRequest
from django.shortcuts import redirect

from ratelimits.admin.editing import theme
from ratelimits.admin.editing.action_pages import GuardsActions
from ratelimits.admin.editing.fields import FORM_FIELDS
from ratelimits.admin.editing.form_pages import GuardsForms
from ratelimits.admin.editing.pages import may_view
from ratelimits.policy import audit


class ReadOnly:
    """Goes before the admin class, for rows that only the app writes."""

    def has_add_permission(self, request: HttpRequest) -> bool:
        return False

    def has_change_permission(self, request: HttpRequest, obj: Any = None) -> bool:
        return False

    def has_delete_permission(self, request: HttpRequest, obj: Any = None) -> bool:
        return False


class PolicyForm(forms.ModelForm):  # type: ignore[type-arg]
    def add_error(self, field: str | None, error: Any) -> None:
        """A model may blame a field that this form does not show."""
        if not hasattr(error, "error_dict"):
            super().add_error(field, error)
            return
        for name, errors in error.error_dict.items():
            super().add_error(name if name in self.fields else NON_FIELD_ERRORS, errors)


def _errors_of_row(form: forms.BaseForm) -> ErrorList:
    """An inline's columns are narrow, so all of a row's errors go in the wide row above it."""
    named = [f"{field.label}: {error}" for field in form for error in field.errors]
    general = forms.BaseForm.non_field_errors(form)
    return ErrorList([*general, *named], "nonfield ratelimits-row-errors")


class PolicyInline(theme.TabularInline):
    form = PolicyForm
    formfield_overrides = FORM_FIELDS
    extra = 0

    def get_formset(self, request: HttpRequest, obj: Any = None, **kwargs: Any) -> Any:
        formset = super().get_formset(request, obj, **kwargs)
        if not theme.UNFOLD:  # which makes room for them itself
            formset.form = type(
                formset.form.__name__, (formset.form,), {"non_field_errors": _errors_of_row}
            )
        return formset


class PolicyAdmin(GuardsForms, GuardsActions):
    form = PolicyForm
    formfield_overrides = FORM_FIELDS

    def history_view(self, request: HttpRequest, object_id: str, extra_context: Any = None) -> Any:
        """Django's own history has no values, and misses what actions and code have done."""
        row = self.get_object(request, unquote(object_id))
        if row and self.model in audit.watched() and may_view(request, "change"):
            return redirect(self.url("change_changelist", **audit.lookups_of(row)))
        return super().history_view(request, object_id, extra_context)
