"""Everything that stands in a request's way, each with what staff can do about it."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from django.http import HttpRequest
from django.urls import NoReverseMatch
from django.utils.translation import gettext as _

from ratelimits.admin.editing.pages import may, may_view, url_on
from ratelimits.admin.insight.actions import offered
from ratelimits.admin.insight.why.question import Question
from ratelimits.admin.insight.why.trial import Trial
from ratelimits.core.access import check_key, check_scopes, rule_for
from ratelimits.core.addresses import UNKNOWN
from ratelimits.core.mirrors import CEILINGS
from ratelimits.engine import clock
from ratelimits.engine.backends.server import Unavailable
from ratelimits.logins import lifting
from ratelimits.models import Ban, Limit
from ratelimits.policy.rules import BLOCK, bans_in_force
from ratelimits.reporting.usage.reports.times import Times
from ratelimits.subjects import Kind, Subject


class Link(NamedTuple):
    text: str
    url: str


class Cause(NamedTuple):
    title: str
    detail: str = ""
    remedies: Sequence[Link] = ()
    lift: str = ""  # the subject of a ban or lockout that this user may lift
    kind: str = "refused"  # its colour


@dataclass
class Causes:
    request: HttpRequest
    question: Question
    trial: Trial

    def __iter__(self) -> Iterator[Cause]:
        for found in (self._key, self._account, self._rule, self._bans, self._scopes, self._limit):
            yield from found()

    def page(self, text: str, model: str, pk: object) -> list[Link]:
        """A link to a row's page, if this user may open it."""
        return self._link(text, f"{model}_change", pk) if may_view(self.request, model) else []

    def _new(self, text: str, model: str, **initial: str) -> list[Link]:
        """A link to the form that adds such a row to the account, likewise."""
        account = self.question.client.own_account
        if not (account and may(self.request, f"add_{model}")):
            return []
        return self._link(text, f"{model}_add", account=account.pk, **initial)

    def _actions(self, *names: str) -> list[Link]:
        client, site = self.question.client, self.request.current_app
        titles = offered(self.request, client, names).items()
        return [Link(text, url_on(site, "client_action", n, client.subject)) for n, text in titles]

    def _link(self, text: str, page: str, *args: object, **query: object) -> list[Link]:
        try:
            return [Link(text, url_on(self.request.current_app, page, *args, **query))]
        except NoReverseMatch:  # this site leaves the page out
            return []

    def _key(self) -> Iterator[Cause]:
        key, address = self.question.key, self.trial.origin.address
        if not (key and (refusal := check_key(self.trial.sender, address))):
            return
        edit, times = self.page(_("Open the key"), "apikey", key.pk), Times()
        if refusal.status == 401:
            if key.revoked_at:
                why = _("It was revoked on %s.") % times.full(key.revoked_at.timestamp())
            elif key.expires_at and (end := key.expires_at.timestamp()) <= clock.now():
                why = _("It expired on %s.") % times.full(end)
            else:
                why = _("Its user, %s, is deactivated.") % key.user
            edit += self._new(_("Issue a new key"), "apikey")
            yield Cause(_("The key %s does not work") % key, why, edit)
        elif not key.account.suspended:
            why = _("%s is not in its allowed networks.") % address.text
            if address is UNKNOWN:
                why = _("Give the client's address to see whether it is in one of them.")
            yield Cause(_("The key %s works only from some networks") % key, why, edit)

    def _account(self) -> Iterator[Cause]:
        if (account := self.trial.sender.account) and account.suspended:
            detail = _("Its keys and its members are refused.")
            edit = self.page(_("End the suspension"), "account", account.id)
            yield Cause(_("The account is suspended"), detail, edit)

    def _rule(self) -> Iterator[Cause]:
        trial = self.trial
        route = trial.target.route
        if route.free or not (rule := rule_for(route.snapshot, trial.origin, trial.sender)):
            return
        blocks = rule.action == BLOCK
        if not may_view(self.request, "rule"):
            title, facts = _("A block rule matches") if blocks else _("An allow rule matches"), []
        else:
            title = _("The block rule “%s” matches") if blocks else _("The allow rule “%s” matches")
            title, facts = title % rule.name, [rule.reason]
        facts += [] if blocks else [_("No limit applies under it")]
        if rule.expires_at:
            facts.append(_("Until %s") % Times().full(rule.expires_at.timestamp()))
        edit = self.page(_("Edit the rule"), "rule", rule.pk)
        yield Cause(
            title, " · ".join(filter(None, facts)), edit, kind="refused" if blocks else "good"
        )

    def _bans(self) -> Iterator[Cause]:
        may_lift = may(self.request, "delete_ban")
        if not (may_lift or may_view(self.request, "ban")):
            return
        user, address = self.question.user, self.trial.origin.address
        names = [address.text]
        names += (
            [user.get_username(), getattr(user, user.get_email_field_name(), "")] if user else []
        )
        subjects = {
            subject for name in names if name for subject in lifting.subjects_named(str(name))
        }
        try:
            standing = lifting.standing(subjects) if subjects else []
        except Unavailable:
            standing = list(bans_in_force().filter(subject__in=subjects))
        for ban in standing:
            stops = {
                Ban.Kind.BAN: _("It stops requests that have no key and no user."),
                Ban.Kind.KEYS: _("Bad keys get a 429 in place of a 401. Valid keys pass."),
            }.get(Ban.Kind(ban.kind), _("It stops signing in with a password, and nothing else."))
            title = _("%(kind)s until %(end)s: %(who)s") % {
                "kind": ban.get_kind_display(),
                "end": Times().full(ban.expires_at.timestamp()),
                "who": ban.label,
            }
            yield Cause(title, stops, lift=ban.subject if may_lift else "")

    def _scopes(self) -> Iterator[Cause]:
        route, key = self.trial.target.route, self.question.key
        if not (route.takes_keys and (refusal := check_scopes(route, self.trial.sender))):
            return
        if key:
            lacking = ", ".join(sorted(route.scopes - set(key.scopes)))
            edit = self.page(_("Edit the key's scopes"), "apikey", key.pk)
            yield Cause(_("The key lacks %s") % lacking, refusal.message, edit)
        else:
            yield Cause(_("No key is sent"), refusal.message)

    def _limit(self) -> Iterator[Cause]:
        limits, decision = self.trial.admission.limits, self.trial.admission.decision
        if decision is None or decision.allowed or decision.degraded:
            return
        assert limits and decision.counter
        counter = decision.counter
        never = decision.retry_after is None and not counter.credits
        limit = next((x for x in limits.limits if x.id and x.id == counter.limit_id), None)
        key, counted = self.question.key, Subject(self.trial.admission.subjects[counter.per])
        if limit is None:
            detail, remedies = _("Only a change to the view's code can raise it."), []
        elif key and self.trial.sender.key and limit in self.trial.sender.key.caps:
            detail = _("It is a cap on this key, inside the account's plan.")
            remedies = self.page(_("Edit the key's caps"), "apikey", key.pk)
        elif limit.per in Limit.SHARED or counted.kind in CEILINGS:
            detail = _("Others use it up too, so it is not this client's to reset or raise.")
            remedies = self.page(_("Edit the limit"), "limit", limit.id)
        else:
            is_own = counted == self.question.client.subject or counted.kind is not Kind.ADDRESS
            resets = is_own and counter.rate.period and not never
            detail, remedies = "", self._actions("raise", *(["reset"] if resets else []), "plan")
            if counter.is_quota and limit.per == "account":
                remedies += self._new(_("Grant credits"), "credit", meter=counter.meter)
            remedies += self.page(_("Edit the limit for everyone"), "limit", limit.id)
        if never:
            title = _("A cost of %(cost)s can never fit the limit %(limit)s")
        elif counter.rate.period:
            title = _("The limit %(limit)s has too little left")
        else:
            title = _("Every slot of the limit %(limit)s is taken")
        facts = {"limit": limits.label(counter), "cost": f"{self.trial.admission.cost:,}"}
        yield Cause(
            title % facts, detail, remedies, kind="near" if decision.max_wait else "refused"
        )
