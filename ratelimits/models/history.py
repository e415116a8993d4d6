"""What was served and refused, by minute, hour and day."""

from django.db import models
from django.utils.translation import gettext_lazy as _


class Span(models.IntegerChoices):
    MINUTE = 60, _("minute")
    HOUR = 3600, _("hour")
    DAY = 86400, _("day")


class Slice(models.Model):
    span = models.PositiveIntegerField(choices=Span)
    start = models.DateTimeField()

    class Meta:
        abstract = True


class CallerSlice(Slice):
    # "a" and an account's id, "u" a user's, "t" a tenant's, "i" an address; empty for "others".
    subject = models.CharField(max_length=100)
    name = models.CharField(max_length=200, blank=True)  # only a tenant's: it has no row of its own
    plan = models.CharField(max_length=50, blank=True)  # the slug
    key_id = models.PositiveBigIntegerField(default=0)
    endpoint = models.CharField(max_length=220, blank=True)

    class Meta:
        abstract = True


class Traffic(Slice):
    """The whole site."""

    allowed = models.PositiveBigIntegerField(default=0)
    refused = models.PositiveBigIntegerField(default=0)
    shed = models.PositiveBigIntegerField(default=0)
    errors = models.PositiveBigIntegerField(default=0)  # allowed, and answered with a 5xx
    seconds = models.FloatField(default=0)  # spent answering those allowed


class Usage(CallerSlice):
    allowed = models.PositiveBigIntegerField(default=0)
    units = models.PositiveBigIntegerField(default=0)
    refused = models.PositiveBigIntegerField(default=0)


class Refusal(CallerSlice):
    code = models.CharField(max_length=30)  # as in the response's body, or "shadow"
    limit = models.CharField(max_length=200, blank=True)  # with the value that it had then
    limit_id = models.PositiveBigIntegerField(default=0)
    count = models.PositiveBigIntegerField(default=0)
