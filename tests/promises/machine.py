"""Any order of calls, edits, failures and time, checked against the ledger after each step."""

import copy
import math
import sys
from contextlib import nullcontext
from datetime import UTC, datetime
from functools import partial

from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from ratelimits import limiter, models
from ratelimits.policy import live
from ratelimits.policy.cache import SQLUnavailable
from ratelimits.reporting import periodic
from tests.promises.ledger import DAY, HOUR, MINUTE, SECONDS, Calendar, Credit, Ledger, Limit
from tests.promises.site import (
    ADAPTERS,
    FORBIDDEN,
    LIMITED,
    RECOVERY,
    SERVED,
    UNAVAILABLE,
    Site,
    SlowCall,
)
from tests.support.policy import keyed_client, make_account, make_plan

STARTS = [  # shortly before a month's end, a leap day, and each change of the clocks
    datetime(*day, 21, tzinfo=UTC).timestamp()
    for day in [(2031, 1, 30), (2032, 2, 27), (2031, 3, 8), (2031, 3, 29), (2031, 11, 1)]
]
ZONES = ["UTC", "America/New_York", "Europe/Paris", "Asia/Kathmandu", "Pacific/Kiritimati"]
ALGORITHMS = ["fixed_window", "sliding_window", "token_bucket", "sliding_log", "leaky_bucket"]
DECORATOR = Limit("decorated calls", "hour", "sliding_window")
FIGURES = ["requests", "cost", "tokens", "images", "images from_credits", "images overage"]

one_of = st.sampled_from
amounts, units = one_of([10, 4, 25, 120]), st.integers(1, 6)
periods, algorithms = one_of(["day", "month", "hour", "minute", "week"]), one_of(ALGORITHMS)
rates = st.tuples(amounts, periods, algorithms)
plans = st.tuples(st.lists(rates, min_size=1, max_size=2, unique_by=lambda rate: rate[1]), rates)
sizes = one_of(["all that is left", 1, 2, 3, 7])
rows = st.integers(0, 2)
with_sql = precondition(lambda self: self.site.sql_up)


def moment(at):
    return datetime.fromtimestamp(at, UTC)


