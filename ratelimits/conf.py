"""The RATELIMITS setting, read lazily and checked."""

import ipaddress
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from difflib import get_close_matches
from typing import Any

from django.conf import settings
from django.core.exceptions import ImproperlyConfigured
from django.core.signals import setting_changed
from django.dispatch import receiver

from ratelimits import runtime

HEADER_FAMILIES = ("ratelimit", "x-ratelimit", "policy", "ietf")
CAPTCHA_PROVIDERS = ("turnstile", "hcaptcha", "recaptcha", "recaptcha-v3")


@dataclass(frozen=True, slots=True)
class Settings:
    ENABLED: bool = True
    CACHE: str | None = "default"
    CLUSTER: bool = False
    PATHS: Sequence[str] = ("/",)
    TIMEOUT: float = 0.25
    ON_OUTAGE: str = "local"
    TRUSTED_PROXIES: Sequence[str] | int = ()
    ADDRESS_HEADER: str = "X-Forwarded-For"
    IDENTIFY: str | None = None
    HEADERS: Sequence[str] = ("ratelimit", "x-ratelimit", "policy")
    REFUSAL_BODY: str | None = None
    API_KEY_PREFIX: str = "rl_"
    API_KEY_HEADER: str = "X-API-Key"
    MAX_HELD: int | None = None
    CAPTCHA: Mapping[str, Any] | None = None
    ALERT_EMAILS: Sequence[str] = ()
    ALERT_CHANNELS: Mapping[str, str] | None = None
    ALERT_PRIVATE_NETWORKS: Sequence[str] = ()
    SLACK_SECRET_URL: str | None = None
    SITE_URL: str | None = None
    METRICS_TOKEN: str | None = None
    GATEWAY_SECRET: str | None = None


def _list_of(valid: Callable[[str], object]) -> Callable[[Any], bool]:
    return lambda value: (
        isinstance(value, list | tuple) and all(isinstance(v, str) and valid(v) for v in value)
    )


def _optional(pattern: str) -> Callable[[Any], bool]:
    return lambda value: value is None or bool(re.fullmatch(pattern, value))


def _captcha(value: Any) -> bool:
    required = {"PROVIDER", "SITE_KEY", "SECRET_KEY"}
    return value is None or (
        required <= set(value) <= required | {"VERIFY_URL", "ACTION", "HOSTS"}
        and _list_of(bool)(value.get("HOSTS", ()))
        and value["PROVIDER"] in CAPTCHA_PROVIDERS
    )


def _channels(value: Any) -> bool:
    return isinstance(value, Mapping | None) and all(
        re.fullmatch(r"[\w-]{1,30}", kind) and re.fullmatch(r"\w+(\.\w+)+", path)
        for kind, path in (value or {}).items()
    )


_networks = _list_of(lambda text: ipaddress.ip_network(text.strip(), strict=False))
_BOOLEAN = (lambda value: isinstance(value, bool), "True or False")
_FUNCTION = (_optional(r"\w+(\.\w+)+"), "the dotted path of a function, or None")
_URL = (_optional(r"(https?://\S+)?"), "an http(s) URL, or None")
_RULES: dict[str, tuple[Callable[[Any], bool], str]] = {
    "ENABLED": _BOOLEAN,
    "CACHE": (_optional(".+"), "an alias from CACHES, or None"),
    "CLUSTER": _BOOLEAN,
    "PATHS": (_list_of(lambda p: p.startswith("/")), 'a list of prefixes, such as ["/api/"]'),
    "TIMEOUT": (lambda value: 0 < value <= 30, "seconds, above 0 and at most 30"),
    "ON_OUTAGE": (lambda v: v in ("local", "allow", "refuse"), '"local", "allow" or "refuse"'),
    "TRUSTED_PROXIES": (
        lambda value: value >= 0 if type(value) is int else _networks(value),
        'a list of networks, such as ["10.0.0.0/8"], or a number of hops',
    ),
    "ADDRESS_HEADER": (
        lambda name: bool(re.fullmatch(r"(?i)[a-z][a-z0-9-]*", name)),
        'the name of the header in which your proxy names the client, such as "X-Real-IP"',
    ),
    "IDENTIFY": _FUNCTION,
    "HEADERS": (_list_of(HEADER_FAMILIES.__contains__), f"a list drawn from {HEADER_FAMILIES}"),
    "REFUSAL_BODY": _FUNCTION,
    "API_KEY_PREFIX": (
        lambda value: bool(re.fullmatch(r"[A-Za-z0-9_]{1,15}_", value)),
        'up to 16 letters, digits and underscores that end in one, such as "acme_"',
    ),
    "API_KEY_HEADER": (
        lambda name: bool(re.fullmatch(r"(?i)(?!authorization$|cookie$)[a-z][a-z0-9-]*", name)),
        'the name of a header that holds only the key, such as "X-API-Key"',
    ),
    "MAX_HELD": (lambda v: v is None or (type(v) is int and v > 0), "a number above 0, or None"),
    "CAPTCHA": (
        _captcha,
        f"a dict of PROVIDER (one of {CAPTCHA_PROVIDERS}), SITE_KEY and SECRET_KEY, and optionally "
        "ACTION, a list of HOSTS and VERIFY_URL",
    ),
    "ALERT_EMAILS": (_list_of(lambda text: "@" in text), "a list of email addresses"),
    "ALERT_CHANNELS": (_channels, 'a dict such as {"sms": "myapp.alerts.Sms"}'),
    "ALERT_PRIVATE_NETWORKS": (_networks, 'a list of networks, such as ["10.1.2.0/24"]'),
    "SLACK_SECRET_URL": _URL,
    "SITE_URL": _URL,
    "METRICS_TOKEN": (_optional(r"\S*"), "a string with no spaces, or None"),
    "GATEWAY_SECRET": (_optional(r"(?a)[\w.~+/=-]*"), "letters, digits and -_.~+/=, or None"),
}


def problems() -> Iterator[str]:
    """Say what is wrong with RATELIMITS. Values are never quoted, since some are secrets."""
    given = getattr(settings, "RATELIMITS", {})
    if not isinstance(given, Mapping):
        yield "RATELIMITS must be a dict."
        return
    for name, value in given.items():
        if name not in _RULES:
            close = get_close_matches(str(name).upper(), _RULES, n=1)
            guess = f" Did you mean {close[0]!r}?" if close else ""
            yield f"RATELIMITS has no setting {name!r}.{guess}"
            continue
        valid, expected = _RULES[name]
        try:
            ok = valid(value)
        except (TypeError, ValueError):
            ok = False
        if not ok:
            yield f"RATELIMITS[{name!r}] must be {expected}."


@runtime.shared
def conf() -> Settings:
    if found := list(problems()):
        raise ImproperlyConfigured(" ".join(found))
    return Settings(**getattr(settings, "RATELIMITS", {}))


@receiver(setting_changed)
def _follow_settings(setting: str, **kwargs: Any) -> None:
    read = ("RATELIMITS", "CACHES", "ROOT_URLCONF", "STATIC_URL", "MEDIA_URL")
    if setting in (*read, "SECRET_KEY", "SECRET_KEY_FALLBACKS"):
        runtime.reset()
