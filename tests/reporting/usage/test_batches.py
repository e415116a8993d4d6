"""From a process, through Redis, into SQL: once each, and in bounded space."""

import asyncio
import itertools
import random
import threading
import time
from unittest import mock

import pytest
from django.db import DatabaseError, OperationalError, connection

from ratelimits.asgi import with_lifespan
from ratelimits.engine.backends.server import Unavailable
from ratelimits.engine.store import store
from ratelimits.models import SavedBatch, Usage
from ratelimits.reporting import health, periodic
from ratelimits.reporting.usage import collection, inbox, rollup, slices
from ratelimits.reporting.usage import tallies as module
from ratelimits.reporting.usage.inbox import Batch, Inbox
from ratelimits.reporting.usage.recovery import keeper
from ratelimits.reporting.usage.tallies import Tallies, tallies
from tests.reporting.usage.traffic import tally, total
from tests.support.servers import eventually

pytestmark = pytest.mark.django_db


def send(count, into=None):
    for _ in range(count):
        tally(into=into)
        (into or tallies()).flush()


def waiting():
    return list(Inbox(store()).read())


def test_a_run_takes_every_batch_of_every_process(host):
    other = Tallies()
    for _ in range(125):
        send(1)
        send(1, other)
    periodic.run()
    periodic.run()
    assert (total(), waiting(), Inbox(store()).waiting()) == (250, [], 0)


def test_a_backlog_larger_than_one_transaction(monkeypatch):
    monkeypatch.setattr(rollup, "MAX_ROWS", 2)
    for n in range(7):
        tally(f"a{n}")
        tallies().flush()
    periodic.run()
    assert total("allowed", Usage) == 7


def test_a_run_that_dies_after_its_commit_counts_nothing_twice(host):
    send(3)
    with mock.patch.object(Inbox, "remove", side_effect=SystemExit), pytest.raises(SystemExit):
        periodic.run()
    collection.store_saved()
    assert (total(), len(waiting())) == (3, 3)
    send(1)
    periodic.run()
    assert (total(), waiting()) == (4, [])


def test_a_run_that_fails_before_its_commit_loses_nothing(host):
    send(3)
    failing = mock.patch.object(rollup, "upsert", side_effect=DatabaseError)
    with failing, pytest.raises(DatabaseError):
        periodic.run()
    assert total() == 0
    periodic.run()
    assert total() == 3


def test_a_slow_run_removes_only_what_it_has_stored(host):
    send(2)
    slow = waiting()
    rollup.store_batches(slow)
    periodic.run()
    send(2)
    Inbox(store()).remove([batch.id for batch in slow])
    collection.collect()
    assert total() == 4


def test_reading_stops_if_the_list_shifts_under_it(host):
    send(150)
    reading = Inbox(store()).read()
    first = next(reading)
    Inbox(store()).remove([first.id])
    assert [batch.number for batch in reading] == list(range(2, 102))


