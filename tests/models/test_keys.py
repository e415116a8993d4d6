from datetime import UTC, datetime, timedelta

import pytest
from django.core.exceptions import ValidationError
from django.test import Client
from django.utils import timezone

from ratelimits.models import APIKey
from tests.support.policy import keyed_client, make_account, make_plan, statuses


@pytest.fixture
def acme(db):
    return make_account(make_plan({"rate": "2/hour", "per": "key"}))


def about(when, later):
    return abs(when - timezone.now() - later) < timedelta(minutes=5)


def test_a_key_comes_only_from_issuing_and_only_once(acme):
    with pytest.raises(ValidationError, match="needs a secret"):
        APIKey.objects.create(account=acme, name="x")
    with pytest.raises(ValidationError, match="issued already"):
        keyed_client(acme).key.issue()


def test_a_keys_networks_are_bounded(acme):
    with pytest.raises(ValidationError, match="at most 20000"):
        keyed_client(acme, networks=["10.0.0.1"] * 3000)


def test_a_successor_has_the_same_rights_lifetime_and_budget(acme):
    in_30_days = timezone.now() + timedelta(days=30)
    old = keyed_client(acme, scopes="read", networks=["127.0.0.1"], expires_at=in_30_days)
    assert statuses(old, 1) == [200]

    new, secret = old.key.rotate()[0].rotate(timedelta(0))

    assert (new.scopes, new.networks) == (["read"], "127.0.0.1")
    assert about(new.expires_at, timedelta(days=30))
    assert about(old.key.expires_at, timedelta(days=7))
    assert statuses(Client(headers={"X-API-Key": secret}), 2) == [200, 429]


def test_an_overlap_never_prolongs_a_key(acme):
    key = keyed_client(acme, expires_at=timezone.now() + timedelta(hours=1)).key

    key.rotate(timedelta(days=7))

    assert about(key.expires_at, timedelta(hours=1))


def test_keys_with_odd_lifetimes_can_be_rotated(acme):
    def successor(**fields):
        return keyed_client(acme, **fields).key.rotate()[0]

    now = timezone.now()
    assert successor(expires_at=None).expires_at is None
    assert about(successor(expires_at=now, created_at=now).expires_at, timedelta(days=90))
    far = {"expires_at": datetime(9999, 12, 31, tzinfo=UTC), "created_at": now - timedelta(9)}
    assert successor(**far).is_active


@pytest.mark.parametrize("overlap", [timedelta(-1), timedelta.max])
def test_an_impossible_overlap_is_refused(acme, overlap):
    with pytest.raises(ValidationError, match="0 to 365 days"):
        keyed_client(acme).key.rotate(overlap)


def test_a_stale_copy_undoes_neither_a_rotation_nor_a_revocation(acme):
    key = keyed_client(acme).key
    stale, staler = APIKey.objects.get(), APIKey.objects.get()

    key.rotate()
    stale.save()
    with pytest.raises(ValidationError, match="rotated already"):
        stale.rotate()

    key.revoke()
    with pytest.raises(ValidationError, match="cannot be brought back"):
        staler.save()
    with pytest.raises(ValidationError, match="cannot be rotated"):
        staler.rotate()


def test_a_key_with_a_broken_field_can_still_be_revoked(acme):
    keyed_client(acme)
    APIKey.objects.update(networks="nonsense")

    APIKey.objects.get().revoke()

    assert APIKey.objects.get().status == "revoked"
