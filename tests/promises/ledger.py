"""What the promises say that one account may spend: a list of timestamps, and sums over it.

Nothing here comes from the product. For each limit there are two sums. `least` is what must still
count (promise 1), and `most` is all that may (promise 2). They differ only by what
docs/promises.md allows.
"""

import math
from calendar import monthrange
from dataclasses import dataclass, field
from datetime import date, datetime, timedelta
from fractions import Fraction
from typing import NamedTuple
from zoneinfo import ZoneInfo

MINUTE, HOUR, DAY = 60, 3600, 86400
SECONDS = {"minute": MINUTE, "hour": HOUR, "day": DAY, "week": 7 * DAY, "month": 30 * DAY}


class Limit(NamedTuple):
    """A limit, whatever its amount."""

    meter: str
    period: str
    algorithm: str

    @property
    def seconds(self):
        return SECONDS[self.period]

    @property
    def is_quota(self):
        return self.seconds >= DAY

    @property
    def is_bucket(self):
        return self.algorithm.endswith("bucket")

    @property
    def is_fixed(self):
        return self.algorithm == "fixed_window"


class Calendar(NamedTuple):
    time_zone: str = "UTC"
    billing_day: int = 1

    def window(self, period, at):
        if SECONDS[period] < DAY:
            return at - at % SECONDS[period], at - at % SECONDS[period] + SECONDS[period]
        zone = ZoneInfo(self.time_zone)
        first = datetime.fromtimestamp(at, zone).date()
        after = first + timedelta(1)
        while not self._opens(period, first):
            first -= timedelta(1)
        while not self._opens(period, after):
            after += timedelta(1)
        return tuple(datetime(*d.timetuple()[:3], tzinfo=zone).timestamp() for d in (first, after))

    def _opens(self, period, day: date):
        if period == "month":
            return day.day == min(self.billing_day, monthrange(day.year, day.month)[1])
        return period == "day" or day.weekday() == 0


class Window(NamedTuple):
    starts: float
    ends: float
    share: float = 1  # of the amount


@dataclass(eq=False)
class Charge:
    at: float
    meter: str
    units: int
    latest: float  # the latest time that a limit which took it over may give it
    known_to: set[Limit] = field(default_factory=set)  # the limits that must count it
    in_sql: bool = True  # it is not if only limits of under a day were charged, in Redis
    taken_by: set[Limit] = field(default_factory=set)  # those that were in force for it
    heirs: set[Limit] = field(default_factory=set)  # of those, while it was an open estimate
    only_in_redis: set[Limit] = field(default_factory=set)  # quotas that had it from such a limit
    dated: bool = True  # SQL has only a window's sixtieths
    held: bool = False  # it is an estimate that is still open
    overage: int = 0  # of its units
    unused: int = 0  # of its estimate
    settled_at: float = 0
    earliest: dict[Limit, float] = field(default_factory=dict)  # the time that an heir may give it

    def time_in(self, limit):
        return self.earliest.get(limit, self.at)


@dataclass(eq=False)
class Credit:
    left: int
    expires: float


