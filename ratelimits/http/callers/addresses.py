"""The client's address. ADDRESS_HEADER is believed only as far as trusted proxies wrote it.

What any other proxy reports is counted, but earns nothing, and comes under that proxy's ceiling.
"""

import functools
from collections.abc import Mapping
from typing import Any, NamedTuple

from django.http.request import HttpHeaders

from ratelimits import runtime
from ratelimits.conf import conf
from ratelimits.core.addresses import (
    UNKNOWN,
    Address,
    parse,
    relaying,
    reported,
    shared,
    unverified,
)
from ratelimits.http.callers import proxy_signs as signs
from ratelimits.policy.callers import Caller
from ratelimits.policy.networks import network_set
from ratelimits.reporting.notices import notices

_MAX_FORWARDED = 400  # characters, from the end that proxies write to
_REMEMBERED = 2048
_X_FORWARDED_FOR = "HTTP_X_FORWARDED_FOR"
_USUAL_HEADERS = ("X-Forwarded-For", "X-Real-IP", "Forwarded")


class Found(NamedTuple):
    address: Address
    caller: Caller
    advice: str = ""  # what is wrong with the settings, by the look of this request
    may_be_proxy: bool = False


def _found(address: Address, advice: str = "", may_be_proxy: bool = False) -> Found:
    caller = Caller(address.subject, in_crowd=bool(address.mirrors))
    return Found(address, caller, advice, may_be_proxy)


class Proxies:
    def __init__(self) -> None:
        setting = conf().TRUSTED_PROXIES
        self._hops = setting if isinstance(setting, int) else 0
        self._networks = network_set("" if isinstance(setting, int) else " ".join(setting))
        self._peer_is_client = setting == 0
        self._header = HttpHeaders.to_wsgi_name(conf().ADDRESS_HEADER)
        self._others = {HttpHeaders.to_wsgi_name(name): name for name in _USUAL_HEADERS}
        self._others.pop(self._header, None)
        self._last_hop = signs.LastHop()
        self._resolve = functools.lru_cache(maxsize=_REMEMBERED)(self._follow)
        self._recheck = functools.lru_cache(maxsize=_REMEMBERED)(self._compare)

    def locate(self, meta: Mapping[str, Any]) -> Found:
        peer, forwarded = meta.get("REMOTE_ADDR") or "", meta.get(self._header, "")
        if _X_FORWARDED_FOR in meta and peer in meta[_X_FORWARDED_FOR]:
            if self._peer_is_client:
                return self._resolve(peer, "")
            if (port := meta.get("REMOTE_PORT")) == 0:  # no connection has it, so it was replaced
                peer = ""
            elif isinstance(port, int) and (doubt := self._doubt(peer, forwarded)):  # under ASGI
                return doubt
        forwarded = forwarded[-_MAX_FORWARDED:]
        found = self._resolve(peer, forwarded)
        if found.may_be_proxy:
            for key, header in self._others.items():
                if key in meta and not found.advice:
                    found = self._recheck(peer, forwarded, header, meta[key][-_MAX_FORWARDED:])
        if found.advice:
            notices().tell("proxy", found.advice)
        return found

    def _doubt(self, peer: str, forwarded: str) -> Found | None:
        """uvicorn and Daphne may replace their proxy with an entry of X-Forwarded-For, port and
        all, but a client may also name itself there. If the two readings lead to different
        clients, neither is believed, and all such requests share one budget."""
        direct, proxied = (
            self._resolve(first, forwarded[-_MAX_FORWARDED:]).address for first in (peer, "")
        )
        if direct.text == proxied.text or not proxied.text:
            return None
        suspects = (parse(peer).number, parse(proxied.text).number)
        nobody = Address(unverified(UNKNOWN.subject), proxied.text, None, suspects=suspects)
        return _found(nobody)

    def _trusts(self, address: Address, hop: int) -> bool:
        if not self._networks:
            return hop < self._hops
        if address is UNKNOWN:  # the peer on a unix socket is on this machine
            return hop == 0
        return bool(self._networks.get(address.number))

    def _follow(self, peer: str, forwarded: str) -> Found:
        """Go back from the peer, through the trusted proxies, to the first address that is not."""
        chain = forwarded.split(",") if forwarded else []
        address, after, hop = parse(peer), UNKNOWN, 0
        while (trusted := self._trusts(address, hop)) and chain:
            address, after, hop = parse(chain.pop()), address, hop + 1
        like_proxy = signs.is_like_proxy(address, after) and not (hop and address is UNKNOWN)
        if chain and like_proxy and hop and signs.is_internal(address):
            address = relaying(address)  # the site has named its proxies, so this is a client
        elif chain and like_proxy:
            client = reported(_past_proxies(address, chain), by=address)
            return _found(client._replace(via_trusted_proxy=hop > 0), signs.untrusted(address))
        if hop and (advice := self._last_hop.note(address, chain[-1] if chain else None)):
            notices().tell("proxy", advice)
        address = shared(address) if address is UNKNOWN else address
        return _found(
            address._replace(via_trusted_proxy=trusted or hop > 0), "", trusted or like_proxy
        )

    def _compare(self, peer: str, forwarded: str, header: str, value: str) -> Found:
        """If another header names someone new, the address that was found is only a proxy's."""
        found = self._resolve(peer, forwarded)
        known = {parse(text).text for text in (peer, *forwarded.split(","))}
        if all(parse(text).text in known for text in value.split(",")):
            return found
        return _found(shared(found.address), signs.other_header(header))


def _past_proxies(address: Address, chain: list[str]) -> Address:
    """The last in the chain that does not look like one more proxy."""
    for text in reversed(chain):
        address, after = parse(text), address
        if address is UNKNOWN or not signs.is_like_proxy(address, after):
            break
    return address


proxies = runtime.shared(Proxies)


def client_address(meta: Mapping[str, Any]) -> Address:
    return proxies().locate(meta).address


def anonymous_caller(meta: Mapping[str, Any]) -> Caller:
    return proxies().locate(meta).caller
