"""Traefik's dynamic configuration, in which Django checks each call."""

from argparse import ArgumentParser

from ratelimits.edge import check, target
from ratelimits.http.forward_auth import CALLER_HEADERS, LOOKALIKES, SECRET
from ratelimits.http.headers import BUDGET_HEADERS

_NO_BUDGET = (
    "Traefik cannot add a check's headers to an allowed call's response. The upstream gets the "
    "budget headers in its request, and may copy them."
)


def add_arguments(parser: ArgumentParser) -> None:
    target.add_name_argument(parser)
    target.add_host_argument(parser)
    check.add_django_argument(parser)
    check.add_upstream_argument(parser)


def render(options: target.Options) -> target.Output:
    name, asked = target.read_name(options), check.read_check(options)
    upstream = check.Server.parse(options["upstream"])
    hosts = " || ".join(f"Host(`{host}`)" for host in target.read_hosts(options))
    # From a trusted proxy, Traefik would pass on a client's own word for its method and path.
    forgeries = [*LOOKALIKES, "X-Forwarded-Method", "X-Forwarded-Uri"]
    secret = {SECRET: f"{{{{ env `{check.SECRET_VARIABLE}` }}}}"}
    forward_auth = {
        "address": f"http://{asked.django}{asked.path}",
        "trustForwardHeader": True,
        "authResponseHeaders": [*CALLER_HEADERS, *BUDGET_HEADERS],
    }
    steps = {
        f"{name}-before": _setting(dict.fromkeys(forgeries, "") | secret),
        f"{name}-check": {"forwardAuth": forward_auth},
        f"{name}-after": _setting({SECRET: ""}),
    }
    router = {"rule": hosts or "PathPrefix(`/`)", "middlewares": [name], "service": name}
    http = {
        "middlewares": {name: {"chain": {"middlewares": list(steps)}}, **steps},
        "routers": {name: router},
        "services": {name: {"loadBalancer": {"servers": [{"url": f"http://{upstream}"}]}}},
    }
    return target.Output(check.as_yaml("traefik", {"http": http}), [*asked.notes, _NO_BUDGET])


def _setting(headers: dict[str, str]) -> dict[str, object]:
    """An empty value removes the header."""
    return {"headers": {"customRequestHeaders": headers}}
