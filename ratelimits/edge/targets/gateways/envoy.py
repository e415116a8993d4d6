"""Envoy's bootstrap configuration, in which Django checks each call."""

from argparse import ArgumentParser
from collections.abc import Iterable

from ratelimits.edge import check, target
from ratelimits.edge.target import Json
from ratelimits.http.forward_auth import CALLER_HEADERS, LOOKALIKES, SECRET
from ratelimits.http.headers import BUDGET_HEADERS

# From the check. Given the last, a CORS middleware would answer 200 in the check's place.
_WITHHELD = (
    "Connection",
    "Upgrade",
    "Transfer-Encoding",
    "Expect",
    "Access-Control-Request-Method",
)


def add_arguments(parser: ArgumentParser) -> None:
    target.add_name_argument(parser)
    check.add_django_argument(parser)
    check.add_upstream_argument(parser)
    parser.add_argument("--listen", default="80", help="A port, or address:port. Default: 80.")


def render(options: target.Options) -> target.Output:
    name, asked = target.read_name(options), check.read_check(options, sets_host=False)
    django, upstream = f"{name}_django", f"{name}_upstream"
    route = {"match": {"prefix": "/"}, "route": {"cluster": upstream, "timeout": "0s"}}
    host = {"name": name, "domains": ["*"], "routes": [route]}
    # Before the check, since a middleware that answers it in our place would replace none of them.
    removals = [{"remove": header} for header in (*CALLER_HEADERS, *LOOKALIKES)]
    unforged = _filter(
        "http.header_mutation", "HeaderMutation", mutations={"request_mutations": removals}
    )
    manager = _filter(
        "network.http_connection_manager",
        "HttpConnectionManager",
        stat_prefix=name,
        use_remote_address=True,
        upgrade_configs=[{"upgrade_type": "websocket"}],
        route_config={"virtual_hosts": [host]},
        http_filters=[unforged, _ext_authz(asked, django), _filter("http.router", "Router")],
    )
    listener = {
        "address": _address(check.read_listen(options)),
        "filter_chains": [{"filters": [manager]}],
    }
    clusters = [
        _cluster(django, asked.django) | _short_lived_connections(),
        _cluster(upstream, check.Server.parse(options["upstream"])),
    ]
    resources = {"listeners": [listener], "clusters": clusters}
    return target.Output(check.as_yaml("envoy", {"static_resources": resources}), asked.notes)


def _ext_authz(asked: check.Check, cluster: str) -> Json:
    added = {
        SECRET: f"%ENVIRONMENT({check.SECRET_VARIABLE})%",
        "X-Forwarded-Host": "%REQ(:AUTHORITY)%",
    }
    server = {"uri": f"http://{asked.django}", "cluster": cluster, "timeout": f"{check.TIMEOUT}s"}
    return _filter(
        "http.ext_authz",
        "ExtAuthz",
        transport_api_version="V3",
        status_on_error={"code": "ServiceUnavailable"},
        allowed_headers={"patterns": [{"safe_regex": {"regex": ".*"}}]},
        disallowed_headers=_names(_WITHHELD),
        http_service={
            "server_uri": server,
            "path_prefix": f"{asked.path}envoy",
            "authorization_request": {
                "headers_to_add": [{"key": key, "value": value} for key, value in added.items()]
            },
            "authorization_response": {
                "allowed_upstream_headers": _names(CALLER_HEADERS),
                "allowed_client_headers_on_success": _names(BUDGET_HEADERS),
            },
        },
    )


def _filter(name: str, kind: str, **config: object) -> Json:
    url = f"type.googleapis.com/envoy.extensions.filters.{name}.v3.{kind}"
    return {"name": f"envoy.filters.{name}", "typed_config": {"@type": url, **config}}


def _names(headers: Iterable[str]) -> Json:
    return {"patterns": [{"exact": header.lower()} for header in headers]}


def _address(server: check.Server) -> Json:
    return {"socket_address": {"address": server.host.strip("[]"), "port_value": server.port}}


def _cluster(name: str, server: check.Server) -> Json:
    endpoints = [{"lb_endpoints": [{"endpoint": {"address": _address(server)}}]}]
    return {
        "name": name,
        "type": "STRICT_DNS",
        "dns_lookup_family": "V4_PREFERRED",
        "load_assignment": {"cluster_name": name, "endpoints": endpoints},
    }


def _short_lived_connections() -> Json:
    """Envoy must close an idle connection before Django's server does, or a check can be lost."""
    kind = "envoy.extensions.upstreams.http.v3.HttpProtocolOptions"
    options = {
        "@type": f"type.googleapis.com/{kind}",
        "common_http_protocol_options": {"idle_timeout": "1s"},
        "explicit_http_config": {"http_protocol_options": {}},
    }
    return {"typed_extension_protocol_options": {kind: options}}
