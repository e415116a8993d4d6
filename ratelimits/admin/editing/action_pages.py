"""Deleting, and the actions on a row or a list: each acts once, and on what staff saw."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from django import forms
from django.contrib import messages
from django.contrib.admin.helpers import ACTION_CHECKBOX_NAME
from django.contrib.admin.utils import unquote
from django.core.exceptions import PermissionDenied
from django.db.models import QuerySet
from django.http import HttpRequest
from django.shortcuts import redirect
from django.urls import URLPattern, path
from django.utils.translation import gettext as _

from ratelimits.admin.editing.actions import SINCE, Action, changed_meanwhile, told_of
from ratelimits.admin.editing.deleting import Delete
from ratelimits.admin.editing.pages import ModelAdmin
from ratelimits.models.changes import acting
from ratelimits.policy import audit
from ratelimits.views import submissions


class GuardsActions(ModelAdmin):
    delete_action: type[Action] = Delete
    row_actions: Sequence[type[Action]] = ()  # each gets the page <id>/<name>/

    def get_urls(self) -> list[URLPattern]:
        def page(action: type[Action]) -> URLPattern:
            view = self.admin_site.admin_view(partial(self.action_view, action=action))
            name = f"ratelimits_{self.opts.model_name}_{action.name}"
            return path(f"<object_id>/{action.name}/", view, name=name)

        return [*map(page, self.row_actions), *super().get_urls()]

    def action_view(self, request: HttpRequest, object_id: str, action: type[Action]) -> Any:
        if row := self.get_object(request, unquote(object_id)):
            asking = action(self, request, self.model._base_manager.filter(pk=row.pk), row)
            if not asking.allowed():
                raise PermissionDenied
            return asking.respond()
        if not getattr(self, f"has_{action.permission}_permission")(request):
            raise PermissionDenied
        messages.warning(request, _("That %s has been deleted.") % self.opts.verbose_name)
        return redirect(self.url(f"{self.opts.model_name}_changelist"))

    def delete_view(self, request: HttpRequest, object_id: str, extra_context: Any = None) -> Any:
        return self.action_view(request, object_id, self.delete_action)

    def changelist_view(self, request: HttpRequest, extra_context: Any = None) -> Any:
        since = audit.latest()
        with acting(request.user):
            response: Any = super().changelist_view(request, extra_context)
        if form := (getattr(response, "context_data", None) or {}).get("action_form"):
            for name, value in ((SINCE, since), (submissions.TOKEN, submissions.new_token())):
                form.fields[name] = forms.CharField(
                    label="", initial=value, widget=forms.HiddenInput
                )
        return response

    def response_action(
        self, request: HttpRequest, queryset: QuerySet[Any], *args: Any, **kwargs: Any
    ) -> Any:
        """An action that acts at once is guarded here. An `Action` guards itself."""
        act = partial(super().response_action, request, queryset, *args, **kwargs)
        name, ticked = request.POST.get("action"), request.POST.getlist(ACTION_CHECKBOX_NAME)
        everything = forms.BooleanField(required=False).clean(request.POST.get("select_across"))
        if name not in self.get_actions(request) or not (ticked or everything):
            return act()  # Django says what is missing
        rows = queryset if everything else queryset.filter(pk__in=ticked)
        if name == "delete_selected":
            return self.delete_action(self, request, rows).respond()
        if any(getattr(action, "asks_first", None) == name for action in self.actions or ()):
            return act()
        return self.act_once(request, rows, act)

    def act_once(self, request: HttpRequest, rows: QuerySet[Any], act: Callable[[], Any]) -> Any:
        """Run `act` unless it has run or the rows have changed, and record what it does to them.

        It runs in no transaction, so it may send mail.
        """
        back = redirect(request.get_full_path())
        try:
            submission = submissions.claim(request)
        except submissions.Repeated:
            messages.info(request, submissions.TWICE)
            return back
        if changes := changed_meanwhile(request, rows):
            submission.delete()
            text = _("Nothing was done, because this happened after you opened the page: %s.")
            messages.warning(request, text % told_of(changes, with_authors=True))
            return back
        with acting(request.user), audit.comparing(rows):
            return act() or back
