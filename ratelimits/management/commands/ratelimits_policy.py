"""`ratelimits_policy export | diff FILE | apply FILE`: the policy as a YAML file."""

from collections.abc import Iterator
from typing import Any

from django.apps import apps
from django.core.management.base import BaseCommand, CommandError, CommandParser
from django.db import Error
from django.utils.translation import gettext as _

from ratelimits import policy_file
from ratelimits.http.site.coverage import coverable, elsewhere
from ratelimits.management.tables import printable, titled
from ratelimits.models import Change, Controls, Endpoint, Rule
from ratelimits.policy.values import brief, edits
from ratelimits.policy_file.applying import AUTHOR
from ratelimits.preview.effect import some_of

DRIFT = 3  # 1 is any error, and 2 is a wrong option
_SIGNS = {"added": "+", "deleted": "-"}


class Command(BaseCommand):
    help = "Write the policy as a YAML file, compare a file with it, or apply a file."

    def add_arguments(self, parser: CommandParser) -> None:
        actions = parser.add_subparsers(dest="action", required=True)
        actions.add_parser("export", help="Print the policy.")
        diff = actions.add_parser("diff", help=f"Show what would change. Exits {DRIFT} on drift.")
        apply = actions.add_parser("apply", help="Make the policy what the file says.")
        for action in (diff, apply):
            action.add_argument("file", metavar="FILE", help="A policy file; - for stdin.")
            action.add_argument("--prune", action="store_true", help="Delete what it lacks.")
        apply.add_argument("--author", default=AUTHOR, help="Who to name in Changes.")

    def handle(self, *args: Any, **options: Any) -> None:
        if reconfigure := getattr(self.stdout, "reconfigure", None):
            reconfigure(encoding="utf-8")  # on Windows, a redirected one is not
        try:
            if options["action"] == "export":
                self._export()
            elif options["action"] == "diff":
                self._diff(options["file"], options["prune"])
            else:
                self._apply(options["file"], options["prune"], options["author"] or AUTHOR)
        except policy_file.Mistake as mistake:
            raise CommandError(printable(str(mistake))) from None
        except Error as error:
            raise CommandError(f"The database failed: {error}") from None

    def _export(self) -> None:
        self.stdout.write(policy_file.export())
        notes = list(_warnings())
        if rules := Rule.objects.exclude(account=None):
            named = some_of(rules, len(rules))
            notes.append(f"What these rules say of an account is left out: {named}.")
        for note in notes:
            self.stderr.write(printable(note), style_func=str)

    def _diff(self, path: str, prune: bool) -> None:
        with policy_file.trying(policy_file.read(path), prune) as applied:
            warnings = list(_warnings())
        self._report(applied, warnings)  # with no lock held, since a pager can keep this waiting
        if applied.changes or applied.kept:
            raise CommandError("The database differs from the file.", returncode=DRIFT)
        self.stdout.write("The database matches the file.")

    def _apply(self, path: str, prune: bool, author: str) -> None:
        applied = policy_file.apply(policy_file.read(path), prune, author)
        self._report(applied, list(_warnings()))
        count = len(applied.changes)
        self.stdout.write(f"Changes applied: {count:,}." if count else "Nothing to change.")

    def _report(self, applied: policy_file.Applied, warnings: list[str]) -> None:
        sections = {
            "Changes": [f"  {line}" for change in applied.changes for line in _lines(change)],
            "Effects": [f"  {'!' if x.harmful else ' '} {x}" for x in applied.effects],
            "Not in the file, and deleted only with --prune": [f"  ? {x}" for x in applied.kept],
            "Warnings": [f"  {warning}" for warning in warnings],
        }
        for line in titled(sections):
            self.stdout.write(line)


def _lines(change: Change) -> Iterator[str]:
    """A new row lists the fields that it sets. A limit's summary lacks only its algorithm."""
    yield f"{_SIGNS.get(change.action, '~')} {change.summary}"
    if change.action == "added":
        defaults = edits(None, apps.get_model("ratelimits", change.kind)())
        for field, old, new in change.edits:
            is_news = change.kind != "limit" or field == _("algorithm")
            if is_news and (field, old, new) not in defaults:
                yield f"    {field}: {brief(new)}"


def _warnings() -> Iterator[str]:
    controls = Controls.load()
    if controls.shadow_all or controls.scale_percent != 100:
        yield "An incident switch is on under Controls. A file neither holds nor changes those."
    for row in Endpoint.objects.all():
        if not (coverable().matching(row.match) or elsewhere(row.match)):
            yield f'"{row}" matches none of this site\'s URLs. Check its spelling.'