class Promises(RuleBasedStateMachine):
    def __init__(self, redis):
        super().__init__()
        self.redis, self.site, self.ledger = redis, None, Ledger()
        self.override = self.next_plan = self.access_rule = self.frozen_at = None
        self.scoped = self.quotas_lost = self.restoring = self.terms_wait = False
        self.slow_calls, self.credits_lag = [], False
        self.reservations, self.history, self.closed, self.credits = [], [], {}, []

    def teardown(self):
        """Whatever went before, the site recovers and still keeps its promises."""
        with self.site or nullcontext():
            if self.site and not sys.exception():
                if not self.site.sql_up:
                    self.stop_or_start_sql()
                self.periodic_run(1)

    @property
    def now(self):
        return self.site.clock.now

    @initialize(
        start=one_of(STARTS),
        both=st.tuples(plans, plans),
        zone=one_of(ZONES),
        sold_by=one_of(["month", "day"]),
    )
    def open_an_account(self, start, both, zone, sold_by):
        """Two plans, with limits on cost and on tokens. Images also have credits and overage."""
        self.images = Limit("images", sold_by, "fixed_window")
        self.site, self.began, self.plans = Site(self.redis, start), start, []
        for number, (costs, tokens) in enumerate(both):
            plan = make_plan(slug=f"plan-{number}")
            limits = [*(("cost", *rate) for rate in costs), ("tokens", *tokens)]
            limits.append(("images", 5 + 3 * number, sold_by, "fixed_window"))
            self.plans.append((plan, [self._add_limit(plan, *limit) for limit in limits]))
        self.plan, self.account = 0, make_account(self.plans[0][0], time_zone=zone)
        self.ledger.calendars = [(0, Calendar(zone))]
        self.secret = keyed_client(self.account).secret
        self.endpoint = models.Endpoint.objects.create(match="/api/*")
        models.Endpoint.objects.create(match="/draw/", meters="images")
        periodic.run()
        self.site.wait(1)
        self._limits()

    @staticmethod
    def _add_limit(plan, meter, amount, period, algorithm):
        rate = f"{amount}/{period}"
        return models.Limit.objects.create(plan=plan, meter=meter, rate=rate, algorithm=algorithm)

    def _in_force(self):
        if self.next_plan and self.next_plan[0] <= self.now:
            self.plan, self.next_plan = self.next_plan[1], None
        percent = self.override[1] if self.override and self.now < self.override[0] else 100
        amounts = {DECORATOR: 3}
        for row in self.plans[self.plan][1]:
            amount, period = row.rate.split("/")
            amounts[Limit(row.meter, period, row.algorithm)] = math.ceil(
                int(amount) * percent / 100
            )
        return amounts

    def _limits(self, meter=None, ledger=None):
        """The ledger learns of an edit at the account's next call, or charge to that meter."""
        ledger = ledger or self.ledger
        amounts = {x: n for x, n in self._in_force().items() if meter in (None, x.meter)}
        others = {x: n for x, n in ledger.amounts.items() if meter not in (None, x.meter)}
        ledger.set_limits(self.now, amounts | others)
        return ledger.amounts

    def _room(self, meter):
        """The units that must be served, and the most that may be."""
        ledger = copy.deepcopy(self.ledger)  # the call may never reach the limits
        each = [ledger.room(x, self.now) for x in self._limits(meter, ledger) if x.meter == meter]
        sure, possible = map(min, zip(*each, strict=True))
        return 0 if self.restoring else sure, math.inf if self.quotas_lost else possible

    def _judge(self, answer, needs):
        if answer == UNAVAILABLE:
            assert not self.site.sql_up, "Promise 2: unavailable, though SQL is up"
            return
        for meter in needs:
            self._limits(meter)
        rooms = {meter: self._room(meter) for meter in needs}
        if answer == SERVED:
            promise = "Promise 1" if self.site.redis_up else "Promise 4"
            for meter, need in needs.items():
                assert need <= rooms[meter][1], f"{promise}: served {need} {meter} of {rooms}"
        else:
            over = answer == LIMITED and any(needs[meter] > rooms[meter][0] for meter in needs)
            assert over, f"Promise 2: {answer} for {needs}, with {rooms} left"

    def _use(self, meter, units):
        self.history.append((self.now, meter, units))

    @precondition(lambda self: self.site.sql_up and self.site.redis_up)
    @invariant()
    def each_limit_shows_what_was_spent(self):
        edited = {x.meter for x, _ in self._in_force().items() ^ self.ledger.amounts.items()}
        for limit, used in self.site.usage(self.account).items():
            if limit.meter not in edited and not (self.credits_lag and limit == self.images):
                least, most = self.ledger.least(limit, self.now), self.ledger.most(limit, self.now)
                assert used >= least, f"Promise 1: {limit} shows {used} of {least}"
                assert used <= most, f"Promise 2: {limit} shows {used} of {most}"

    @precondition(lambda self: self.site.sql_up and self.site.redis_up)
    @precondition(lambda self: not (self.account.suspended or self.access_rule))
    @rule()
    def read_usage(self):
        counted = {limit[:2]: used for limit, used in self.site.usage(self.account).items()}
        assert self.site.usage_as_shown(self.secret) == counted
        self._use("requests", 1)

    # Calls

    @rule(adapter=one_of(ADAPTERS), size=sizes)
    def call(self, adapter, size):
        self._call(adapter, size if isinstance(size, int) else max(self._room("cost")[0], 1))

    @rule(adapter=one_of(ADAPTERS))
    def call_for_one_too_many(self, adapter):
        self._call(adapter, min(self._room("cost")[1] + 1, 1000))

    def _call(self, adapter, cost):
        cost = 1 if adapter == "gateway" else cost
        answer = self.site.call(adapter, self.account, self.secret, cost)
        lacks_scope = self.scoped and not adapter.endswith("admit")
        if self.account.suspended or self.access_rule == "block" or lacks_scope:
            assert answer in (FORBIDDEN, UNAVAILABLE), f"Promise 4: {answer} at a closed door"
            return
        needs = {"cost": cost} | ({DECORATOR.meter: 1} if adapter == "decorator" else {})
        if self.access_rule == "allow":
            needs = {}
        elif answer != UNAVAILABLE:
            self._limits()
        self._judge(answer, needs and needs | {"tokens": 1})
        if answer == SERVED:
            self._use("requests", 1)
            self._use("cost", cost)
            for meter, need in needs.items():
                self.ledger.add(self.now, meter, need)

    @precondition(lambda self: not (self.account.suspended or self.access_rule or self.scoped))
    @rule(size=sizes)
    def begin_a_slow_call(self, size):
        cost = size if isinstance(size, int) else max(self._room("cost")[0], 1)
        try:
            call = SlowCall(self.account, cost)
        except SQLUnavailable:
            self._judge(UNAVAILABLE, {})
            return
        self._limits()
        self._judge(SERVED if call else LIMITED, {"cost": cost, "tokens": 1})
        if call:
            self.slow_calls.append((call, self.ledger.add(self.now, "cost", cost, held=True)))
            self._wait(RECOVERY)

    @precondition(lambda self: self.slow_calls)
    @rule(refunded=st.booleans())
    def end_a_slow_call(self, refunded):
        call, charge = self.slow_calls.pop(0)
        call.end(refunded)
        self.ledger.settle(self.now, charge, 0 if refunded else charge.units, self.site.sql_up)
        self.history += [(charge.at, "requests", not refunded), (charge.at, "cost", charge.units)]

    @rule(tokens=units, retried=st.booleans())
    def charge(self, tokens, retried):
        key = f"job-{len(self.history)}" if retried else None
        try:
            for _ in range(1 + retried):
                limiter.charge(self.account, tokens, meter="tokens", idempotency_key=key)
        except SQLUnavailable:
            self._judge(UNAVAILABLE, {})
        else:
            self._limits("tokens")
            self._use("tokens", tokens)
            self.ledger.add(self.now, "tokens", tokens)

    @rule(size=st.one_of(sizes, st.just("one too many")), has_ticket=st.booleans())
    def reserve(self, size, has_ticket=True):
        sure, possible = self._room("tokens")
        named = {"all that is left": max(sure, 1), "one too many": min(possible + 1, 1000)}
        tokens = named.get(size, size)
        try:
            reservation = limiter.reserve(self.account, tokens, meter="tokens")
        except (limiter.Refused, SQLUnavailable) as error:
            refused = isinstance(error, limiter.Refused)
            self._judge(LIMITED if refused else UNAVAILABLE, {"tokens": tokens})
        else:
            self._judge(SERVED, {"tokens": tokens})
            estimate = self.ledger.add(self.now, "tokens", tokens, held=True)
            in_a_task = partial(limiter.settle, reservation.ticket) if has_ticket else None
            self.reservations.append((in_a_task or reservation.settle, estimate, has_ticket))

    @precondition(lambda self: self.reservations)
    @rule(tokens=st.integers(0, 8), retried=st.booleans())
    def settle(self, tokens, retried):
        settle, estimate, has_ticket = self.reservations.pop(0)
        if not has_ticket and self.now - estimate.at < 1:  # long enough for an edit to reach it
            self._wait(1)
        for _ in range(1 + retried):
            settle(tokens)
        self._limits("tokens")
        extra = self.ledger.settle(self.now, estimate, tokens, self.site.sql_up)
        self.history.append((estimate.at, "tokens", tokens - extra))
        self._use("tokens", extra)

    # Billing

    def _can_draw(self):
        """After a change of calendar, an unused window may follow either."""
        return not (self.ledger.is_unsure(self.images, self.now) or self.credits_lag)

    def _pay(self, images):
        """Until the next run, Redis may draw on credits for what a raised quota includes."""
        unfit = images - self._room("images")[0]
        from_credits, overage = self.ledger.pay(self.now, self.images, images)
        if unfit > from_credits + overage and self.ledger.credits_left(self.now):
            self.credits_lag = True
        self._use("images", images)
        self._use("images from_credits", from_credits)
        self._use("images overage", overage)

    @precondition(lambda self: self.site.sql_up and self._can_draw())
    @rule(images=units)
    def charge_images(self, images):
        self._limits("images")
        limiter.charge(self.account, images, meter="images")
        self._pay(images)

    @precondition(lambda self: self.site.sql_up and self._can_draw())
    @rule(size=one_of([2, 5, "all that is left", "one too many"]), unused=one_of([0, 1, 3]))
    def reserve_and_settle_images(self, size, unused):
        self._limits("images")
        cap = self.plans[self.plan][1][-1].overage
        overage = self.ledger.overage(self.images, self.now)
        left = self._room("images")[0] + self.ledger.credits_left(self.now)
        left += 1000 if cap is None else max(cap - overage, 0)
        wanted = {"all that is left": max(left, 1), "one too many": left + 1}.get(size, size)
        try:
            reservation = limiter.reserve(self.account, wanted, meter="images")
        except limiter.Refused:
            assert wanted > left, f"Promise 2: refused {wanted} images of {left}"
        else:
            assert wanted <= left or cap is None, f"Promise 1: served {wanted} images of {left}"
            reservation.settle(max(wanted - unused, 0))
            self._pay(max(wanted - unused, 0))

    @with_sql
    @rule(images=units, lasts=one_of([math.inf, HOUR, 3 * DAY]))
    def grant_credit(self, images, lasts):
        expires_at = None if lasts == math.inf else moment(self.now + lasts)
        row = self.account.credits.create(meter="images", units=images, expires_at=expires_at)
        self.credits.append(row)
        self.ledger.credits.append(Credit(images, self.now + lasts))

    @precondition(lambda self: self.site.sql_up and self.credits)
    @rule(which=rows)
    def expire_credit(self, which):
        which %= len(self.credits)
        if self.ledger.credits[which].expires > self.now:
            self.credits[which].expires_at = moment(self.now)
            self.credits[which].save()
            self.ledger.credits[which].expires = self.now

    @with_sql
    @rule(overage=one_of([4, None, 0]))
    def edit_overage(self, overage):
        row = self.plans[self.plan][1][-1]
        row.overage = overage
        row.save()

    # Time

    @rule(seconds=one_of([1, 20, MINUTE, 25 * MINUTE, HOUR, 7 * HOUR, DAY, 9 * DAY]))
    def wait(self, seconds):
        self._wait(seconds)

    @rule(period=one_of(list(SECONDS)), early=st.booleans())
    def wait_for_the_end_of(self, period, early):
        ends = self.ledger.calendars[-1][1].window(period, self.now)[1]
        self._wait(max(ends - early - self.now, 1))

    def _wait(self, seconds):
        """History is kept for 400 days, and usage waits for SQL for three."""
        longest = 1 if self.now > self.began + 300 * DAY else math.inf if self.site.sql_up else HOUR
        self.ledger.note_amounts(self.now, self._in_force())
        self.site.wait(min(seconds, longest))

    # Edits

    def _edit(self, which, **changes):
        limits = self.plans[self.plan][1]
        row = limits[which % (len(limits) - 1)]
        amount, period = row.rate.split("/")
        amount, period = changes.get("amount", amount), changes.get("period", period)
        siblings = (x for x in limits if x is not row and x.meter == row.meter)
        if not any(sibling.rate.endswith(period) for sibling in siblings):
            row.rate, row.algorithm = f"{amount}/{period}", changes.get("algorithm", row.algorithm)
            row.save()

    @with_sql
    @rule(which=rows, amount=amounts)
    def edit_amount(self, which, amount):
        self._edit(which, amount=amount)

    @with_sql
    @rule(which=rows, period=periods)
    def edit_period(self, which, period):
        self._edit(which, period=period)

    @with_sql
    @rule(which=rows, algorithm=algorithms)
    def edit_algorithm(self, which, algorithm):
        self._edit(which, algorithm=algorithm)

    @with_sql
    @rule(after=one_of([0, 0, HOUR, DAY]))
    def change_plan(self, after):
        self.account.refresh_from_db()
        self.plan = [plan for plan, _ in self.plans].index(self.account.plan)
        self.next_plan = (self.now + after, 1 - self.plan)
        self.account.change_plan(self.plans[1 - self.plan][0], at=moment(self.now + after))
        if not after:
            self._open_new_terms()

    @with_sql
    @rule(percent=one_of([200, 50]), seconds=one_of([HOUR, 2 * DAY]))
    def grant_override(self, percent, seconds):
        self.account.overrides.all().delete()
        span = {"starts_at": moment(self.now), "ends_at": moment(self.now + seconds)}
        self.account.overrides.create(percent=percent, reason="Test", **span)
        self.override = (self.now + seconds, percent)

    def _open_new_terms(self):
        """Redis does so at once. While it is down, that waits for it or for the periodic run."""
        self.terms_wait = not self.site.redis_up
        if self.site.redis_up:
            self._limits()

    def _save_account(self, **fields):
        self.account.refresh_from_db()
        vars(self.account).update(fields)
        self.account.save()

    def _set_calendar(self, **fields):
        calendar = self.ledger.calendars[-1][1]
        if calendar._replace(**fields) != calendar:
            self._save_account(**fields)
            self._open_new_terms()
            self.ledger.set_calendar(self.now, calendar._replace(**fields))

    @with_sql
    @rule(day=one_of([1, 2, 15, 29, 31]))
    def set_billing_day(self, day):
        self._set_calendar(billing_day=day)

    @with_sql
    @rule(zone=one_of(ZONES))
    def set_time_zone(self, zone):
        self._set_calendar(time_zone=zone)

    @with_sql
    @rule(door=one_of([None, None, None, "suspend", "scope", "block", "allow"]))
    def set_access(self, door):
        """One at a time, so that most calls still reach the limits."""
        self._save_account(suspended=door == "suspend")
        self.scoped = door == "scope"
        self.endpoint.scopes = ["reports:read"] * self.scoped
        self.endpoint.save()
        self.access_rule = door if door in ("block", "allow") else None
        models.Rule.objects.all().delete()
        if self.access_rule:
            models.Rule.objects.create(name=door, action=door, account=self.account)

    # Failures

    def _recover(self, redis_lost=False):
        """Quotas come back from SQL. With that down too, they wait for it."""
        troubled = redis_lost or self.quotas_lost or not self.site.redis_up
        restored = self.quotas_lost and self.site.sql_up
        self.quotas_lost = troubled and not self.site.sql_up
        self.ledger.note_amounts(self.now, self._in_force())
        self.site.wait(RECOVERY)
        if redis_lost or restored:
            self._learn_of_algorithms()
            self.ledger.lose_redis(self.now, self.site.redis_up)

    def _learn_of_algorithms(self):
        """SQL may already keep a quota under its new one."""
        in_force = self._in_force()
        for old in self.ledger.amounts.keys() - in_force.keys():
            if old.is_quota and not old.is_fixed and any(new[:2] == old[:2] for new in in_force):
                self.ledger.lose_dates(old.meter)
                self._limits(old.meter)

    @precondition(lambda self: self.site.redis_up)
    @rule()
    def back_up_redis(self):
        self.site.back_up_redis()

    @precondition(lambda self: self.site.redis_up)
    @rule(comes_back=one_of(["as it was", "from an old dump"]))
    def stop_redis(self, comes_back):
        if comes_back == "as it was":
            self.site.back_up_redis()
        else:
            self.ledger.roll_back()
        self.site.stop_redis()
        self._recover(redis_lost=True)

    @precondition(lambda self: self.site.sql_up and self.site.redis_up)
    @rule(during=one_of([*ADAPTERS, "charge", "reserve", "settle"]), size=units)
    def freeze_redis(self, during, size):
        """One command times out, and Redis runs it when it is started again."""
        self.site.freeze_redis()
        self.frozen_at = self.now
        self.ledger.lose_redis(self.now, redis_up=False)
        if during == "charge":
            self.charge(size, retried=False)
        elif during == "reserve":
            self.reserve(size)
        elif during == "settle" and self.reservations:
            self.settle(size, retried=False)
        elif during in ADAPTERS:
            self.call(during, size)
        self._recover(redis_lost=True)

    @precondition(lambda self: not self.site.redis_up)
    @rule()
    def start_redis(self):
        if self.site.frozen and self.ledger.calendars[-1][0] >= self.frozen_at:
            self.ledger.doubt_unused_windows(self.now)  # the late command has the old calendar
        if self.terms_wait:
            self._limits()
        self.terms_wait = False
        self.site.start_redis()
        self._recover(redis_lost=True)

    @precondition(lambda self: self.site.redis_up)
    @rule()
    def empty_redis(self):
        self.redis.client.flushall()
        self._recover(redis_lost=True)

    @precondition(lambda self: self.site.sql_up and self.site.redis_up)
    @rule(how=one_of(["emptied", "rolled back"]), work=one_of(["call", "charge", "reserve"]))
    def lose_redis_under_traffic(self, how, work):
        """Any answer will do for the first seconds, but the counts must be right after them."""
        if how == "emptied":
            self.redis.client.flushall()
        else:
            self.ledger.roll_back()
            self.site.stop_redis()
            self.site.start_redis()
        self.ledger.lose_redis(self.now, redis_up=True)
        self.quotas_lost = self.restoring = True
        for step in range(12):
            if work == "call":
                self.call("admit", 1)
            elif work == "charge":
                self.charge(1, retried=False)
            elif step % 3 == 2 and self.reservations:
                self.settle(1, retried=False)
            else:
                self.reserve(2)
            self.site.wait(1 / 8)
        self.restoring = False
        self._recover(redis_lost=True)

    @rule()
    def stop_or_start_sql(self):
        live.listener().listen()  # an edit takes a moment to reach a process that is idle
        self.site.sql_up = not self.site.sql_up
        self._recover()

    @rule()
    def restart(self):
        while self.slow_calls:  # a graceful stop waits for them
            self.end_a_slow_call(refunded=False)
        while not all(has_ticket for *_, has_ticket in self.reservations):
            self.settle(1, retried=False)
        self.site.restart()
        if not self.site.redis_up:
            self.ledger.lose_redis(self.now, self.site.redis_up)

    @with_sql
    @rule(times=one_of([1, 2]))
    def periodic_run(self, times):
        self.ledger.note_amounts(self.now, self._in_force())
        if self.terms_wait:
            self._limits()
        for _ in range(times):
            periodic.run()
        self.credits_lag &= not self.site.redis_up
        statements = [self.account.statement(moment(self.began))]
        while statements[-1].ends_at.timestamp() <= self.now:
            statements.append(self.account.statement(statements[-1].ends_at))
            assert statements[-1].starts_at == statements[-2].ends_at, "Promise 3: a gap"
        for figure in FIGURES:
            self._check_statements(statements, figure)
        for statement in (statement for statement in statements if statement.closed):
            first = self.closed.setdefault(statement.starts_at, statement.lines)
            assert statement.lines == first, f"Promise 3: {statement} changed after it closed"

    def _check_statements(self, statements, figure):
        """Each unit is on its own period's statement or, if it came in late, marked on a later."""
        meter, _, part = figure.partition(" ")
        shown = [getattr(statement.lines[meter], part or "used") for statement in statements]
        served = [
            sum(
                units
                for at, name, units in self.history
                if name == figure and statement.starts_at <= moment(at) < statement.ends_at
            )
            for statement in statements
        ]
        if any(statement.lines[meter].late for statement in statements):
            shown, served = sum(shown), sum(served)
        assert shown == served, f"Promise 3: statements show {shown} {figure} of {served}"
