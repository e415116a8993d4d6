"""`ratelimits_replay LOG --plan SLUG`: whom a plan would have refused."""

import functools
import json
import re
import sys
import time
from collections import Counter, defaultdict
from collections.abc import Iterator
from datetime import UTC, datetime
from typing import Any

from django.core.management.base import BaseCommand, CommandError, CommandParser

from ratelimits import policy_file
from ratelimits.core import addresses
from ratelimits.extras import MissingExtra
from ratelimits.management.tables import titled
from ratelimits.replay.logs import layouts
from ratelimits.replay.logs.entries import Entry, Unreadable, lines
from ratelimits.replay.logs.records import Format
from ratelimits.replay.pricing import Pricing
from ratelimits.replay.simulation import Outcome, Replay
from ratelimits.subjects import Kind, Subject

MAX_NAMED = 100  # unreadable lines
_HOST_NAME = re.compile(r"localhost|(?:[a-z0-9-]{1,63}\.){1,10}[a-z][a-z0-9-]{1,62}")


class Command(BaseCommand):
    help = "Run an access log through a plan's limits, and report who would have been refused."
    requires_system_checks = ()  # it needs no Redis, whatever the settings say of it

    def add_arguments(self, parser: CommandParser) -> None:
        parser.add_argument("logs", nargs="+", metavar="LOG", help="Plain or gzip; - for stdin.")
        parser.add_argument("--plan", required=True, metavar="SLUG", help="Every client's plan.")
        parser.add_argument("--policy", metavar="FILE", help="Try a policy file, as if applied.")
        parser.add_argument("--prune", action="store_true", help="As if applied with --prune.")
        parser.add_argument("--json", action="store_true", help="Print the report as JSON.")
        parser.add_argument("--top", type=int, default=20, help="Clients to list (20); 0 for all.")
        parser.add_argument("--forwarded", action="store_true", help="Count by X-Forwarded-For.")
        parser.add_argument("--format", help="The log's nginx log_format or Apache LogFormat.")

    def handle(self, *args: Any, **options: Any) -> None:
        if options["top"] < 0:
            raise CommandError("--top is a number of clients, or 0 for all.")
        if options["policy"] == "-" and "-" in options["logs"]:
            raise CommandError("Only one of the policy and the log can come from stdin.")
        try:
            self._parse = Format(options["format"]).parse if options["format"] else layouts.parse
            pricing = _pricing(options["plan"], options["policy"], options["prune"])
        except (LookupError, ValueError, policy_file.Mistake, MissingExtra) as error:
            raise CommandError(error) from None
        self._quiet, self._done, self._shown = not options["verbosity"], 0, time.monotonic()
        self._skipped, self._named = 0, list[dict[str, Any]]()
        replay, exempt, first, last = Replay(pricing.label), 0, sys.maxsize, 0

        self._step = "Read {:,} lines"
        for name in options["logs"]:
            for subject, entry in self._entries(name, options["forwarded"]):
                if not first <= entry.at <= last:
                    first, last = min(first, entry.at), max(last, entry.at)
                if price := pricing.price(entry.method, entry.path, entry.status):
                    replay.add(entry.at, subject, price)
                else:
                    exempt += 1
        self._show_progress()
        if self._skipped and not last:
            raise CommandError(
                "No line could be read. {file}, line {line}: {cause}. ".format(**self._named[0])
                + "Give an access log in UTF-8, plain or gzip, and for another layout --format."
            )

        self._step = f"Replayed {{:,}} of {self._done - self._skipped - exempt:,} requests"
        self._done = 0
        outcome = replay.run(self._count)
        self._show_progress()
        report = {
            "plan": pricing.plan.slug,
            "start": datetime.fromtimestamp(first, UTC).isoformat() if last else None,
            "end": datetime.fromtimestamp(last, UTC).isoformat() if last else None,
            "skipped": self._skipped,
            **_summary(outcome, exempt, options["top"] or None),
            "left_out": sorted(pricing.left_out),
            "skipped_lines": self._named,
        }
        self.stdout.write(json.dumps(report, indent=2) if options["json"] else _as_text(report))

    def _entries(self, name: str, forwarded: bool) -> Iterator[tuple[str, Entry]]:
        try:
            with sys.stdin.buffer if name == "-" else open(name, "rb") as stream:
                for number, line in enumerate(lines(stream), 1):
                    if line.isspace():
                        continue
                    self._count()
                    try:
                        entry = self._parse(line, forwarded)
                        yield _subject(entry.client), entry
                    except Unreadable as cause:
                        self._skipped += 1
                        if self._skipped <= MAX_NAMED:
                            file = "stdin" if name == "-" else name
                            self._named.append({"file": file, "line": number, "cause": str(cause)})
        except OSError as error:
            raise CommandError(f"Cannot read {name}: {error.strerror}.") from None
        except Unreadable as cause:
            raise CommandError(f"Cannot read {name}: {cause}.") from None

    def _count(self, more: int = 1) -> None:
        self._done += more
        if not self._done % 10_000 and time.monotonic() - self._shown >= 1:
            self._show_progress()

    def _show_progress(self) -> None:
        self._shown = time.monotonic()
        if not self._quiet:
            self.stderr.write(self._step.format(self._done), style_func=str)


