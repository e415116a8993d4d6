"""What is fine while trying the app out, but not in production: `manage.py check --deploy`."""

from collections.abc import Iterator

from django.conf import settings
from django.core import checks

from ratelimits.checks.middleware import ADD_IT
from ratelimits.checks.options import REDIS_LINES
from ratelimits.checks.views import limited_by_themselves
from ratelimits.conf import conf
from ratelimits.http.site.stack import OURS, places
from ratelimits.reporting.alerts.sending.recipients import default_emails


def switched_off() -> Iterator[checks.CheckMessage]:
    yield checks.Warning(
        "RATELIMITS['ENABLED'] is False, so nothing is limited.",
        "Remove that entry from the production settings.",
        id="ratelimits.W101",
    )


def counting() -> Iterator[checks.CheckMessage]:
    if conf().CACHE is None:
        yield checks.Warning(
            "RATELIMITS['CACHE'] is None, so each process grants the whole budget on its own, and "
            "a restart forgets what was spent.",
            REDIS_LINES,
            id="ratelimits.W102",
        )


def logins() -> Iterator[checks.CheckMessage]:
    if not places(OURS) and limited_by_themselves():
        yield checks.Warning(
            "There is no RateLimitMiddleware, so wrong passwords and tokens are not limited, and "
            "plans apply only to views with PlanThrottle.",
            ADD_IT,
            id="ratelimits.W103",
        )


def proxy() -> Iterator[checks.CheckMessage]:
    signs = ("SECURE_PROXY_SSL_HEADER", "USE_X_FORWARDED_HOST", "USE_X_FORWARDED_PORT")
    sign = next((name for name in signs if getattr(settings, name)), None)
    if sign and "TRUSTED_PROXIES" not in getattr(settings, "RATELIMITS", {}):
        yield checks.Warning(
            f"{sign} says that the site is behind a proxy, but TRUSTED_PROXIES is not set, so its "
            "clients share a ceiling, and no ban or allow rule applies to them.",
            'Set RATELIMITS["TRUSTED_PROXIES"] to the proxies\' networks or to their number. Set '
            "it to 0 if REMOTE_ADDR is the client's address already. If the proxy does not "
            'write X-Forwarded-For, name its header in RATELIMITS["ADDRESS_HEADER"].',
            id="ratelimits.W104",
        )


def alerts() -> Iterator[checks.CheckMessage]:
    if not (default_emails() or conf().SLACK_SECRET_URL):
        yield checks.Warning(
            "Alerts have no recipient, unless their rule names its own.",
            'Set RATELIMITS["ALERT_EMAILS"], RATELIMITS["SLACK_SECRET_URL"] or ADMINS.',
            id="ratelimits.W105",
        )
