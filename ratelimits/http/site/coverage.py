"""Which of the site's URLs an endpoint's match, or a prefix, covers."""

import functools

from django.conf import settings
from django.utils.translation import gettext as _

from ratelimits import models, runtime
from ratelimits.conf import conf
from ratelimits.http.site.catalog import SEGMENT, URL, site_urls
from ratelimits.policy.endpoints import Endpoint, Endpoints


class Coverable:
    def __init__(self) -> None:
        self.all = [url for url in site_urls() if not url.is_admin]  # no endpoint applies there
        self.matching = functools.lru_cache(maxsize=4096)(self._matching)

    def _matching(self, match: str) -> list[URL]:
        if not match.startswith("/"):
            only = Endpoints([Endpoint.of(models.Endpoint(pk=0, match=match))])
            return [url for url in self.all if only.by_name(url.match.view_name, "")]
        language, slash, rest = match[1:].partition("/")
        forms = {match, slash + rest} if language in dict(settings.LANGUAGES) else {match}
        if "*" not in match:
            forms = {form.rstrip("/") + end for form in forms for end in ("", "/")}
        return [url for url in self.all if any(_overlap(form, url.shape) for form in forms)]


coverable = runtime.part(Coverable)


def elsewhere(match: str) -> str:
    """What a path may match that is not in Django's URLs. ASGI_APPLICATION is Channels' setting."""
    doors = [_("calls through a gateway")] if conf().GATEWAY_SECRET else []
    doors += [_("WebSockets")] if getattr(settings, "ASGI_APPLICATION", None) else []
    return _("Only %s") % ", ".join(doors) if doors and match.startswith("/") else ""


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
        elif theirs == SEGMENT:
            states += [(i + 1, j), (i + 1, j + 1)] if ours not in ("", "/") else []
        elif ours == theirs:
            states.append((i + 1, j + 1))
    return False
