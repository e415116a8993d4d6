"""Keys made by djangorestframework-api-key itself keep working here."""

from datetime import timedelta

import pytest
from django.apps import apps
from django.conf import settings as site_settings
from django.contrib import admin
from django.contrib.auth.hashers import PBKDF2PasswordHasher
from django.contrib.auth.models import Group, User
from django.core.management import CommandError, call_command
from django.db import connection, models
from django.test import Client, modify_settings
from django.utils import timezone

from ratelimits.models import Account, APIKey
from tests.admin.manual import commands
from tests.support.policy import make_plan

PBKDF2 = "django.contrib.auth.hashers.PBKDF2PasswordHasher"
CUSTOM = ("--model", "rest_framework_api_key.TeamKey")


@pytest.fixture(scope="module")
def old_models(django_db_setup, django_db_blocker):
    """The package's model, and one built on its abstract model as its guide shows."""
    with modify_settings(INSTALLED_APPS={"append": "rest_framework_api_key"}):
        from rest_framework_api_key.models import AbstractAPIKey
        from rest_framework_api_key.models import APIKey as Stock

        class TeamKey(AbstractAPIKey):
            team = models.ForeignKey(Group, models.DO_NOTHING, "+", null=True)
            owner = models.ForeignKey(
                site_settings.AUTH_USER_MODEL, models.DO_NOTHING, "+", null=True
            )

            class Meta:
                app_label = "rest_framework_api_key"

        admin.site.unregister(Stock)
        with django_db_blocker.unblock(), connection.schema_editor() as editor:
            editor.create_model(Stock), editor.create_model(TeamKey)
        yield Stock, TeamKey
        with django_db_blocker.unblock(), connection.schema_editor() as editor:
            editor.delete_model(Stock), editor.delete_model(TeamKey)
        del apps.all_models["rest_framework_api_key"]["teamkey"]


@pytest.fixture
def old(old_models, acme):
    return old_models[0].objects


@pytest.fixture
def custom(old_models, acme):
    return old_models[1].objects


def bring(*arguments):
    return call_command("ratelimits_key", "import", *arguments)


def call(secret, path="/api/lookup/"):
    return Client().get(path, headers={"Authorization": f"Api-Key {secret}"})


def hash_as_version_2_did(key, secret):
    key.hashed_key = PBKDF2PasswordHasher().encode(secret, "somesaltsomesaltsomesalt", 1000)
    key.save()


@pytest.mark.parametrize("older", [False, True])
def test_an_old_secret_works_and_a_wrong_one_does_not(
    old, settings, older, django_assert_num_queries
):
    settings.PASSWORD_HASHERS = [PBKDF2]
    key, secret = old.create_key(name="Partner")
    if older:
        hash_as_version_2_did(key, secret)

    bring("--account", "acme")

    row = APIKey.objects.get()
    assert (row.hint, row.imported_hash, row.digest) == (key.prefix, key.hashed_key, None)
    assert call(f"{key.prefix}.{'x' * 32}").status_code == 401
    assert call(secret).status_code == 200
    with django_assert_num_queries(0):
        assert [call(secret).status_code for _ in range(3)] == [200, 200, 429]


def test_a_wrong_secret_is_refused_after_first_use_too_and_other_keys_are_left_alone(old, clock):
    key, secret = old.create_key(name="Partner")
    bring("--account", "acme")
    assert call(secret).status_code == 200

    for n in range(10):  # more misses than one address may have looked up
        assert call(f"Stranger.{n:032}").status_code == 200
    assert call(f"{key.prefix}.{'x' * 32}").status_code == 401


def test_names_expiry_and_revocation_come_along(old):
    now = timezone.now()
    states = {
        "lasting": {},
        "dated": {"expiry_date": now + timedelta(days=400)},
        "expired": {"expiry_date": now},
        "revoked": {"revoked": True},
    }
    secrets = [old.create_key(name=name, **fields)[1] for name, fields in states.items()]

    bring("--account", "acme")

    assert [call(secret).status_code for secret in secrets] == [200, 200, 401, 401]
    kept = dict(APIKey.objects.values_list("name", "expires_at"))
    assert kept == {name: fields.get("expiry_date") for name, fields in states.items()}


