from typing import Any

from django.core.exceptions import ValidationError
from django.core.management.base import BaseCommand, CommandError, CommandParser
from django.db import Error

from ratelimits.edge.ceilings import Ceiling
from ratelimits.edge.description import Edge, describe
from ratelimits.edge.nginx import Nginx
from ratelimits.models.base import read_networks


class Command(BaseCommand):
    help = "Print a proxy's configuration that refuses floods before they reach Django."

    def add_arguments(self, parser: CommandParser) -> None:
        add = parser.add_argument
        add("proxy", choices=["nginx"])
        add("--rate", help="The ceiling for one address. Default: from the largest plan.")
        add("--burst", type=int, help="How many may come at once under --rate.")
        add("--headroom", type=float, default=2, help="Times the largest plan. Default: 2.")
        add("--login-rate", help="The ceiling on login paths. Default: 60/minute, 20 at once.")
        add("--login-burst", type=int, help="How many may come at once under --login-rate.")
        add("--proxies", help='Networks in front of the edge, or "". Default: TRUSTED_PROXIES.')
        add("--part", choices=["http", "server"], help="One half, for a server that you have.")
        add("--listen", default="80", help="Default: 80.")
        add("--server-name", default="_", help="The site's host names.")
        add("--upstream", default="127.0.0.1:8000", help="Django. Default: 127.0.0.1:8000.")
        add("--name", default="ratelimits", help="Starts the names of variables and zones.")

    def handle(self, *args: Any, **options: Any) -> None:
        try:
            edge = _describe(options)
            nginx = Nginx(edge, options["name"])
            if options["part"]:
                text = nginx.http() if options["part"] == "http" else nginx.server()
            else:
                text = nginx.site(options["listen"], options["server_name"], options["upstream"])
        except ValueError as error:
            raise CommandError(error) from None
        except ValidationError as error:
            raise CommandError(" ".join(error.messages)) from None
        except Error as error:
            raise CommandError(f"The policy cannot be read from the database: {error}") from None
        self.stdout.write(text)
        for note in edge.notes if options["verbosity"] else ():
            self.stderr.write(note, self.style.WARNING)


def _describe(options: dict[str, Any]) -> Edge:
    ceilings = []
    for prefix in ("", "login_"):
        rate, burst = options[f"{prefix}rate"], options[f"{prefix}burst"]
        if rate is None and burst is not None:
            raise ValueError(f"--{prefix}burst needs --{prefix}rate.".replace("_", "-"))
        ceilings.append(None if rate is None else Ceiling.parse(rate, burst))
    proxies = None if options["proxies"] is None else read_networks(options["proxies"])
    return describe(ceilings[0], ceilings[1], options["headroom"], proxies)
