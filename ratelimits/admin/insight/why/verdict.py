"""The answer for right now: what a request would get, by what, and what could not be asked."""

from collections.abc import Iterator
from typing import Any

from django.http import HttpRequest
from django.utils.translation import gettext as _

from ratelimits.admin.editing.pages import may_view
from ratelimits.admin.insight.why.causes import Cause, Causes
from ratelimits.admin.insight.why.question import Question
from ratelimits.admin.insight.why.trial import Trial
from ratelimits.conf import conf
from ratelimits.core.addresses import UNKNOWN
from ratelimits.core.foresee import can_tell
from ratelimits.models import Override, history
from ratelimits.reporting.usage.reports.times import Times
from ratelimits.templatetags.ratelimits_tags import wait_in_words


def verdict(request: HttpRequest, question: Question, trial: Trial) -> dict[str, Any]:
    causes = Causes(request, question, trial)
    kind, headline = _headline(trial)
    refusal = trial.admission.refusal if kind == "refused" else None
    return {
        "kind": kind,
        "headline": headline,
        "refusal": refusal,
        "causes": [*causes, *_endpoint(causes), *_overrides(causes)],
        "unknowns": list(_unknowns(trial)),
    }


def _headline(trial: Trial) -> tuple[str, str]:
    """Its colour and its words."""
    refusal, decision, sender = trial.admission.refusal, trial.admission.decision, trial.sender
    if not conf().ENABLED:
        return "shadow", _('No limit or rule applies: RATELIMITS["ENABLED"] is false.')
    if decision is not None and decision.degraded:
        return "shadow", _("Redis is not answering, so the limits cannot be asked.")
    if refusal is None:
        if decision is not None and decision.max_wait:
            wait = wait_in_words(decision.retry_after or 1)
            return "near", _("A request now would be held for about %s, and then allowed.") % wait
        return "good", _("A request now would be allowed.")
    lacks_address = sender.key and sender.key.networks and trial.origin.address is UNKNOWN
    if (
        lacks_address
        and refusal.status == 403
        and not (sender.account and sender.account.suspended)
    ):
        return "shadow", _("Whether a request is allowed depends on its address.")
    if refusal.retry_after:
        told = _("A request now would be refused with a %(status)d, and told to wait %(wait)s.")
        return "refused", told % {
            "status": refusal.status,
            "wait": wait_in_words(refusal.retry_after),
        }
    return "refused", _("A request now would be refused with a %d.") % refusal.status


def _endpoint(causes: Causes) -> Iterator[Cause]:
    route, path, match = causes.trial.target
    if not path:
        return
    if route.exempt:
        detail = _("It is exempt from plans.")
    elif not route.planned:
        detail = _("No plan applies at this URL.")
    elif route.compute_cost and match:
        detail = _("Its cost depends on the request, and is taken as %d here.") % route.cost
    else:
        detail = _("It costs %s.") % f"{causes.trial.admission.cost or route.cost:,}"
    if not match:
        detail += " " + _("No view answers it, so it gets a 404 unless it is refused.")
    if route.endpoint:
        title = _("%(path)s comes under the endpoint %(endpoint)s")
        edit = causes.page(_("Edit the endpoint"), "endpoint", route.endpoint.id)
        yield Cause(title % {"path": path, "endpoint": route.endpoint}, detail, edit, kind="change")
    else:
        yield Cause(_("%s comes under no endpoint") % path, detail, kind="change")


def _overrides(causes: Causes) -> Iterator[Cause]:
    account, now = causes.trial.sender.account, history.now()
    if not (account and account.variant and account.variant.overrides):
        return
    running = Override.objects.filter(account=account.id, starts_at__lte=now).lasting_past(now)
    for override in running.select_related("limit", "author"):
        end = override.ends_at
        facts = [_("Until %s") % Times().full(end.timestamp()) if end else _("With no end")]
        if may_view(causes.request, "override"):
            facts += [override.reason, _("by %s") % override.author if override.author else ""]
        edit = causes.page(_("Edit the override"), "override", override.pk)
        yield Cause(
            _("Override: %s") % override, " · ".join(filter(None, facts)), edit, kind="change"
        )


def _unknowns(trial: Trial) -> Iterator[str]:
    """What could still refuse a real request."""
    route, origin, limits = trial.target.route, trial.origin, trial.admission.limits
    if trial.admission.refusal or route.free:
        return
    if not trial.target.path:
        yield _("Give a URL to take its endpoint's cost, scopes and limits into account.")
    rules = route.snapshot.rules.rows
    blind = [per for per in (limits.pers if limits else ()) if not can_tell(per, origin)]
    if origin.address is UNKNOWN and ("ip" in blind or any(rule.networks for rule in rules)):
        yield _("Give an address to check the rules and limits that go by it.")
    if not origin.user_agent and any(rule.user_agents for rule in rules):
        yield _("Give a user agent to check the rules that go by it.")
    if any(per != "ip" for per in blind):
        yield _("Limits that go by the request's content were not asked.")
    if route.snapshot.sheds and route.planned:
        yield _("Under overload it could be shed, with a 503.")
    if conf().IDENTIFY and not trial.sender.tenant:
        yield _("The site's IDENTIFY function may count it for a tenant instead.")