@pytest.mark.postgres  # threads cannot share the SQLite one
@pytest.mark.django_db(transaction=True)
def test_overlapping_runs_count_each_batch_once():
    failures = []

    def runs():
        try:
            for _ in range(4):
                send(5)
                periodic.run()
        except Exception as error:
            failures.append(error)
        connection.close()

    threads = [threading.Thread(target=runs) for _ in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert (failures, total(), total("allowed", Usage)) == ([], 80, 80)


def test_a_batch_whose_reply_was_lost_counts_once(host):
    push = Inbox.push

    def reply_lost(*arguments):
        push(*arguments)
        raise Unavailable("timed out", maybe_ran=True)

    with mock.patch.object(Inbox, "push", reply_lost):
        send(1)
    periodic.run()
    assert total() == 1
    assert Inbox(store()).metrics()['["", "lookup", "allowed"]'] == 1


def test_an_unreadable_batch_does_not_block_the_rest(caplog):
    Inbox(store()).push(Batch("other", 1, b"not a batch"), {})
    send(1)
    periodic.run()
    assert (total(), waiting()) == (1, [])
    assert "cannot be read" in caplog.text


def test_with_no_worker_the_newest_batches_wait_in_bounded_space(redis_server, monkeypatch):
    monkeypatch.setattr(inbox, "MAX_BYTES", 2000)
    send(100)
    kept = waiting()
    assert 1800 < sum(len(b.id + b.body) for b in kept) == Inbox(store()).waiting() <= 2000
    assert kept[-1].number == 100
    assert all(redis_server.client.pttl(key) > 0 for key in redis_server.client.keys("*"))
    collection.collect()
    assert total() == len(kept)
    periodic.run()  # the process has kept those that Redis dropped
    assert total() == 100


def test_tallies_wait_in_the_process_while_redis_is_down(own_redis):
    own_redis.kill()
    send(5)
    own_redis.start()
    eventually(lambda: health.report()[0].ok)
    periodic.run()
    assert total() == 5


def test_batches_count_once_in_any_order():
    send(30)
    batches = waiting() * 2
    random.Random(1).shuffle(batches)
    for count, batch in enumerate(batches, 1):
        rollup.store_batches([batch])
        assert total() == len(set(batches[:count]))


def test_with_no_periodic_run_a_process_stores_its_own_batches(host, monkeypatch):
    monkeypatch.setattr(keeper, "SAVE_EVERY", 0)
    monkeypatch.setattr(keeper, "monotonic", itertools.count(time.monotonic() + 1).__next__)
    tallies().keeper.tick()
    send(3)
    tallies().keeper.tick()
    saved = set(SavedBatch.objects.values_list("number", flat=True))
    assert (total(), saved, tallies().keeper.unsaved.batches()) == (0, {1, 2, 3}, [])
    monkeypatch.setattr(keeper, "COLLECT_AFTER", 0)
    send(1)
    tallies().keeper.tick()
    assert (total(), SavedBatch.objects.count(), waiting()) == (4, 0, [])


def test_one_process_at_a_time_moves_everyones_batches_to_sql(redis_server):
    send(150, Tallies())
    collection.save_inbox_if_due(60)
    send(1)
    collection.save_inbox_if_due(60)
    assert (SavedBatch.objects.count(), len(waiting())) == (150, 1)


def test_while_sql_is_down_batches_wait_in_bounded_space(monkeypatch, caplog):
    monkeypatch.setattr(keeper, "MAX_BYTES", 10_000)
    monkeypatch.setattr(keeper, "SAVE_EVERY", 0)
    with mock.patch.object(collection, "save", side_effect=OperationalError):
        for _ in range(100):
            send(1)
            tallies().keeper.tick()
    assert 1 < len(tallies().keeper.unsaved.batches()) < 50
    assert caplog.text.count("SQL has failed for so long") == 1
    periodic.run()
    assert total() == 100  # Redis had the others


def test_metrics_catch_up_after_an_outage(redis_server):
    with mock.patch.object(Inbox, "push", side_effect=Unavailable("down")):
        for _ in range(5):
            send(1)
            tallies().keeper.save()
    periodic.run()
    assert (total(), Inbox(store()).metrics()['["", "lookup", "allowed"]']) == (5, 5)


def test_a_test_runs_tallies_never_reach_the_real_database(settings, monkeypatch):
    send(1)
    monkeypatch.setattr(keeper.Scheduler, "paused", False)
    with mock.patch.dict(settings.DATABASES["default"], NAME="the real one"):
        tallies().close()
    assert total() == 0
    tallies().close()
    assert total() == 1


def test_a_busy_process_sends_twice_a_second_and_an_idle_one_at_once(monkeypatch):
    monkeypatch.setattr(module, "time", timer := mock.Mock())
    sent = []
    for now in (0.0, 0.25, 0.45, 0.5, 0.6):
        timer.monotonic.return_value = now
        tally()
        tallies().tick()
        sent.append(len(waiting()))
    for _ in range(2):
        tallies().tick()
        sent.append(len(waiting()))
    assert sent == [0, 0, 0, 1, 1, 2, 2]


def test_the_thread_sends_by_itself(background):
    tally()
    assert eventually(Inbox(store()).metrics)


def test_closing_sends_what_is_left():
    tally()
    tallies().close()
    assert len(waiting()) == 1


def test_the_asgi_wrapper_sends_what_is_left_at_shutdown(redis_server):
    received = [{"type": "lifespan.startup"}, {"type": "lifespan.shutdown"}]
    send_event = mock.AsyncMock()
    tally()
    asyncio.run(
        with_lifespan(None)({"type": "lifespan"}, mock.AsyncMock(side_effect=received), send_event)
    )
    send_event.assert_awaited_with({"type": "lifespan.shutdown.complete"})
    assert len(waiting()) == 1


def test_a_batch_names_few_addresses():
    for n in range(5000):
        tally(f"i10.0.{n}")
    tallies().flush()
    [batch] = waiting()
    assert len(batch.body) < slices.MAX_ADDRESSES[60] * 10
