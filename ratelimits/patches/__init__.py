"""The few functions of other packages that are wrapped, because nothing else gives a safe default
with no set-up. Each has a file here. While ENABLED is false, they only keep keys, scopes and
tenants in force."""

from ratelimits.patches import cors, drf_views, openapi, page_cache, passwords, tenants

PATCHES = [
    patch
    for module in (cors, drf_views, openapi, page_cache, passwords, tenants)
    for patch in module.PATCHES
]
