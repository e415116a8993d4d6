"""`python -m tests.support.live_site.contend SECRET ACCOUNT_ID`: 2,000 requests, from 4 processes
of 8 threads."""

import collections
import json
import multiprocessing
import sys
from concurrent.futures import ThreadPoolExecutor

import django
from django.test import Client

PROCESSES, THREADS, ATTEMPTS = 4, 8, 2000


def attempts(secret, start, number):
    client = Client(headers={"X-API-Key": secret})
    client.get("/left/")
    start.wait()
    mine = range(number, ATTEMPTS, PROCESSES * THREADS)
    return [client.get("/api/lookup/").status_code for _ in mine]


def process(secret, start, number, results):
    with ThreadPoolExecutor(THREADS) as threads:
        numbers = range(number * THREADS, (number + 1) * THREADS)
        made = threads.map(lambda thread: attempts(secret, start, thread), numbers)
        results.put([status for statuses in made for status in statuses])


def spent(account_id):
    from ratelimits.engine import io
    from ratelimits.engine.budget import Budget
    from ratelimits.engine.store import store
    from ratelimits.policy.accounts import account_counters

    counters, subjects = zip(*account_counters(account_id), strict=True)
    readings = io.run(store().peek(False, Budget(counters), subjects)).readings
    return {reading.counter.rate.window: reading.used for reading in readings}


if __name__ == "__main__":
    django.setup()
    context = multiprocessing.get_context("fork")
    start, results = context.Barrier(PROCESSES * THREADS, timeout=60), context.Queue()
    for number in range(PROCESSES):
        context.Process(target=process, args=(sys.argv[1], start, number, results)).start()
    statuses = collections.Counter(s for _ in range(PROCESSES) for s in results.get(timeout=60))
    print(json.dumps({"statuses": statuses, "spent": spent(int(sys.argv[2]))}))
