"""What was served and refused, by minute, hour and day, and how much of each quota is spent.

Each span holds complete totals for as long as it is kept, so read one span and never add spans.
Hours and days are UTC's. Ids and slugs are plain values, so history outlives what it speaks of.
"""

import hashlib
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import UTC, datetime, timedelta
from typing import ClassVar

from django.conf import settings
from django.db import models, router, transaction
from django.utils.translation import gettext_lazy as _

from ratelimits.engine import clock


def moment(seconds: float) -> datetime:
    """A Unix time as the ORM wants it, with USE_TZ on or off."""
    return datetime.fromtimestamp(seconds, UTC if settings.USE_TZ else None)


def now() -> datetime:
    """By the clock that limits are counted on."""
    return moment(clock.now())


def digest(*identity: object) -> int:
    """One short column for a row's identity, whatever the database's collation takes as equal."""
    hashed = hashlib.blake2b(ascii(identity).encode(), digest_size=8)
    return int.from_bytes(hashed.digest(), signed=True)


class Span(models.IntegerChoices):
    MINUTE = 60, _("minute")
    HOUR = 3600, _("hour")
    DAY = 86400, _("day")


def _days(minutes: int, hours: int, days: int) -> dict[int, timedelta]:
    return {span: timedelta(n) for span, n in zip(Span, (minutes, hours, days), strict=True)}


class Slice(models.Model):
    KEPT: ClassVar[dict[int, timedelta]]  # for each span

    span = models.PositiveIntegerField(choices=Span)
    start = models.DateTimeField()
    digest = models.BigIntegerField(null=True, editable=False)  # of the fields that are no totals

    class Meta:
        abstract = True
        default_permissions: ClassVar[tuple[str, ...]] = ("view",)
        constraints = (
            models.UniqueConstraint(
                fields=("span", "start", "digest"), name="ratelimits_%(class)s_once"
            ),
        )


class CallerSlice(Slice):
    # An account, a user, a tenant, an address or OTHERS. See ratelimits.subjects.
    subject = models.CharField(max_length=100)
    name = models.CharField(max_length=200, blank=True)  # only a tenant's: it has no row of its own
    plan = models.CharField(max_length=50, blank=True)  # the slug
    key_id = models.PositiveBigIntegerField(default=0)
    endpoint = models.CharField(max_length=220, blank=True)

    class Meta(Slice.Meta):
        abstract = True
        indexes = (
            models.Index(fields=("subject", "span", "start"), name="ratelimits_%(class)s_subject"),
            models.Index(fields=("key_id", "span", "start"), name="ratelimits_%(class)s_key"),
        )


class Traffic(Slice):
    """The whole site. A request is allowed, refused or shed."""

    KEPT = _days(7, 35, 400)

    allowed = models.PositiveBigIntegerField(default=0)
    refused = models.PositiveBigIntegerField(default=0)
    shed = models.PositiveBigIntegerField(default=0)
    errors = models.PositiveBigIntegerField(default=0)  # allowed, and answered with a 5xx
    seconds = models.FloatField(default=0)  # spent answering those allowed

    class Meta(Slice.Meta):
        verbose_name = _("traffic")
        verbose_name_plural = _("dashboard")  # its name in the admin


class Usage(CallerSlice):
    KEPT = _days(1, 35, 400)

    allowed = models.PositiveBigIntegerField(default=0)
    units = models.PositiveBigIntegerField(default=0)
    refused = models.PositiveBigIntegerField(default=0)  # as in Traffic: not those shed

    class Meta(CallerSlice.Meta):
        verbose_name = _("usage")
        verbose_name_plural = _("usage")


class Refusal(CallerSlice):
    KEPT = _days(7, 35, 400)

    code = models.CharField(max_length=30)  # as in the response's body, or "shadow"
    limit = models.CharField(max_length=200, blank=True)  # with the value that it had then
    limit_id = models.PositiveBigIntegerField(default=0)
    count = models.PositiveBigIntegerField(default=0)

    class Meta(CallerSlice.Meta):
        verbose_name = _("refusal")
        verbose_name_plural = _("refusals")
        default_permissions = ()  # view_usage covers these


