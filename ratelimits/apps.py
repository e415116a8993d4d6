from django.apps import AppConfig, apps
from django.utils.translation import gettext_lazy as _


class RateLimitsConfig(AppConfig):
    name = "ratelimits"
    verbose_name = _("Rate limits")
    default_auto_field = "django.db.models.BigAutoField"

    def ready(self) -> None:
        from ratelimits import caching, checks  # noqa: F401 (importing registers the checks)
        from ratelimits.engine.store import Store
        from ratelimits.gate import hooks
        from ratelimits.policy import audit
        from ratelimits.reporting import outage

        audit.connect()
        hooks.install()
        caching.install()
        Store.on_outage = outage.watch
        if apps.is_installed("drf_spectacular"):
            from ratelimits.drf import schema

            schema.install()
