"""The site's own URLs: what an endpoint can be picked from, and whether it matches any."""

import functools
import re
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from django.conf import settings
from django.urls import LocalePrefixPattern, URLResolver, get_resolver
from django.utils.regex_helper import normalize

from ratelimits import models
from ratelimits.policy.endpoints import Endpoint, Endpoints
from ratelimits.process import per_process

_SEGMENT = "\0"  # in a path, a parameter that holds no slash. * is one that may.


class URL(NamedTuple):
    name: str  # with its namespaces; for a URL with no name, its view's dotted path
    named: bool
    path: str
    view: Any

    @property
    def glob(self) -> str:
        return re.sub(rf"[*{_SEGMENT}]+", "*", self.path)


class SiteURLs:
    def __init__(self) -> None:
        self.all = list(_walk(get_resolver().url_patterns, "", "/"))
        self.matching = functools.lru_cache(maxsize=4096)(self._matching)

    def _matching(self, match: str) -> list[URL]:
        if not match.startswith("/"):
            only = Endpoints([Endpoint.of(models.Endpoint(pk=0, match=match))])
            return [url for url in self.all if only.by_name(url.name, "")]
        language, slash, rest = match[1:].partition("/")
        forms = {match, slash + rest} if language in dict(settings.LANGUAGES) else {match}
        if "*" not in match:
            forms = {form.rstrip("/") + end for form in forms for end in ("", "/")}
        return [url for url in self.all if any(_overlap(form, url.path) for form in forms)]


site_urls = per_process(SiteURLs)


def suggestions() -> list[tuple[str, str]]:
    """Each URL's name beside its path, or its path if it has no name."""
    offered: dict[str, str] = {}
    for url in site_urls().all:
        offered.setdefault(*((url.name, url.glob) if url.named else (url.glob, "")))
    return sorted(offered.items())


def _walk(patterns: Iterable[Any], namespace: str, prefix: str) -> Iterator[URL]:
    """The admin is left out, since no endpoint applies to it."""
    for entry in patterns:
        regex = entry.pattern.regex.pattern
        path = prefix + ("" if isinstance(entry.pattern, LocalePrefixPattern) else _path(regex))
        if not isinstance(entry, URLResolver):
            open_ended = ".*" in regex or not regex.endswith(("$", r"\Z"))
            name = namespace + (entry.name or entry.lookup_str)
            yield URL(name, bool(entry.name), path + "*" * open_ended, entry.callback)
        elif entry.app_name != "admin":
            inner = f"{namespace}{entry.namespace}:" if entry.namespace else namespace
            yield from _walk(entry.url_patterns, inner, path)


def _path(regex: str) -> str:
    template = normalize(regex)[-1][0]  # the last has every optional part
    return re.sub(r"%\(\w+\)s", "*" if ".+" in regex else _SEGMENT, template)


def _overlap(glob: str, path: str) -> bool:
    """Whether some request could fit both. A state is how far each has been read."""
    seen, states = set(), [(0, 0)]
    while states:
        state = i, j = states.pop()
        if state in seen:
            continue
        seen.add(state)
        ours, theirs = glob[i : i + 1], path[j : j + 1]
        if not (ours or theirs):
            return True
        if ours == "*" or theirs == "*":
            states += [(i + bool(ours), j), (i, j + bool(theirs))]
        elif theirs == _SEGMENT:
            states += [(i + 1, j), (i + 1, j + 1)] if ours not in ("", "/") else []
        elif ours == theirs:
            states.append((i + 1, j + 1))
    return False
