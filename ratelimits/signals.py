"""Signals that a site can listen to."""

from django.dispatch import Signal

# Sent for each refused request, with `request`, `refusal`, `subject`, `plan` and `endpoint`.
refused = Signal()
