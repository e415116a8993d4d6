"""The dashboard and the support page for one client. Importing this registers them."""

from ratelimits.admin.insight import pages
from ratelimits.admin.insight.evidence import peaks

__all__ = ["pages", "peaks"]
