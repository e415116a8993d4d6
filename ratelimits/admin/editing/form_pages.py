"""Running Django's add and change forms as an attempt, which can be held back."""

import copy
import json
from functools import partial
from typing import Any

from django import forms
from django.contrib import messages
from django.contrib.admin.utils import unquote
from django.core.exceptions import ValidationError
from django.http import HttpRequest, HttpResponse, QueryDict
from django.shortcuts import redirect
from django.utils.html import format_html
from django.utils.translation import gettext as _

from ratelimits.admin.editing import versions
from ratelimits.admin.editing.actions import SINCE, changed_meanwhile, told_of
from ratelimits.admin.editing.attempts import AGREED, Attempt, Held, agreement, attempt
from ratelimits.admin.editing.pages import ModelAdmin
from ratelimits.models import Submission
from ratelimits.policy import audit
from ratelimits.views import submissions

_ATTEMPT, _HELD = "ratelimits_attempt", "ratelimits_held"  # on the request, for Django's hooks


class GuardsForms(ModelAdmin):
    def report(self, request: HttpRequest, row: Any) -> None:
        """Add messages about a row that a form has saved. It has been read again."""

    def page(self, request: HttpRequest, row: Any) -> dict[str, Any]:
        """More context for a row's page. `row` is None on the page that adds one."""
        return {}

    def changeform_view(
        self,
        request: HttpRequest,
        object_id: str | None = None,
        form_url: str = "",
        extra_context: Any = None,
    ) -> Any:
        view = partial(super().changeform_view, object_id=object_id, form_url=form_url)
        view = partial(view, extra_context=extra_context)
        if request.method != "POST":
            return view(request)
        try:
            with attempt(request) as made:
                if object_id and request.POST.get(versions.VERSION):
                    self._check_version(request, unquote(object_id), view)
                setattr(request, _ATTEMPT, made)
                made.led_to(response := view(request))
                return response
        except submissions.Repeated as repeated:
            return self.response_repeated(request, repeated.first)
        except Held as held:
            setattr(request, _HELD, held.shown)
        return view(request)  # shows the form again, with all that was typed

    def _check_version(self, request: HttpRequest, object_id: str, view: Any) -> None:
        if (row := self.get_object(request, object_id)) is None:
            return
        rows = self.model._base_manager.filter(pk=row.pk)
        list(rows.select_for_update().values_list("pk"))  # the site's own code waits too
        opening = copy.copy(request)
        opening.method, opening.POST = "GET", QueryDict()
        request.POST, conflicts = versions.merge(request.POST, view(opening).context_data)  # type: ignore[assignment]
        if conflicts:
            authors = {change.author for change in changed_meanwhile(request, rows)} - {""}
            raise Held(conflicts=conflicts, authors=sorted(authors))

    def get_form(
        self, request: HttpRequest, obj: Any = None, change: bool = False, **kwargs: Any
    ) -> Any:
        form = super().get_form(request, obj, change, **kwargs)
        if (held := getattr(request, _HELD, None)) is None:
            return form

        def is_valid(self: forms.BaseForm) -> bool:
            if refusals := held.get("refusals"):
                self.add_error(None, ValidationError(refusals))
            return False

        return type(form.__name__, (form,), {"is_valid": is_valid})

    def save_form(self, request: HttpRequest, form: Any, change: bool) -> Any:
        _attempt(request).begin(self.only_accounts(form.instance) if change else None)
        return super().save_form(request, form, change)

    def save_model(self, request: HttpRequest, obj: Any, form: Any, change: bool) -> None:
        if not change or form.has_changed():  # an edit of an inline alone is no edit of its parent
            obj.save()

    def save_related(self, request: HttpRequest, form: Any, formsets: Any, change: bool) -> None:
        super().save_related(request, form, formsets, change)
        _attempt(request).check()
        stored = self.model._base_manager.filter(pk=form.instance.pk).first()
        self.report(request, stored or form.instance)

    def message_user(
        self, request: HttpRequest, message: Any, level: Any = messages.INFO, *args: Any, **kw: Any
    ) -> None:
        """Django's word of success after a form, with what was recorded."""
        made = getattr(request, _ATTEMPT, None)
        if made and level == messages.SUCCESS and self.model in audit.watched():
            if not (changes := [change for change in made.changes if change.edits]):
                message, level = _("Nothing had been edited, so nothing changed."), messages.INFO
            elif len(changes) > 1 or changes[0].action != "added":
                message = format_html("{} {}", message, _("Recorded: %s.") % told_of(changes))
        super().message_user(request, message, level, *args, **kw)

    def response_repeated(self, request: HttpRequest, first: Submission) -> HttpResponse:
        messages.info(request, submissions.TWICE)
        return redirect(first.led_to or self.url(f"{self.opts.model_name}_changelist"))

    def render_change_form(
        self, request: HttpRequest, context: dict[str, Any], *args: Any, **kwargs: Any
    ) -> Any:
        held, version = getattr(request, _HELD, {}), request.POST.get(versions.VERSION, "")
        if request.method != "POST" and context["original"]:
            version = json.dumps(versions.version_of(context))
        context |= self.page(request, context["original"]) | held
        context["to_retype"] = [  # no page ever holds a password
            field.label
            for field in context["adminform"].form
            if isinstance(field.field.widget, forms.PasswordInput) and held and field.data
        ]
        context["pressed"] = next((b for b in submissions.BUTTONS if b in request.POST), "_save")
        context["hidden"] = [
            (submissions.TOKEN, submissions.new_token()),
            (versions.VERSION, version),
            (SINCE, str(audit.latest())),
            (AGREED, agreement(held.get("effects", ()))),
        ]
        response: Any = super().render_change_form(request, context, *args, **kwargs)
        # Ours goes around whichever template the model or the site has.
        response.context_data["own_template"] = response.resolve_template(response.template_name)
        response.template_name = "admin/ratelimits/editing/form.html"
        return response


def _attempt(request: HttpRequest) -> Attempt:
    made: Attempt = getattr(request, _ATTEMPT)
    return made
