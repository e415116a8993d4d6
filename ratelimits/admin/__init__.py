"""The admin. Importing a module registers its pages."""

from ratelimits.admin import accounts, keys, limits, overrides, plans

__all__ = ["accounts", "keys", "limits", "overrides", "plans"]
