"""Which accounts have already used more than a lower limit would allow."""

import itertools
from collections.abc import Collection, Mapping
from dataclasses import replace
from datetime import timedelta

from django.db.models import F, Sum
from django.utils.translation import gettext as _
from django.utils.translation import ngettext

from ratelimits.engine import io
from ratelimits.engine.budget import Budget
from ratelimits.engine.store import store
from ratelimits.models import Limit, Quota, Span, Usage, history
from ratelimits.policy.cache import database
from ratelimits.policy.callers import Variant, read_accounts
from ratelimits.preview.effect import Effect, some_of
from ratelimits.preview.state import State
from ratelimits.preview.terms import Counted, Side
from ratelimits.subjects import Kind, Subject

MOST_READ = 300  # accounts; each costs a call to Redis


def refused_now(
    tightened: Mapping[int, tuple[Side, Side]], state: State, has_other_limits: bool
) -> Effect:
    """`tightened` holds each account's limits before and after.

    Only limits per account are read. `has_other_limits` says that the edit tightens others too.
    """
    asked, refused = _busiest(tightened), []
    stored = {pk: caller.variant() for pk, caller in read_accounts(database(), asked)}
    for pk in asked:
        old, new = tightened[pk]
        if (spent := _spent(pk, new, stored.get(pk))) is None:
            return Effect(
                _("Redis is not answering, so who would be refused right now is unknown.")
            )
        if spent and spent - (_spent(pk, old, stored.get(pk)) or set()):
            refused.append(pk)
    unread = []
    if len(asked) < len(tightened):
        figures = {"asked": f"{len(asked):,}", "all": f"{len(tightened):,}"}
        unread.append(_("Only the %(asked)s busiest of %(all)s accounts were read.") % figures)
    if has_other_limits:
        unread.append(_("Only the limits per account were read."))
    text = " ".join([_how_many(len(refused), is_exact=not unread), *unread])
    return Effect(text, some_of(map(state.name_of, refused), len(refused)), bool(refused))


def _how_many(count: int, is_exact: bool) -> str:
    if not count and is_exact:
        return _("No account would be refused right now because of this.")
    if not count:
        return _("No account is known to be refused right now because of this, but some may be.")
    if is_exact:
        text = ngettext(
            "%s account would be refused right now.",
            "%s accounts would be refused right now.",
            count,
        )
    else:
        text = ngettext(
            "At least %s account would be refused right now.",
            "At least %s accounts would be refused right now.",
            count,
        )
    return text % f"{count:,}"


def _spent(account_id: int, side: Side, stored: Variant | None) -> set[Counted] | None:
    """Which limits on the account as a whole have nothing left. None if Redis cannot say."""
    variant = side.variant or (stored and stored._replace(overrides=()))  # for its calendar
    counters = side.terms.counters(side.plan, variant)
    if not (own := [pair for pair in counters if pair[0].per == Limit.Per.ACCOUNT]):
        return set()
    credits = [credit for _key, counter in own for credit in counter.credit_counters]
    budget = Budget([*(replace(counter, credits=()) for _key, counter in own), *credits])
    decision = io.run(store().peek(False, budget, (Kind.ACCOUNT.of(account_id),)))
    if decision.degraded:
        return None
    unspent = {r.counter.credit for r in decision.readings if r.remaining and r.reset_after}
    spent = {
        counter.limit_id
        for counter, used, _reset_after in decision.readings
        if counter.overage is not None and used >= counter.rate.capacity + counter.overage
    }
    return {
        key
        for key, counter in own
        if counter.limit_id in spent and unspent.isdisjoint(counter.credits)
    }


def _busiest(ids: Collection[int]) -> list[int]:
    """In turn, those with most of a quota used and those with most calls lately."""
    if len(ids) <= MOST_READ:
        return list(ids)
    now, of_accounts = history.now(), {"subject__range": Kind.ACCOUNT.stored_range}
    quotas = Quota.objects.filter(ends_at__gt=now, **of_accounts).order_by(F("used").desc())
    lately = Usage.objects.filter(span=Span.HOUR, start__gt=now - timedelta(hours=2), **of_accounts)
    by_calls = lately.values("subject").annotate(total=Sum("units")).order_by("-total")
    rankings = []
    for rows in (quotas, by_calls):
        subjects = filter(Kind.ACCOUNT.holds, rows.values_list("subject", flat=True))
        accounts = (int(Subject(subject).id) for subject in subjects)
        rankings.append(itertools.islice((pk for pk in accounts if pk in ids), MOST_READ))
    in_turn = filter(None, itertools.chain.from_iterable(itertools.zip_longest(*rankings)))
    return list(dict.fromkeys([*in_turn, *itertools.islice(ids, MOST_READ)]))[:MOST_READ]