def test_importing_again_adds_new_keys_and_revocations_and_revives_nothing(old):
    (first, secret), (second, _) = old.create_key(name="first"), old.create_key(name="second")
    bring("--plan", "basic")
    assert call(secret).status_code == 200
    APIKey.objects.get(hint=second.prefix).revoke()
    first.revoked = True
    first.save()
    old.create_key(name="third")

    results = [line.split(None, 3)[3] for line in bring("--plan", "basic").splitlines()[1:]]

    assert results == [
        "revoked since the last import (revoked)",
        "already imported (revoked)",
        "imported (active)",
    ]
    assert call(secret).status_code == 401
    assert (APIKey.objects.count(), Account.objects.count()) == (3, 4)


@pytest.mark.parametrize("deleted", [APIKey, Account])
def test_importing_again_brings_back_no_key_that_was_deleted(old, deleted):
    _, secret = old.create_key(name="x" * 50)
    bring("--plan", "basic")
    deleted.objects.all().delete()

    assert "deleted here" in bring("--plan", "basic")
    assert not deleted.objects.exists()
    assert "RateLimit-Limit" not in call(secret)


def test_with_a_plan_keys_of_one_name_get_budgets_of_their_own(old):
    made = [old.create_key(name="Mobile app") for _ in range(2)]

    report = bring("--plan", "basic")

    assert [call(secret).status_code for _, secret in made * 3] == [200] * 6
    assert all(f"mobile-app-{key.prefix}" in report for key, _ in made)


def test_a_custom_model_gives_its_accounts_and_users(custom):
    red, blue = (Group.objects.create(name=name) for name in ("Red", "Blue"))
    ann = User.objects.create(username="ann")
    _, secret = custom.create_key(name="a", team=red, owner=ann)
    for name, team in (("b", red), ("c", blue), ("d", None)):
        custom.create_key(name=name, team=team)

    bring(*CUSTOM, "--plan", "basic", "--account-field", "team", "--user-field", "owner")

    owners = dict(APIKey.objects.values_list("name", "account__name"))
    assert owners == {"a": "Red", "b": "Red", "c": "Blue", "d": "d"}
    assert Account.objects.filter(name="Red").get().slug == f"group-{red.pk}"
    assert call(secret, "/api/private/").json() == {"user": ann.pk}


def test_a_dry_run_reports_and_saves_nothing(old):
    key, _ = old.create_key(name="Partner")

    assert key.prefix in bring("--plan", "basic", "--dry-run")
    assert (APIKey.objects.count(), Account.objects.count()) == (0, 1)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("", "--account --plan is required"),
        ("--plan basic --model no.Such", "INSTALLED_APPS"),
        ("--plan basic --model auth.User", "no field 'prefix'"),
        ("--plan basic --account-field org", "no field 'org'"),
        ("--plan basic --user-field name", "not a foreign key"),
        ("--account acme --account-field name", "needs --plan"),
        ("--plan basic --account-field name", "no slug of its own"),
        ("--plan basic", "'pbkdf2_sha256', which is not in PASSWORD_HASHERS"),
    ],
)
def test_an_import_that_cannot_work_says_why_and_imports_nothing(old, arguments, cause):
    old.create_key(name="Big Co"), old.create_key(name="big-co")
    hash_as_version_2_did(*old.create_key(name="older"))

    with pytest.raises(CommandError, match=cause):
        bring(*arguments.split())

    assert (APIKey.objects.count(), Account.objects.count()) == (0, 1)


def test_the_documented_imports_run(custom, old):
    make_plan(slug="pro")
    old.create_key(name="Partner")
    custom.create_key(name="ci", team=Group.objects.create(name="Red"))

    for arguments in commands("Importing keys"):
        call_command(*(word.replace("teams.", "rest_framework_api_key.") for word in arguments))

    owners = dict(APIKey.objects.values_list("name", "account__name"))
    assert owners == {"Partner": "Partner", "ci": "Red"}


def test_keys_of_another_length_are_refused(custom, monkeypatch):
    monkeypatch.setattr(custom.key_generator, "secret_key_length", 64)
    custom.create_key(name="long")

    with pytest.raises(CommandError, match="would not be recognised"):
        bring(*CUSTOM, "--account", "acme")
