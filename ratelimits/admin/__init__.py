"""The admin. Importing a module registers its pages."""

from ratelimits.admin import (  # noqa: F401
    accounts,
    alerts,
    bans,
    controls,
    insight,
    keys,
    limits,
    overrides,
    plans,
    rules,
)