class Ledger:
    def __init__(self):
        self.charges, self.redis_up = [], True
        self.credits = []
        self.amounts = {}  # of the limits in force
        self.calendars = [(0, Calendar())]  # each with the time from which it held
        self._ever = {}  # for each limit, every amount that it has had
        self._replaced = {}  # for each limit, until when it would have counted anything
        self._windows = {}  # for each fixed window, the one that it was last charged in
        self._uncharged = set()  # the heirs of longer limits that have had no charge yet
        self._debtless = set()  # the heirs that have taken only as much as they hold
        self._cut_to = {}  # for each of those that Redis has kept, the most that it has taken
        self._unposted = {}  # for each heir of a bucket in an outage, when it took over
        self._opened_with = {}  # for each limit that may have been opened, its lowest amount since
        self._new_amount_at = {}  # for each limit, when its amount last changed
        self._rolled_back = []
        self._took_rolled_back = set()  # the quotas that have since taken over from a short limit
        self._before_outage = set()  # a short one may come back with a count that missed it
        self._unsure_until = {}  # for each period: either calendar's edges are right until then

    def add(self, now, meter, units, held=False):
        limits = {x for x in self.amounts if x.meter == meter}
        replaced = {x for x, until in self._replaced.items() if x.meter == meter and until > now}
        in_sql = any(limit.is_quota for limit in limits) or not (self.redis_up or held)
        known_to = limits | replaced if in_sql or self.redis_up else limits
        self.charges.append(charge := Charge(now, meter, units, now, known_to, in_sql))
        charge.dated, charge.held = self.redis_up, held
        charge.taken_by = set(limits)
        self._uncharged -= limits
        self._unposted = {x: at for x, at in self._unposted.items() if x.meter != meter}
        for limit in limits | replaced:
            if limit.is_fixed and units:
                self._windows[limit] = self._window(limit, now)
        return charge

    def credits_left(self, now):
        return sum(credit.left for credit in self.credits if credit.expires > now)

    def pay(self, now, quota, units):
        """From the quota, then from the credit that expires first, and then as overage."""
        billed = sum(charge.overage for charge in self._counted(quota, now))
        included = self.least(quota, now) - billed  # overage uses up nothing of a raised amount
        past = max(units - max(self._amount(quota, now) - included, 0), 0)
        from_credits = 0
        for credit in sorted(self.credits, key=lambda credit: credit.expires):
            part = min(credit.left, past - from_credits) if credit.expires > now else 0
            credit.left, from_credits = credit.left - part, from_credits + part
        charge = self.add(now, quota.meter, units - from_credits)
        charge.overage = past - from_credits
        return from_credits, charge.overage

    def overage(self, quota, now):
        return max(self.least(quota, now) - self._amount(quota, now), 0)

    def _amount(self, limit, now):
        share = self._window(limit, now).share if limit.is_fixed else 1
        return math.floor(self.amounts[limit] * share)

    def settle(self, now, estimate, units, sql_up):
        """What the estimate covered counts from its own time, and the rest from now."""
        extra = max(units - estimate.units, 0)
        estimate.unused, estimate.settled_at = max(estimate.units - units, 0), now
        estimate.units, estimate.held = units - extra, False
        if estimate.unused and not self.redis_up and all(x.is_quota for x in estimate.known_to):
            for charge in self.charges:  # a share that never had it may give back another's units
                charge.known_to = {x for x in charge.known_to if x.is_quota}
        if extra:
            rest = self.add(now, estimate.meter, extra)
            if not sql_up:  # the ticket may not learn what has replaced the limits that it names
                rest.known_to &= estimate.known_to
        return extra

    def set_limits(self, now, amounts):
        """A new limit takes over what the limits that it replaces, or shorter ones, still count."""
        self._let_buckets_drain(now)
        self.note_amounts(now, amounts)
        gone, new = self.amounts.keys() - amounts.keys(), amounts.keys() - self.amounts.keys()
        anew = {limit for limit in new if self._replaced.get(limit, 0) <= now}
        self._debtless, self._took_rolled_back = (
            self._debtless - anew,
            self._took_rolled_back - anew,
        )
        for charge in self.charges:
            charge.known_to -= anew
            charge.earliest = {x: at for x, at in charge.earliest.items() if x not in anew}
        for back in (x for x in new if self._replaced.get(x, 0) > now):
            # With nothing served since it was replaced, its heirs are as if new beside it.
            for charge in (c for c in self.charges if back in c.known_to):
                charge.known_to -= (self._uncharged & amounts.keys()) - charge.taken_by - {back}
        for old in list(self.amounts):
            counted = self._counted(old, now)
            heirs = {x for x in new if x.meter == old.meter}
            stays = any(x[:2] == old[:2] for x in amounts)  # perhaps by another algorithm
            heirs = {x for x in heirs if not stays or old.seconds <= x.seconds}
            for charge in (c for c in self.charges if c.held and old in c.taken_by | c.heirs):
                charge.heirs |= heirs
            heirs = {x for x in heirs if self.redis_up or (x.is_quota and old.is_quota)}
            for heir in (x for x in heirs if self._replaced.get(x, 0) <= now):  # or it has its own
                has_own_count = not heir.is_quota and heir in self._before_outage
                offered = [charge for charge in counted if charge.dated or not has_own_count]
                for charge in _handed_over(offered, old, heir, self._opened_with[heir]):
                    if old.is_quota and old not in charge.only_in_redis:
                        charge.only_in_redis.discard(heir)
                    elif heir not in charge.known_to:
                        charge.only_in_redis.add(heir)
                    if heir not in charge.known_to or heir in charge.earliest:
                        charge.earliest[heir] = self._earliest(charge, old, heir)
                    charge.known_to.add(heir)
                if self._rolled_back and self._may_be_rolled_back(old):
                    self._took_rolled_back.add(heir)
                if old.seconds > heir.seconds:
                    self._uncharged.add(heir)
                if _takes_no_debt(old, heir):
                    self._debtless.add(heir)
                    self._cut_to |= {heir: amounts[heir]} if self.redis_up else {}
                if old.is_bucket and not self.redis_up:
                    self._unposted[heir] = now
            if old in gone and counted and (self.redis_up or old.is_quota):
                last = counted[-1].at + old.seconds
                self._replaced[old] = self._window(old, now).ends if old.is_fixed else last
            elif old in gone and old.is_quota and old.is_fixed and self._may_hold(old, now):
                self._replaced[old] = self._window(old, now).ends  # it may hold part of a charge
        for heir in self._uncharged & self._debtless & self.amounts.keys() & amounts.keys():
            counted = self._counted(heir, now)  # it may take over only now, and never in debt
            for charge in set(counted) - set(_newest(counted, amounts[heir])):
                charge.known_to.discard(heir)
        self._fill_raised_buckets(now, amounts)
        for limit in new:
            for charge in self.charges:
                if charge.meter == limit.meter:
                    charge.latest = min(now, charge.latest + self._blur(limit))
            if self._since_new_calendar(now) < 2 * limit.seconds + 2 * DAY:
                self._doubt(limit, now)
        for limit in amounts:
            self._replaced.pop(limit, None)
            self._opened_with.pop(limit, None)
        self.amounts = amounts

    def _fill_raised_buckets(self, now, amounts):
        """One that took only what it held takes more when it holds more."""
        for heir in (x for x, cut in self._cut_to.items() if amounts.get(x, 0) > cut):
            self._cut_to[heir] = amounts[heir]
            for old, until in self._replaced.items():
                if old.meter == heir.meter and old.seconds > heir.seconds and until > now:
                    for charge in _newest(self._counted(old, now), amounts[heir]):
                        if heir not in charge.known_to:
                            charge.earliest[heir] = self._earliest(charge, old, heir)
                            charge.only_in_redis.add(heir)
                            charge.known_to.add(heir)

    def _may_hold(self, limit, now):
        starts = min(calendar.window(limit.period, now)[0] for _, calendar in self.calendars)
        recent = (c for c in self.charges if c.meter == limit.meter and c.latest >= starts)
        return self.most(limit, now) and any(recent)

    def _earliest(self, charge, old, heir):
        """SQL knows the time of a charge to a sixtieth of a window."""
        holds_it_whole = old.is_fixed and heir.is_fixed and heir.seconds >= old.seconds
        is_exact = charge.dated or old.is_bucket or holds_it_whole
        is_early = _errs_low(old, heir) or not is_exact
        return charge.time_in(old) - (old.seconds / 60 if is_early else 0)

    def note_amounts(self, now, amounts):
        """A background job may open a new limit before any call does."""
        for limit, amount in amounts.items():
            self._ever.setdefault(limit, set()).add(amount)
            if limit not in self.amounts:
                self._opened_with[limit] = min(self._opened_with.get(limit, amount), amount)
            elif amount != self.amounts[limit]:
                self._new_amount_at[limit] = now

    def _let_buckets_drain(self, now):
        """Without Redis, a bucket is replaced only by a charge to its meter, and drains on."""
        heirs = {heir for heir, at in self._unposted.items() if at < now}
        for charge in self.charges:
            charge.known_to -= heirs
        self._unposted = {x: at for x, at in self._unposted.items() if x not in heirs}

    def _blur(self, new):
        """How coarsely the limits before this one have kept the time of a charge."""

        def coarseness(old):
            if old.is_bucket and new.is_bucket and old.seconds <= new.seconds:
                return math.inf  # it drained at its own rate until the edit
            return 0 if _errs_low(old, new) else old.seconds / 60

        others = (old for old in self._ever if old.meter == new.meter and old != new)
        return max(map(coarseness, others), default=0)

    def set_calendar(self, now, calendar):
        """A window that has been used keeps its end. An unused one may follow either calendar."""
        self.doubt_unused_windows(now)
        self.calendars.append((now, calendar))

    def doubt_unused_windows(self, now):
        for limit in self._ever:
            if self._windows.get(limit, Window(0, 0)).ends <= now or limit not in self.amounts:
                self._doubt(limit, now)

    def _since_new_calendar(self, now):
        return now - self.calendars[-1][0]

    def _doubt(self, limit, now):
        if limit.is_fixed and limit.is_quota:
            self._unsure_until[limit] = now + 2 * limit.seconds + 2 * DAY

    def is_unsure(self, limit, now):
        return now < self._unsure_until.get(limit, 0)

    def roll_back(self):
        """An old dump may hold the estimates of short limits, which only Redis has."""
        self._rolled_back = [charge for charge in self.charges if charge.unused]

    def _may_be_rolled_back(self, limit):
        return not limit.is_quota or limit in self._took_rolled_back

    def lose_dates(self, meter):
        for charge in self.charges:
            charge.dated &= charge.meter != meter

    def lose_redis(self, now, redis_up):
        """SQL has the quotas. Shorter limits were only in Redis."""
        self.redis_up, self._before_outage, self._cut_to = redis_up, set(self._ever), {}
        self._let_buckets_drain(now)
        logs = [
            x for x, ends in self._replaced.items() if x.algorithm == "sliding_log" and ends > now
        ]
        for charge in self.charges:
            charge.dated = False
            if any(x.is_bucket and x.is_quota and x.meter == charge.meter for x in self._ever):
                charge.latest = now  # and only the level of a bucket
            if any(x.is_quota and x.meter == charge.meter for x in logs):
                charge.latest = now  # a replaced log is restored, and taken over as one charge
            charge.known_to = {x for x in charge.known_to if x.is_quota and charge.in_sql}
            charge.known_to -= charge.only_in_redis
            if charge.held:  # SQL keeps it apart, so it drains by itself until a new rate
                buckets = (
                    x for x, at in self._new_amount_at.items() if x.is_bucket and at >= charge.at
                )
                charge.known_to -= set(buckets)
        self._replaced = {x: until for x, until in self._replaced.items() if x.is_quota}
        latest = {x[:2]: x for x in (*self._replaced, *self.amounts)}  # SQL has one algorithm
        self._replaced = {x: at for x, at in self._replaced.items() if x == latest[x[:2]]}

    def _window(self, limit, now):
        last = self._windows.get(limit, Window(0, 0))
        if self.is_unsure(limit, now):
            each = [calendar.window(limit.period, now) for _, calendar in self.calendars]
            return Window(max(starts for starts, _ in each), min(ends for _, ends in each))
        if now < last.ends:
            return last
        starts, ends = self.calendars[-1][1].window(limit.period, now)
        first = max(starts, last.ends)
        return Window(first, ends, Fraction(int(ends - first), int(ends - starts)))

    def _counted(self, limit, now):
        """The charges that the limit must count now. For a bucket, the newest that it holds."""
        known = [charge for charge in self.charges if limit in charge.known_to]
        known.sort(key=lambda charge: (charge.time_in(limit), charge.at))
        if limit.is_bucket:
            return _newest(known, self.least(limit, now))
        if limit.is_fixed:
            return [c for c in known if c.time_in(limit) >= self._window(limit, now).starts]
        early = limit.seconds / 60
        return [
            c for c in known if c.time_in(limit) - (0 if c.dated else early) > now - limit.seconds
        ]

    def least(self, limit, now):
        if limit.is_bucket:
            known = [charge for charge in self.charges if limit in charge.known_to]
            changes = [(c.time_in(limit), c.units + c.unused) for c in known]
            refunded = (c for c in self.charges if limit in c.known_to | c.taken_by | c.heirs)
            changes += [(c.settled_at, -c.unused) for c in refunded if c.unused]
            return _level(changes, now, Fraction(max(self._rates(limit)), limit.seconds))
        return sum(charge.units for charge in self._counted(limit, now))

    def most(self, limit, now):
        made = [(c.latest, c.units) for c in self.charges if c.meter == limit.meter]
        if self._may_be_rolled_back(limit):
            made += [(c.latest, c.unused) for c in self._rolled_back if c.meter == limit.meter]
        if limit.is_bucket:
            return _level(made, now, Fraction(min(self._rates(limit)), limit.seconds))
        if not limit.is_fixed:
            late = limit.seconds / 60 if limit.algorithm == "sliding_window" else 0
            return sum(units for at, units in made if at > now - limit.seconds - late)
        if self.is_unsure(limit, now):
            return math.inf
        return sum(units for at, units in made if at >= self._window(limit, now).starts)

    def _rates(self, bucket):
        """A new rate begins at a call or a periodic run, so any that it has had may apply."""
        return self._ever[bucket]

    def room(self, limit, now):
        """The units that must be served now, and the most that may be."""
        amount = self._amount(limit, now)
        used = self.most(limit, now), self.least(limit, now)
        if limit.algorithm == "leaky_bucket":
            return tuple(0 if level else amount for level in used)
        return tuple(max(amount - units, 0) for units in used)


def _errs_low(old, new):
    """A limit of under a day takes from a longer window only what was surely in its own."""
    return old.seconds > new.seconds and not new.is_quota


def _handed_over(charges, old, new, amount):
    return _newest(charges, amount) if _takes_no_debt(old, new) else charges


def _takes_no_debt(old, new):
    return old.seconds > new.seconds and new.is_bucket


def _newest(charges, most):
    while sum(charge.units for charge in charges) > most:
        charges = charges[1:]
    return charges


def _level(charges, now, drains):
    level, last = 0, 0
    for at, units in [*sorted(charges, key=lambda charge: (charge[0], -charge[1])), (now, 0)]:
        level, last = max(level - Fraction(at - last) * drains, 0) + units, at
    return math.ceil(level)
