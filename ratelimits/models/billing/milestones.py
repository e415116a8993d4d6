"""What customers have been told."""

from django.db import models

from ratelimits.models.customers.accounts import Account


class Milestone(models.Model):
    """A point in an account's use that has been announced, and must not be again."""

    account = models.ForeignKey(Account, models.CASCADE, "+")
    digest = models.BigIntegerField(unique=True)  # of the event, and of its quota or credits
    until = models.DateTimeField(db_index=True)  # when the same would be news again

    class Meta:
        default_permissions = ()
