"""Making a caller for a test, and spending its budget.

Models are imported late, since pytest may load the fixtures before Django is set up.
"""

import secrets
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

from ratelimits.conf import conf
from ratelimits.subjects import Subject

if TYPE_CHECKING:
    from ratelimits.models import Account, APIKey, Limit, Plan
    from ratelimits.policy.callers import Caller


@dataclass(frozen=True)
class Customer:
    account: "Account"
    key: "APIKey"
    secret: str = field(repr=False)

    @property
    def headers(self) -> dict[str, str]:
        """For a test client: `client.get(url, headers=customer.headers)`."""
        return {conf().API_KEY_HEADER: self.secret}


def make_customer(
    *rates: str,
    plan: "Plan | str | None" = None,
    user: Any = None,
    scopes: str | Iterable[str] = (),
    **fields: Any,
) -> Customer:
    """An account with a key: on `plan` (a Plan or its slug), or on a new plan of these `rates`.

    A `user` becomes a member, and the key acts as them. `fields` are the account's.
    """
    from ratelimits.models import Account, APIKey, Limit, Membership, Plan

    slug = f"test-{secrets.token_hex(6)}"
    if plan is None:
        plan = Plan.objects.create(slug=slug, name=slug)
        for rate in rates:
            Limit.objects.create(plan=plan, rate=rate)
    elif rates:
        raise ValueError("Give either rates or a plan, not both.")
    elif isinstance(plan, str):
        if (found := Plan.objects.filter(slug=plan).first()) is None:
            raise Plan.DoesNotExist(
                f"The test database has no plan {plan!r}. Create it, or load a fixture such as "
                "ratelimits_starter."
            )
        plan = found
    account = Account.objects.create(plan=plan, **{"slug": slug, "name": slug, **fields})
    if user is not None:
        Membership.objects.create(account=account, user=user, is_manager=True)
    issued = APIKey.objects.issue(
        account=account, name="test", user=user, scopes=scopes, expires_at=None
    )
    return Customer(account, *issued)


def exhaust(who: Any = None, limit: "Limit | None" = None, address: str = "127.0.0.1") -> None:
    """Spend what is left of every limit on the caller's plan and endpoints, or of one `limit`.

    `who` is a Customer, an Account, a user, a Tenant, or None for an anonymous caller. `address`
    is where they call from. Concurrency limits and those of decorators are left alone.
    """
    from ratelimits.core.addresses import parse
    from ratelimits.engine import io
    from ratelimits.engine.budget import Budget
    from ratelimits.engine.counters import COST
    from ratelimits.engine.leases import leases
    from ratelimits.engine.protocol import CHARGE, Call
    from ratelimits.engine.store import store
    from ratelimits.policy.accounts import all_limits
    from ratelimits.policy.limits import subject_of
    from ratelimits.policy.live import policy

    origin = parse(address).subject
    snapshot, caller = policy().current(), _caller(who, origin)
    effective = all_limits(snapshot, caller)
    counters = [
        counter
        for counter in effective.budget.counters
        if counter.rate.period and (limit is None or counter.limit_id == limit.pk)
    ]
    if not counters:
        what = "No limit with a period applies" if limit is None else f'"{limit}" does not apply'
        raise ValueError(f"{what} to {who or 'anonymous callers'}, so there is nothing to spend.")
    leases().sweep(everything=True)  # what was prepaid would still admit calls
    for counter in counters:
        budget = Budget([replace(counter, per=0, meter=COST, shadow=False)])
        subjects = (subject_of(effective.pers[counter.per], caller, origin),)
        (reading,) = io.run(store().peek(False, budget, subjects, 1)).readings
        io.run(store().run(False, budget, subjects, Call(CHARGE, reading.remaining)))


def _caller(who: Any, origin: Subject) -> "Caller":
    from django.contrib.auth import get_user_model

    from ratelimits.models import Account
    from ratelimits.policy.callers import Caller, Tenant
    from ratelimits.policy.live import policy

    known = policy()
    if who is None:
        return Caller(origin)
    if isinstance(who, Tenant):
        return Caller(origin).as_tenant(who)
    if isinstance(who, Customer):
        caller = known.find(known.keys, who.key.digest)
    elif isinstance(who, Account):
        caller = known.find(known.accounts, who.pk)
    elif isinstance(who, get_user_model()):
        caller = known.find(known.users, who.pk)
    else:
        raise TypeError(f"Give a Customer, an Account, a user, a Tenant or None, not {type(who)}.")
    if caller is None:
        raise ValueError(f"{who} is not in the database.")
    return caller
