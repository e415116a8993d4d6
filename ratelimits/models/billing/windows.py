"""What tells whether late usage was inside its quota."""

from django.db import models


class PastWindow(models.Model):
    """A window of an account's quota that has ended, or was reset. Times are Unix milliseconds."""

    digest = models.BigIntegerField()  # its Quota's
    starts = models.BigIntegerField()
    ends = models.BigIntegerField(db_index=True)
    amount = models.PositiveBigIntegerField()
    taken = models.PositiveBigIntegerField()  # of the amount

    class Meta:
        default_permissions = ()
        constraints = (
            models.UniqueConstraint(fields=("digest", "starts"), name="ratelimits_window_once"),
        )
