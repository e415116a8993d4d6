import logging

from django.apps import AppConfig, apps
from django.core.signals import request_started
from django.utils.translation import gettext_lazy as _


class RateLimitsConfig(AppConfig):
    name = "ratelimits"
    verbose_name = _("Rate limits")
    default_auto_field = "django.db.models.BigAutoField"

    def ready(self) -> None:
        from ratelimits import asgi, checks, runtime  # noqa: F401 (importing registers the checks)
        from ratelimits.engine.outage.shares import Shares
        from ratelimits.engine.store import redis_failing
        from ratelimits.http.finish import is_not_a_refusal
        from ratelimits.models import routing
        from ratelimits.patches import PATCHES
        from ratelimits.policy import audit
        from ratelimits.reporting.alerts import evaluation, outage
        from ratelimits.reporting.billing import closing, credits
        from ratelimits.reporting.usage import new_terms
        from ratelimits.reporting.usage.recovery.record import SQLRecord

        routing.install()
        audit.connect()
        new_terms.follow_edits()
        evaluation.follow_edits()
        closing.follow_accounts()
        credits.follow_edits()
        request_started.connect(runtime.run_overdue_jobs, weak=False)
        logging.getLogger("django.request").addFilter(is_not_a_refusal)
        for patch in PATCHES:
            if patch.at_start:
                patch.install()
        Shares.record = SQLRecord()
        asgi.install()
        redis_failing.connect(lambda **kwargs: outage.watch(), weak=False)
        if apps.is_installed("drf_spectacular"):
            from ratelimits.drf import schema  # noqa: F401 (importing registers the extensions)
