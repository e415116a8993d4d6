"""The rows that transactions lock. They are made ahead of time, since two transactions that race
to insert one deadlock on MariaDB."""

from contextlib import suppress
from typing import Any

from django.apps import AppConfig
from django.db import connections
from django.db.models.signals import post_migrate
from django.dispatch import receiver

from ratelimits.models.changes import Submission
from ratelimits.models.history import Run


@receiver(post_migrate)  # `flush` sends it too
def _make_rows(app_config: AppConfig, using: str, **kwargs: Any) -> None:
    if app_config.label != "ratelimits":
        return
    apps: Any = kwargs.get("apps", app_config.apps)  # as migrated, which may not be to the end
    tables = connections[using].introspection.table_names()
    for model, pk in ((Run, 1), (Submission, Submission.LOCK)):
        if model._meta.db_table in tables:
            with suppress(LookupError):  # after `migrate ratelimits zero --fake`
                apps.get_model(model._meta.label).objects.using(using).get_or_create(pk=pk)