class MeterUsage(models.Model):
    """Units of one meter and label. Read it through `ratelimits.reporting.usage.meters`."""

    QUARTER_HOUR = 900  # every billing period, in any time zone, starts on one
    KEPT: ClassVar[dict[int, timedelta]] = {QUARTER_HOUR: timedelta(100), Span.DAY: timedelta(400)}

    span = models.PositiveIntegerField()
    start = models.DateTimeField()
    digest = models.BigIntegerField(editable=False)  # of the fields below, but `units`
    subject = models.CharField(max_length=100)
    plan = models.CharField(max_length=50, blank=True)  # the slug
    meter = models.CharField(max_length=40)
    label = models.CharField(max_length=100, blank=True)
    # Only for usage that arrived after its own quarter hour had closed: when that began.
    served_at = models.DateTimeField(null=True)
    units = models.PositiveBigIntegerField(default=0)

    class Meta:
        default_permissions = ()  # view_usage covers these
        constraints = (
            models.UniqueConstraint(
                fields=("span", "start", "digest"), name="ratelimits_meterusage_once"
            ),
        )
        indexes = (
            models.Index(fields=("subject", "span", "start"), name="ratelimits_meterusage_subject"),
        )


class MeterTotal(models.Model):
    """A meter and label that is in use, with all the units that the site has counted for it."""

    digest = models.BigIntegerField(unique=True, editable=False)
    meter = models.CharField(max_length=40)
    label = models.CharField(max_length=100, blank=True)
    units = models.PositiveBigIntegerField(default=0)
    seen_at = models.DateTimeField()

    class Meta:
        default_permissions = ()


class Receipt(models.Model):
    """A charge with an idempotency key, or a settled reservation, that history holds."""

    key = models.CharField(max_length=32, unique=True)  # a digest
    at = models.DateTimeField(db_index=True)

    class Meta:
        default_permissions = ()


class Quota(models.Model):
    """The record of one daily or monthly counter. It counts until `ends_at`."""

    class Repair(models.IntegerChoices):
        """What the counter in Redis is waiting for."""

        NONE = 0
        RAISE = 1  # to `spent`, if it is lower
        ADDING = 2  # the same, but `owed` may have been added already
        REBUILD = 3  # it holds units that it should not

    # As in CallerSlice, or a key, or everyone. Never an address.
    subject = models.CharField(max_length=100, db_index=True)
    name = models.CharField(max_length=200, blank=True)  # only a tenant's
    plan = models.CharField(max_length=50, blank=True)  # the slug, at the last charge
    limit = models.CharField(max_length=200, blank=True)
    limit_id = models.PositiveBigIntegerField(default=0)
    amount = models.PositiveBigIntegerField()
    used = models.PositiveBigIntegerField(default=0)  # at the last look, with what was reserved
    ends_at = models.DateTimeField(db_index=True)
    counter = models.TextField(blank=True)  # Counter.dump(), as JSON
    digest = models.BigIntegerField(null=True, unique=True, editable=False)  # of its place in Redis
    spent = models.TextField(blank=True, db_default="")  # Ledger.dump(); if empty, see `used`
    owed = models.PositiveBigIntegerField(db_default=0)  # of that, what Redis never saw
    repair = models.PositiveSmallIntegerField(choices=Repair, db_default=0, db_index=True)
    reset_token = models.PositiveBigIntegerField(null=True)  # Run.token when it was last lowered
    # Of a credit: what Redis had drawn at this Unix millisecond, and no call has yet claimed.
    surplus = models.BigIntegerField(db_default=0)
    surplus_at = models.BigIntegerField(db_default=0, db_index=True)

    class Meta:
        verbose_name = _("quota")
        verbose_name_plural = _("quotas")
        default_permissions = ()


class Hold(models.Model):
    """What one instant's reservations and slow calls hold of a quota. Times are Unix ms."""

    IN_DOUBT = 1  # as `placed`: Redis was given it, and is to be given it again

    digest = models.BigIntegerField(unique=True, editable=False)  # of its Quota's, and `at`
    subject = models.CharField(max_length=100, db_index=True)
    quota = models.TextField()  # Spent.counter and Spent.beside, as JSON
    at = models.BigIntegerField()
    units = models.BigIntegerField(default=0)  # negative if the end has arrived first
    placed = models.BigIntegerField()  # when Redis was last given it; 0 if it has yet to be

    class Meta:
        default_permissions = ()


