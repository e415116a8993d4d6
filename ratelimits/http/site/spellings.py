"""The other paths that reach the same view, with the same arguments, as a request's own."""

import functools
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from django.conf import settings
from django.urls import LocalePrefixPattern, ResolverMatch, get_resolver
from django.utils.regex_helper import normalize

Trail = tuple[Any, ...]  # each include() on the way to a URL pattern, and then that pattern


class Form(NamedTuple):
    template: str  # such as /reports/%(pk)s/
    parameters: frozenset[str]
    elsewhere: bool  # it is of another URL pattern


def trails(entries: Iterable[Any], outer: Trail = ()) -> Iterator[Trail]:
    """In the order in which Django tries them."""
    for entry in entries:
        if hasattr(entry, "url_patterns"):
            yield from trails(entry.url_patterns, (*outer, entry))
        else:
            yield (*outer, entry)


def spellings(
    match: ResolverMatch, path: str, urlconf: Any = None, formats: Iterable[str] = ()
) -> list[tuple[str, bool]]:
    """The nearest first, each with whether it is of another URL pattern or format.

    `/reports/007.json` is also `/reports/7/` and, if `formats` has "csv", `/reports/7.csv`.
    None has a language prefix.
    """
    if not match.tried:
        return []
    forms, ignored, takes_formats = _forms(tuple(match.tried[-1]), urlconf)
    values = match.kwargs or {f"_{place}": value for place, value in enumerate(match.args)}
    given = values.keys() - ignored
    found = [(form.template % values, form.elsewhere) for form in forms if form.parameters == given]
    if takes_formats:
        found += [(f"{bare.rstrip('/')}.{each}", True) for each in formats for bare, _ in found]
    return [spelling for spelling in found if spelling[0] != path]


@functools.lru_cache(maxsize=16384)
def _forms(trail: Trail, urlconf: Any) -> tuple[list[Form], set[str], bool]:
    """Also the arguments that are in none, which are the URLconf's own and DRF's format, and
    whether the view has a URL that takes a format."""
    suffix = getattr(settings, "REST_FRAMEWORK", {}).get("FORMAT_SUFFIX_KWARG", "format")
    forms = {form.template: form for form in _forms_of(trail, suffix, False)}
    kin = _by_view(get_resolver(urlconf)).get(id(trail[-1].callback), ())
    for other in kin:
        if trail[-1].name and _name(other) == _name(trail) and _fixed(other) == _fixed(trail):
            for form in _forms_of(other, suffix, True):
                forms.setdefault(form.template, form)
    takes_formats = any(suffix in other[-1].pattern.regex.groupindex for other in kin)
    return list(forms.values()), {suffix, *_fixed(trail)}, takes_formats


def _forms_of(trail: Trail, suffix: str, elsewhere: bool) -> Iterator[Form]:
    patterns = (step.pattern for step in trail if not isinstance(step.pattern, LocalePrefixPattern))
    regex = "".join(pattern.regex.pattern.removeprefix("^") for pattern in patterns)
    for template, names in normalize(regex):
        template = re.sub(r"%(?!\(\w+\)s)", "%%", template)
        bare, suffixed = re.subn(rf"\.?%\({suffix}\)s/?$", "", template)
        for each in (bare, f"{bare}/") if suffixed else (bare,):
            if each.strip("/") and f"%({suffix})s" not in each:  # empty where Django cannot tell
                yield Form(f"/{each}", frozenset(names) - {suffix}, elsewhere)


@functools.lru_cache(maxsize=16)
def _by_view(resolver: Any) -> dict[int, list[Trail]]:
    found = defaultdict(list)
    for trail in trails(resolver.url_patterns):
        found[id(trail[-1].callback)].append(trail)
    return found


def _name(trail: Trail) -> tuple[str, ...]:
    return (*(step.namespace for step in trail[:-1] if step.namespace), trail[-1].name)


def _fixed(trail: Trail) -> dict[str, Any]:
    given = [*(step.default_kwargs for step in trail[:-1]), trail[-1].default_args]
    return {name: value for arguments in given for name, value in arguments.items()}
