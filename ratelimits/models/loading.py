"""`loaddata` goes past `save()` and deletes nothing, so what it loads is looked over here."""

import logging
from functools import partial
from typing import Any

from django.core.management import CommandError
from django.db import transaction
from django.db.models.signals import post_save, pre_save
from django.dispatch import receiver

from ratelimits import runtime
from ratelimits.models.base import Checked
from ratelimits.models.keys import APIKey
from ratelimits.models.policy.limits import Limit
from ratelimits.models.policy.plans import Plan

logger = logging.getLogger("ratelimits")


@runtime.part
def _unmentioned() -> set[int]:
    """The stored limits of the plans being loaded, less those that the file has too."""
    return set()


@receiver(pre_save)
def _refuse_broken(instance: Any, raw: bool, **kwargs: Any) -> None:
    if raw and isinstance(instance, Checked) and (problem := instance.problem()):
        raise CommandError(problem)  # which rolls the whole load back


@runtime.part
def _loaded_keys() -> set[int]:
    return set()


@receiver(post_save, sender=APIKey)
def _key_loaded(instance: APIKey, raw: bool, using: str, **kwargs: Any) -> None:
    if raw:
        _loaded_keys().add(instance.pk)
        transaction.on_commit(_loaded_keys().clear, using)


@receiver(pre_save, sender=Limit)
def _refuse_stray_cap(instance: Limit, raw: bool, **kwargs: Any) -> None:
    """A cap names its key by id, which on another site is somebody else's key."""
    if raw and instance.pk is None and instance.key_id and instance.key_id not in _loaded_keys():
        raise CommandError(
            f'The file has a new cap of "{instance.rate}" on key {instance.key_id}, but not that '
            "key. Take the cap out, or move the policy with ratelimits_policy."
        )


@receiver(post_save, sender=Plan)
def _plan_loaded(instance: Plan, raw: bool, using: str, **kwargs: Any) -> None:
    if raw:
        _unmentioned().update(instance.limits.using(using).values_list("pk", flat=True))
        transaction.on_commit(partial(_name_leftovers, instance, using), using)


@receiver(post_save, sender=Limit)
def _limit_loaded(instance: Limit, raw: bool, **kwargs: Any) -> None:
    if raw:
        _unmentioned().discard(instance.pk)


def _name_leftovers(plan: Plan, using: str) -> None:
    for limit in plan.limits.using(using):
        if limit.pk in _unmentioned():
            message = (
                'The limit "%s" [%s] is not in the file and still applies. Delete it to end it.'
            )
            logger.warning(message, limit, limit.place)
