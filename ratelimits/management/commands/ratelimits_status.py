import json
from typing import Any

from django.core.management.base import BaseCommand, CommandError, CommandParser

from ratelimits.reporting import health


class Command(BaseCommand):
    help = "Report on Redis, the policy, the periodic run and alerts. Exits with 1 if unhealthy."

    def add_arguments(self, parser: CommandParser) -> None:
        parser.add_argument("--json", action="store_true", help="Print the findings as JSON.")

    def handle(self, *args: Any, **options: Any) -> None:
        findings = health.report()
        if options["json"]:
            self.stdout.write(json.dumps([finding._asdict() for finding in findings], indent=2))
        else:
            width = max(len(finding.name) for finding in findings)
            for name, ok, text in findings:
                verdict = self.style.SUCCESS("ok  ") if ok else self.style.ERROR("FAIL")
                self.stdout.write(f"{verdict}  {name:{width}}  {text}")
        if failing := dict.fromkeys(finding.name for finding in findings if not finding.ok):
            raise CommandError(f"Unhealthy: {', '.join(failing)}.")
