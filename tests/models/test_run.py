"""The row that the periodic run locks is there before any run, so that none has to insert it."""

import pytest
from django.core.management import call_command

from ratelimits.models import Run


@pytest.mark.django_db(transaction=True)
def test_migrate_and_flush_make_the_row_and_keep_what_it_holds():
    call_command("flush", interactive=False, verbosity=0)
    assert Run.objects.update(token=7) == 1
    call_command("migrate", verbosity=0)
    assert Run.objects.get().token == 7
    Run.objects.all().delete()
    call_command("migrate", verbosity=0)
    assert Run.objects.get().token == 0


def test_a_deleted_row_is_made_again(db):
    Run.objects.all().delete()
    with Run.lock():
        assert Run.objects.count() == 1
