"""Policy, keys, history and alerts, as rows."""

from ratelimits.models import loading, lock_rows  # noqa: F401 (importing connects their receivers)
from ratelimits.models.alerts.channels import AlertChannel
from ratelimits.models.alerts.deliveries import Delivery
from ratelimits.models.alerts.incidents import Alert
from ratelimits.models.alerts.rules import AlertRule
from ratelimits.models.applications import OAuthApplication
from ratelimits.models.billing.credits import Credit
from ratelimits.models.billing.milestones import Milestone
from ratelimits.models.billing.statements import Excess, Statement
from ratelimits.models.billing.windows import PastWindow
from ratelimits.models.changes import Change, Submission
from ratelimits.models.customers.accounts import Account, PastTerms
from ratelimits.models.customers.members import Membership
from ratelimits.models.customers.overrides import Override
from ratelimits.models.history import (
    Checkpoint,
    Claim,
    Hold,
    MeterTotal,
    MeterUsage,
    Quota,
    Receipt,
    Refund,
    Refusal,
    Run,
    SavedBatch,
    Sender,
    Span,
    Traffic,
    Usage,
)
from ratelimits.models.keys import APIKey
from ratelimits.models.policy.controls import Controls
from ratelimits.models.policy.endpoints import Endpoint
from ratelimits.models.policy.limits import Limit
from ratelimits.models.policy.plans import Plan, Priority
from ratelimits.models.policy.rules import Ban, Rule

__all__ = [
    "APIKey",
    "Account",
    "Alert",
    "AlertChannel",
    "AlertRule",
    "Ban",
    "Change",
    "Checkpoint",
    "Claim",
    "Controls",
    "Credit",
    "Delivery",
    "Endpoint",
    "Excess",
    "Hold",
    "Limit",
    "Membership",
    "MeterTotal",
    "MeterUsage",
    "Milestone",
    "OAuthApplication",
    "Override",
    "PastTerms",
    "PastWindow",
    "Plan",
    "Priority",
    "Quota",
    "Receipt",
    "Refund",
    "Refusal",
    "Rule",
    "Run",
    "SavedBatch",
    "Sender",
    "Span",
    "Statement",
    "Submission",
    "Traffic",
    "Usage",
]
