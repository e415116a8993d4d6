"""The client's address. A forwarded header counts only as far as trusted proxies wrote it."""

import functools
import ipaddress
import re
import socket
from collections.abc import Mapping
from typing import Any, NamedTuple

from ratelimits.conf import conf
from ratelimits.policy.networks import IPV4, network_set
from ratelimits.process import per_process
from ratelimits.reporting.notices import notices

_MAX_HOPS = 20
_FORWARDED = ("HTTP_X_FORWARDED_FOR", "HTTP_X_REAL_IP", "HTTP_FORWARDED")
# These two are never trusted. They only tell an unconfigured proxy from a client that lies.
_INTERNAL = network_set(
    "10.0.0.0/8 172.16.0.0/12 192.168.0.0/16 100.64.0.0/10 127.0.0.0/8 169.254.0.0/16"
    " ::1 fc00::/7 fe80::/10"
)
_CLOUDFLARE = network_set(
    "103.21.244.0/22 103.22.200.0/22 103.31.4.0/22 104.16.0.0/13 104.24.0.0/14 108.162.192.0/18"
    " 131.0.72.0/22 141.101.64.0/18 162.158.0.0/15 172.64.0.0/13 173.245.48.0/20 188.114.96.0/20"
    " 190.93.240.0/20 197.234.240.0/22 198.41.128.0/17 2400:cb00::/32 2405:8100::/32"
    " 2405:b500::/32 2606:4700::/32 2803:f800::/32 2a06:98c0::/29 2c0f:f248::/32"
)


class Address(NamedTuple):
    subject: str  # "i" and the address, or its /64
    text: str
    # None when it does not stand for one client, as with a proxy that is not configured.
    # No lockout, ban or rule applies to such an address.
    number: int | None
    via_trusted_proxy: bool = False


UNKNOWN = Address("iunknown", "", None)


@functools.lru_cache(maxsize=4096)
def parse(text: str) -> Address:
    """Ports, brackets, zones and the IPv4-in-IPv6 form make no difference."""
    text = text.strip(' \t"')
    if text.startswith("["):
        text = text[1:].partition("]")[0]
    elif text.count(":") == 1:
        text = text.partition(":")[0]
    try:
        if ":" not in text:  # inet_pton takes only the canonical spelling
            return Address(
                f"i{text}", text, IPV4 + int.from_bytes(socket.inet_pton(socket.AF_INET, text))
            )
        address = ipaddress.IPv6Address(text.partition("%")[0])
    except (OSError, ValueError):
        return UNKNOWN
    if address.ipv4_mapped:
        return parse(str(address.ipv4_mapped))
    network = ipaddress.IPv6Address(int(address) >> 64 << 64)
    return Address(f"i{network}/64", str(address), int(address))


class Proxies:
    def __init__(self) -> None:
        setting = conf().TRUSTED_PROXIES
        self.hops = setting if isinstance(setting, int) else 0
        self.networks = network_set("" if isinstance(setting, int) else " ".join(setting))
        self.configured = bool(setting)

    def trusts(self, address: Address, hop: int) -> bool:
        if self.hops:
            return hop < self.hops
        if address is UNKNOWN:  # the peer on a unix socket is on this machine
            return self.configured and hop == 0
        return bool(self.networks.get(address.number))


proxies = per_process(Proxies)


def client_address(meta: Mapping[str, Any]) -> Address:
    address = parse(meta.get("REMOTE_ADDR") or "")
    if _FORWARDED[0] not in meta and _FORWARDED[1] not in meta and _FORWARDED[2] not in meta:
        return address._replace(via_trusted_proxy=True) if proxies().trusts(address, 0) else address

    trusted = proxies()
    if not trusted.trusts(address, 0):
        number = address.number
        lies = number is not None and not (_INTERNAL.get(number) or _CLOUDFLARE.get(number))
        return address if lies else _unconfigured(address)

    chain = _chain(meta)
    for hop in range(1, len(chain) + 1):
        address = parse(chain[-hop][:100])
        if not trusted.trusts(address, hop):
            if hop < len(chain) and _CLOUDFLARE.get(address.number):
                address = _unconfigured(address)
            break
    return Address(address.subject, address.text, address.number, True)


def _chain(meta: Mapping[str, Any]) -> list[str]:
    """One header is read, the most usual first, since a proxy passes the others on as they came."""
    header: str = meta.get(_FORWARDED[0]) or meta.get(_FORWARDED[1]) or ""
    if header:
        return header.rsplit(",", _MAX_HOPS)[-_MAX_HOPS:]
    return re.findall(r"(?i)\bfor=([^;,]+)", meta.get(_FORWARDED[2], "")[-2000:])


def _unconfigured(proxy: Address) -> Address:
    notices().unconfigured_proxy(proxy.text)
    return Address(proxy.subject, proxy.text, None)
