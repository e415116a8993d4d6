"""The admin. Importing a module registers its pages."""

from ratelimits.admin import accounts, alerts, bans, controls, keys, limits, overrides, plans, rules

__all__ = [
    "accounts",
    "alerts",
    "bans",
    "controls",
    "keys",
    "limits",
    "overrides",
    "plans",
    "rules",
]
