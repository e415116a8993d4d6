"""The periodic run: history, quotas, alerts, deliveries and statements. Runs may overlap."""

from contextlib import ExitStack

from ratelimits import runtime, schemas
from ratelimits.conf import conf
from ratelimits.engine import clock
from ratelimits.models import Account, Run
from ratelimits.models.history import moment
from ratelimits.models.writing import giving_way
from ratelimits.reporting.alerts import evaluation as alerts
from ratelimits.reporting.alerts.sending import delivery
from ratelimits.reporting.billing import closing, telling
from ratelimits.reporting.usage import carrying, collection, retention
from ratelimits.reporting.usage.recovery import claims, credits
from ratelimits.reporting.usage.tallies import tallies

INTERVAL = 30.0  # seconds


@giving_way()
def run() -> None:
    """A step that raises does not keep the later ones from running, but the run does not count."""
    in_order = (
        Account.objects.store_scheduled,
        _collect,
        alerts.evaluate,
        telling.tell_customers,
        delivery.deliver,
        closing.close_due,
        retention.prune,  # last, or a run after a long gap would take usage that is not billed
    )
    with ExitStack() as steps:
        for step in reversed(in_order):
            steps.callback(step)
    Run.objects.update(finished_at=moment(clock.now()))


def run_everywhere() -> None:
    """`run` in each schema that has this app's tables, whatever fails in the others."""
    with ExitStack() as runs:
        for schema in reversed(schemas.with_tables()):
            runs.callback(runtime.visiting(schema)(run))


def _collect() -> None:
    if conf().ENABLED:
        tallies().flush()
        tallies().keeper.save()
        tallies().keeper.save_leftovers()
        credits.mark_due()
        if collection.collect() and claims.end_abandoned():
            collection.collect()
        carrying.carry_use()
        tallies().keeper.follow_restores()
