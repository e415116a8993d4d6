"""Whom a new, edited or deleted rule lets past the limits or keeps out."""

import ipaddress
from collections.abc import Iterator, Sequence
from datetime import timedelta

from django.core.exceptions import ValidationError
from django.utils.translation import gettext as _
from django.utils.translation import ngettext, ngettext_lazy

from ratelimits.conf import conf
from ratelimits.core import addresses
from ratelimits.models import Rule, Span, Usage, history
from ratelimits.models.base import Network, read_networks
from ratelimits.policy.networks import NetworkMap, block
from ratelimits.policy.rules import glob
from ratelimits.preview.callers import on_accounts
from ratelimits.preview.effect import Effect, some_of
from ratelimits.preview.state import State
from ratelimits.preview.terms import UNLIMITED, Difference, Sentence
from ratelimits.subjects import Kind, Subject

WIDE = {4: 2**16, 6: 2**96}  # more addresses than a /16, or an IPv6 /32
_INSIDE = "127.0.0.0/8 10.0.0.0/8 172.16.0.0/12 192.168.0.0/16 100.64.0.0/10 ::1 fc00::/7"
_USUAL_AGENTS = {
    "Chrome": "mozilla/5.0 (windows nt 10.0; win64; x64) applewebkit/537.36 (khtml, like gecko) "
    "chrome/130.0.0.0 safari/537.36",
    "Firefox": "mozilla/5.0 (x11; linux x86_64; rv:130.0) gecko/20100101 firefox/130.0",
}
_BLOCKED = Sentence(
    ngettext_lazy(
        "%(who)s is blocked: all its calls get a 403.",
        "%(who)s are blocked: all their calls get a 403.",
        "count",
    )
)


def effects(before: State, after: State) -> Iterator[Effect]:
    for pk, rule in before.rules.items():
        if pk not in after.rules or after.rules[pk].action != rule.action:
            if rule.action == Rule.Action.BLOCK:
                text = _("Those whom the rule “%s” blocks are let in again.") % rule
            else:
                text = _("Those whom the rule “%s” allows are limited again.") % rule
            yield Effect(text, gist=text)
    for pk, rule in after.rules.items():
        old = before.rules.get(pk)
        yield from _of_rule(old if old and old.action == rule.action else Rule(), rule, after)


def _of_rule(old: Rule, rule: Rule, state: State) -> Iterator[Effect]:
    """Only what is new in it counts."""
    blocks = rule.action == Rule.Action.BLOCK
    if rule.account_id and rule.account_id != old.account_id:
        yield on_accounts(Difference(_BLOCKED if blocks else UNLIMITED), [rule.account_id], state)
    for pattern in sorted(set(rule.patterns) - set(old.patterns)):
        matches = glob(f"*{pattern}*").match
        if browsers := [name for name, agent in _USUAL_AGENTS.items() if matches(agent)]:
            text = _("The user agent “%s” blocks ordinary browsers.") % pattern
            yield Effect(text, ", ".join(browsers), gist=text)
    if rule.networks == old.networks:
        return
    known = set(_networks(old))
    added = [network for network in dict.fromkeys(_networks(rule)) if network not in known]
    warnings = [*(_inside(added) if blocks else ()), *_wide(added, blocks)]
    if warnings:
        yield from warnings
        yield _seen_lately(added)


def _networks(rule: Rule) -> list[Network]:
    try:
        return read_networks(rule.networks)
    except ValidationError:  # written past save(), and so not enforced
        return []


def _inside(networks: Sequence[Network]) -> Iterator[Effect]:
    proxies = conf().TRUSTED_PROXIES
    own = read_networks(_INSIDE) + ([] if isinstance(proxies, int) else read_networks(proxies))
    if found := [n for n in networks if any(n.overlaps(o) for o in own if o.version == n.version)]:
        text = _(
            "This blocks private, loopback or proxy addresses, so the site's own health checks "
            "and internal callers get a 403. Take those lines out unless you mean it."
        )
        examples = some_of(found, len(found), most=10)
        yield Effect(text, examples, gist=text + examples)


def _wide(networks: Sequence[Network], blocks: bool) -> Iterator[Effect]:
    for version, wide in WIDE.items():
        own = sorted((n for n in networks if n.version == version), key=lambda n: n.prefixlen)
        if sum(network.num_addresses for network in own) <= wide:
            continue
        merged = list(ipaddress.collapse_addresses(own))  # type: ignore[type-var]
        total = sum(network.num_addresses for network in merged)
        if total == 2 ** own[0].max_prefixlen:
            who = _("Every IPv%d address") % version
            text = (_("%s gets a 403.") if blocks else _("%s becomes unlimited.")) % who
        else:
            who = _("%s IPv4 addresses") % f"{total:,}"
            if version == 6:
                who = _("%s IPv6 networks (/64)") % f"{total >> 64:,}"
            text = (_("%s get a 403.") if blocks else _("%s become unlimited.")) % who
        yield Effect(text, some_of(own, len(own)), gist=text)


def _seen_lately(networks: Sequence[Network]) -> Effect:
    listed = NetworkMap([(map(block, networks), True)])
    rows = Usage.objects.filter(
        span=Span.HOUR,
        start__gt=history.now() - timedelta(days=1),
        subject__range=Kind.ADDRESS.stored_range,
    )
    subjects = filter(Kind.ADDRESS.holds, rows.values_list("subject", flat=True).distinct())
    callers = (Subject(subject).id for subject in subjects)
    seen = [text for text in callers if listed.get(addresses.parse(text.split("/")[0]).number)]
    text = ngettext(
        "%s anonymous caller of the last 24 hours is among them.",
        "%s anonymous callers of the last 24 hours are among them.",
        len(seen),
    )
    return Effect(text % f"{len(seen):,}", some_of(seen, len(seen)))
