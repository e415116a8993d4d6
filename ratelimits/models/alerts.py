"""Alert rules, the alerts that they open, and the outbox."""

from django.db import models
from django.utils.translation import gettext_lazy as _

from ratelimits.models.base import Checked


class AlertRule(Checked):
    name = models.CharField(_("name"), max_length=100, unique=True)
    refusals = models.PositiveIntegerField(_("refusals"), default=100)
    active_minutes = models.PositiveIntegerField(_("active minutes"), default=5)
    window_minutes = models.PositiveIntegerField(_("window minutes"), default=15)


class Alert(models.Model):
    rule = models.ForeignKey(AlertRule, models.SET_NULL, "alerts", null=True)


class Delivery(models.Model):
    alerts = models.ManyToManyField(Alert, "deliveries")
