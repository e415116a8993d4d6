"""Tallies, usage history, alerts, their delivery, and metrics."""
