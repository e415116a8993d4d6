"""Short ways to make policy rows."""

from django.test import Client

from ratelimits.models import Account, APIKey, Limit, Plan


def make_plan(*limits, slug="basic", **fields):
    """Each limit is a rate, or a dict of Limit's fields."""
    plan = Plan.objects.create(slug=slug, name=slug.title(), **fields)
    for limit in limits:
        Limit.objects.create(plan=plan, **({"rate": limit} if isinstance(limit, str) else limit))
    return plan


def make_account(plan, slug="acme", **fields):
    return Account.objects.create(slug=slug, plan=plan, **{"name": slug.title(), **fields})


def keyed_client(account, **fields):
    """A test client that sends a new key of the account. The row is `.key`, the text `.secret`."""
    defaults = {"name": "test", "expires_at": None}  # the `clock` fixture is years ahead
    key, secret = APIKey.objects.issue(account=account, **defaults | fields)
    client = Client(headers={"X-API-Key": secret})
    client.key, client.secret = key, secret
    return client


def statuses(client, count, path="/api/lookup/", **options):
    return [client.get(path, **options).status_code for _ in range(count)]
