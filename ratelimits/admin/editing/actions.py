"""Actions that ask first: one page shows the form, the effects, and any edit made meanwhile."""

from collections.abc import Collection
from typing import Any, ClassVar

from django import forms
from django.contrib import admin, messages
from django.contrib.admin.helpers import ACTION_CHECKBOX_NAME
from django.contrib.admin.options import IS_POPUP_VAR
from django.db.models import QuerySet
from django.http import HttpRequest, HttpResponse
from django.shortcuts import redirect
from django.utils.translation import gettext as _

from ratelimits.admin.editing.attempts import AGREED, Held, agreement, attempt
from ratelimits.admin.editing.pages import ModelAdmin, may
from ratelimits.models import Change, Submission
from ratelimits.policy import audit
from ratelimits.preview import State, effects
from ratelimits.preview.effect import some_of
from ratelimits.views import submissions

SINCE = "_since"  # the latest change when the page was opened
ASKED = "_asked"
_CARRIED = (ACTION_CHECKBOX_NAME, "action", "select_across")


class Action(forms.Form):
    """Give a subclass its fields, `perform` and `outcome`.

    Name it in a PolicyAdmin's `row_actions`, or put its `for_list()` in `actions`.
    """

    name: ClassVar[str]  # in its address
    title: Any
    explanation: Any = ""
    button: Any
    permission: ClassVar[str] = "change"
    required_css_class = "required"

    def __init__(
        self, model_admin: ModelAdmin, request: HttpRequest, rows: QuerySet[Any], row: Any = None
    ) -> None:
        """`row` is given on one row's own page."""
        # A list posts to open the page, which is not yet an answer to it.
        sent = request.method == "POST" and (ASKED in request.POST or "action" not in request.POST)
        super().__init__(request.POST if sent else None)
        self.admin, self.request, self.row = model_admin, request, row
        self.rows = rows.select_related(None).prefetch_related(None)

    @classmethod
    def for_list(cls, description: Any) -> Any:
        @admin.action(description=description, permissions=[cls.permission])
        def action(model_admin: Any, request: HttpRequest, queryset: QuerySet[Any]) -> Any:
            return cls(model_admin, request, queryset).respond()

        action.__name__ = vars(action)["asks_first"] = f"{cls.name}_selected"
        return action

    def allowed(self) -> bool:
        """On one row's own page."""
        return bool(
            getattr(self.admin, f"has_{self.permission}_permission")(self.request, self.row)
        )

    def obstacles(self) -> list[str]:
        """Why it cannot be done at all."""
        return []

    def only_accounts(self) -> Collection[int] | None:
        return self.admin.only_accounts(self.row) if self.row else None

    def expected(self, before: State) -> State | None:
        """The policy afterwards, if that can be told without trying. A try sends signals."""
        return None

    def perform(self) -> None:
        """Runs in a transaction, which is rolled back if staff have to be asked."""
        raise NotImplementedError

    def outcome(self) -> str:
        """What happened, read back from the database."""
        raise NotImplementedError

    def response(self) -> HttpResponse:
        messages.success(self.request, self.outcome())
        return redirect(self.back)

    def repeated(self, first: Submission) -> HttpResponse:
        messages.info(self.request, submissions.TWICE)
        return redirect(first.led_to or self.back)

    @property
    def subject(self) -> str:
        return str(self.row or some_of(self.rows[:10], self.rows.count(), most=10))

    @property
    def back(self) -> str:
        if self.row:
            return self.admin.url(f"{self.admin.opts.model_name}_change", self.row.pk)
        return self.request.get_full_path()

    def respond(self) -> HttpResponse:
        if not self.is_bound:
            return self._page(effects=[] if self.fields else self._foreseen())
        try:
            with attempt(self.request) as made:
                if changes := changed_meanwhile(self.request, self.rows):
                    raise Held(changes=changes)
                if self.obstacles() or not self.is_valid():
                    raise Held
                if not self.request.POST.get(AGREED) and agreement(found := self._foreseen()):
                    raise Held(effects=found)
                made.begin(self.only_accounts())
                self.perform()
                made.check()
                made.led_to(response := self.response())
                return response
        except submissions.Repeated as repeated:
            return self.repeated(repeated.first)
        except Held as held:
            return self._page(**held.shown)

    def _foreseen(self) -> list[Any]:
        if self.obstacles():
            return []
        before = State.read(self.only_accounts())
        after = self.expected(before)
        return effects(before, after) if after else []

    def _page(self, **shown: Any) -> HttpResponse:
        if "changes" in shown and not self.fields:
            shown["effects"] = self._foreseen()
        hidden = [(name, value) for name in _CARRIED for value in self.request.POST.getlist(name)]
        hidden += [
            (ASKED, "yes"),
            (SINCE, str(audit.latest())),
            (submissions.TOKEN, submissions.new_token()),
            (AGREED, agreement(shown.get("effects", ()))),
        ]
        if popup := IS_POPUP_VAR in self.request.GET:
            hidden.append((IS_POPUP_VAR, "1"))
        context = {
            "action": self,
            "subtitle": self.subject,
            "obstacles": self.obstacles(),
            "hidden": hidden,
            "is_popup": popup,
        }
        return self.admin.render(self.request, "editing/action", self.title, context | shown)


def changed_meanwhile(request: HttpRequest, rows: QuerySet[Any]) -> list[Change]:
    """What happened to these rows after the page was opened, that this user may know of."""
    since = request.POST.get(SINCE, "")
    if not since.isdecimal() or len(since) > 18:
        return []
    own, changes = rows.model._meta.model_name, audit.about(rows, int(since))
    return [each for each in changes if each.kind == own or may(request, f"view_{each.kind}")]


def told_of(changes: list[Change], with_authors: bool = False) -> str:
    """For a message."""
    lines = (
        f"{change.author if with_authors else ''} {_(change.action)} {change.summary}".strip()
        for change in changes
    )
    return some_of(lines, len(changes), most=5, length=400)