def _pricing(slug: str, path: str | None, prune: bool) -> Pricing:
    if path is None:
        return Pricing(slug)
    with policy_file.trying(policy_file.read(path), prune):  # undone before the log is read
        return Pricing(slug)


@functools.lru_cache(maxsize=65_536)
def _subject(client: str) -> str:
    address = addresses.parse(client)
    if address is not addresses.UNKNOWN:
        return address.subject
    if _HOST_NAME.fullmatch(client.lower()):  # Apache's HostnameLookups
        return Kind.ADDRESS.of(client.lower())
    raise Unreadable("the client is not an address or a host name")


def _summary(outcome: Outcome, exempt: int, top: int | None) -> dict[str, Any]:
    clients, endpoints, limits = Counter[str](), Counter[str](), Counter[str]()
    reasons: dict[str, Counter[str]] = defaultdict(Counter)
    for (subject, endpoint, limit), count in outcome.refusals.items():
        clients[subject] += count
        endpoints[endpoint] += count
        limits[limit] += count
        reasons[subject][limit] += count
    requests = outcome.requests.total() + exempt
    return {
        "requests": requests,
        "allowed": requests - clients.total(),
        "refused": clients.total(),
        "exempt": exempt,
        "held": outcome.held,
        "clients": len(outcome.requests),
        "clients_refused": len(clients),
        "by_limit": dict(limits.most_common()),
        "by_endpoint": dict(endpoints.most_common()),
        "by_client": [
            {
                "client": Subject(subject).id,
                "requests": outcome.requests[subject],
                "refused": count,
                "by_limit": dict(reasons[subject].most_common()),
            }
            for subject, count in clients.most_common(top)
        ],
        "shadow": dict(outcome.shadowed.most_common()),
    }


def _as_text(report: dict[str, Any]) -> str:
    share = report["refused"] / (report["requests"] or 1)
    lines = [
        "Plan {plan} would have refused {refused:,} of {requests:,} requests ({share:.1%}), "
        "from {clients_refused:,} of {clients:,} clients.".format(**report, share=share),
        "Exempt: {exempt:,}. Held, then allowed: {held:,}. Lines skipped: {skipped:,}.".format(
            **report
        ),
    ]
    span = "The log runs from {start} to {end}." if report["start"] else "The log is empty."
    lines.append(span.format(**report))
    if report["start"] and not report["clients"]:
        lines.append('No request was counted: each is exempt, or outside RATELIMITS["PATHS"].')
    clients = [
        "{refused:>9,}  {client}, of {requests:,}: ".format(**client)
        + "; ".join(f"{count:,} by {limit}" for limit, count in client["by_limit"].items())
        for client in report["by_client"]
    ]
    skipped = ["  {file}, line {line}: {cause}".format(**line) for line in report["skipped_lines"]]
    sections = {
        "Refused by limit": _counts(report["by_limit"]),
        "Refused by endpoint": _counts(report["by_endpoint"]),
        "Refused by client": clients + _more(report["clients_refused"] - len(clients)),
        "Shadow limits would have refused": _counts(report["shadow"]),
        "Left out, since a log does not show their use": [f"  {x}" for x in report["left_out"]],
        "Skipped lines": skipped + _more(report["skipped"] - len(skipped)),
    }
    return "\n".join([*lines, "", *titled(sections)]).rstrip()


def _counts(counts: dict[str, int]) -> list[str]:
    return [f"{count:>9,}  {name or '(no URL name)'}" for name, count in counts.items()]


def _more(count: int) -> list[str]:
    return [f"  and {count:,} more"] if count else []
