"""Deleting rows, once staff have seen what goes with them and whom that touches."""

from functools import cached_property
from html import unescape
from typing import Any

from django.contrib.admin.utils import NestedObjects, model_ngettext
from django.http import HttpResponse
from django.utils.html import strip_tags
from django.utils.translation import gettext as _
from django.utils.translation import gettext_lazy

from ratelimits.admin.editing.actions import Action
from ratelimits.policy import audit
from ratelimits.policy.cache import database
from ratelimits.preview import State
from ratelimits.preview.effect import some_of

MOST = 1000  # rows at a time


class Delete(Action):
    name = permission = "delete"
    title = gettext_lazy("Delete")
    button = gettext_lazy("Yes, delete")

    @cached_property
    def doomed(self) -> list[Any]:
        return list(self.rows[: MOST + 1])

    def roots(self) -> list[Any]:
        """The rows from which the deletion cascades."""
        return self.doomed

    @cached_property
    def _checked(self) -> Any:
        return self.admin.get_deleted_objects(self.roots(), self.request)

    @property
    def explanation(self) -> str:
        counts = ", ".join(f"{name}: {count:,}" for name, count in self._checked[1].items())
        return _("These go for good. %s.") % counts.capitalize() if counts else ""

    def obstacles(self) -> list[str]:
        if len(self.doomed) > MOST:
            return [_("At most 1,000 rows can be deleted at a time.")]
        _tree, _counts, forbidden, protected = self._checked
        found = []
        if forbidden:
            found.append(
                _("You may not delete these: %s.") % ", ".join(sorted(map(str, forbidden)))
            )
        if protected:
            names = (unescape(strip_tags(row)) for row in protected)
            found.append(_("These stand in the way: %s") % some_of(names, len(protected), 10, 300))
        return found

    def going(self) -> list[Any]:
        collector = NestedObjects(using=database())
        for root in self.roots():
            collector.collect([root])
        return [*self.doomed, *(row for rows in collector.model_objs.values() for row in rows)]

    def expected(self, before: State) -> State:
        return before.without(self.going())

    def perform(self) -> None:
        self._gone = [(str(row), row.pk) for row in self.doomed]
        self.admin.log_deletions(self.request, self.doomed)  # type: ignore[arg-type]
        rows = self.rows.model._base_manager.filter(pk__in=[row.pk for row in self.doomed])
        with audit.comparing(rows):
            self.admin.delete_queryset(self.request, rows)

    def outcome(self) -> str:
        left = self.rows.model._base_manager.filter(pk__in=[pk for _name, pk in self._gone])
        count = len(self._gone) - left.count()
        values = {"count": count, "rows": model_ngettext(self.admin.opts, count)}
        return _("Deleted %(count)d %(rows)s.") % values

    def response(self) -> HttpResponse:
        if self.row:  # Django's own answer also closes a pop-up
            return self.admin.response_delete(self.request, *self._gone[0])
        return super().response()