class Claim(models.Model):
    """The part of a Hold that ends with its process."""

    sender = models.CharField(max_length=32)  # Sender.name
    hold = models.BigIntegerField()  # its digest
    units = models.BigIntegerField(db_index=True)  # negative if the end has arrived first

    class Meta:
        default_permissions = ()
        constraints = (
            models.UniqueConstraint(fields=("sender", "hold"), name="ratelimits_one_claim"),
        )


class Checkpoint(models.Model):
    """How far a restored quota was ahead of its ledger. Times are Redis's, in Unix milliseconds."""

    digest = models.BigIntegerField(unique=True, editable=False)  # its Quota's
    counter = models.TextField()  # as its Quota had it
    begun_at = models.BigIntegerField(db_default=0)  # its credits are restored one by one
    restored_at = models.BigIntegerField(db_index=True)
    # It then held just its ledger and its holds, and could give each of those back.
    matched_ledger = models.BooleanField()
    read_at = models.BigIntegerField()  # when the lead was read, which may be done again
    lead = models.BigIntegerField()  # less the units from before then that have come in since
    in_doubt = models.BooleanField()  # some of those were left out
    covered_at = models.BigIntegerField(db_default=0)  # the last `read_at` whose holds were owed

    class Meta:
        default_permissions = ()


class Refund(models.Model):
    """One that Redis is still owed, by a process that stopped in an outage or by a rebuild."""

    counter = models.TextField()  # Counter.dump(), as JSON
    subject = models.TextField()
    at = models.BigIntegerField()  # as in engine/outage/debts.py
    units = models.BigIntegerField()  # below zero, an estimate to put back

    class Meta:
        default_permissions = ()


class SavedBatch(models.Model):
    """A batch of tallies that is safe in SQL, and has yet to be added to history."""

    sender = models.CharField(max_length=32)
    number = models.PositiveBigIntegerField()
    body = models.BinaryField()

    class Meta:
        default_permissions = ()


class Sender(models.Model):
    """A process that sends tallies, and which of its numbered batches history holds."""

    name = models.CharField(max_length=32, unique=True)
    number = models.PositiveBigIntegerField()  # the highest
    missing = models.TextField(blank=True, db_default="")  # below it: [first, last] pairs, as JSON
    seen_at = models.DateTimeField()
    stalls = models.BooleanField(db_default=False)  # as in Contents, by its highest batch
    comeback = models.BinaryField(null=True)  # Contents: what it held when it was taken for killed

    class Meta:
        default_permissions = ()


class Run(models.Model):
    """One row: what the periodic run remembers, and the lock on history and quotas."""

    finished_at = models.DateTimeField(null=True)
    collected_at = models.FloatField(db_default=0)  # Unix time: batches were last stored
    complete_until = models.PositiveBigIntegerField(db_default=0)  # Unix time: see usage.meters
    processes = models.PositiveIntegerField(db_default=1)  # deciding, when Redis last said
    token = models.PositiveBigIntegerField(default=0)  # the last one left in Redis
    servers = models.BigIntegerField(db_default=0)  # a digest of the ids that they had then
    evicted = models.PositiveBigIntegerField(db_default=0)  # keys, by Redis's own count
    evicted_at = models.FloatField(db_default=0)  # Unix time: that was last made good
    lost_at = models.FloatField(db_default=0)  # Unix time: Redis was last found to lack something
    unrepaired_at = models.FloatField(db_default=0)  # the same, until every quota is restored
    quota_methods = models.TextField(blank=True, db_default="")  # JSON: as usage.carrying last saw

    class Meta:
        default_permissions = ()

    @classmethod
    def last_finished(cls) -> datetime | None:
        return cls.objects.values_list("finished_at", flat=True).first()

    @classmethod
    @contextmanager
    def lock(cls) -> Iterator[str]:
        """A transaction that excludes all others like it. Yields the database's alias."""
        using = router.db_for_write(cls)
        with transaction.atomic(using):
            # An UPDATE, since SQLite has no SELECT FOR UPDATE.
            if not cls.objects.filter(pk=1).update(token=models.F("token")):
                cls.objects.create(pk=1)  # it has been deleted since `migrate`
            yield using
