"""The admin. Importing this puts its pages on `admin.site`, and `register` on any other."""

from django.apps import apps
from django.contrib import admin

from ratelimits.admin import bans  # noqa: F401
from ratelimits.admin.alerts import channels, deliveries, incidents  # noqa: F401
from ratelimits.admin.alerts import rules as alert_rules  # noqa: F401
from ratelimits.admin.billing import credits, statements  # noqa: F401
from ratelimits.admin.customers import accounts, keys, overrides  # noqa: F401
from ratelimits.admin.insight import pages  # noqa: F401
from ratelimits.admin.policy import controls, limits, plans, rules  # noqa: F401

__all__ = ["register"]

_PAGES = {
    model: type(admin.site.get_model_admin(model))
    for model in apps.get_app_config("ratelimits").get_models()
    if admin.site.is_registered(model)
}


def register(site: admin.AdminSite) -> None:
    """Put every page of this app on `site`, except for models that it has already."""
    for model, page in _PAGES.items():
        if not site.is_registered(model):
            site.register(model, page)
