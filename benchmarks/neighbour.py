"""One tenant loops on a slow endpoint. How long does another wait, with the limiter and without?"""

import asyncio

from benchmarks.overload import arriving, looping, percentile, server

WORKERS, LOOPS, TARGET, RATE, SECONDS = 4, 20, "/slow/200/", 20, 15
POLICY = """
plan = make_plan("1000000/hour")
Limit.objects.create(endpoint=Endpoint.objects.create(match="slow"), rate="2 concurrent")
make_account(plan, "noisy"), make_account(plan, "quiet")
"""


async def load(port, keys, loops):
    return await asyncio.gather(
        arriving(port, "/quick/", keys["quiet"], RATE, SECONDS if loops else 5),
        looping(port, TARGET, keys["noisy"], loops, SECONDS),
    )


def main():
    print(f"{WORKERS} sync workers. The noisy tenant loops from {LOOPS} clients on a 200 ms view,")
    print(f'limited to "2 concurrent". The quiet one makes {RATE} quick requests a second.\n')
    print("| Case | Quiet: served | p50 | p99 | Noisy: served | Refused |")
    print("|---|---|---|---|---|---|")
    cases = [("No neighbour", True, 0), ("No limiter", False, LOOPS), ("Limiter", True, LOOPS)]
    for name, enabled, loops in cases:
        with server(POLICY, WORKERS, f"RATELIMITS['ENABLED'] = {enabled}") as (port, keys):
            quiet, noisy = asyncio.run(load(port, keys, loops))
        served = f"{sum(status == 200 for status, _ in quiet)} of {len(quiet)}"
        times = f"{percentile(quiet, 50)} | {percentile(quiet, 99)}"
        statuses = [status for status, _ in noisy]
        print(f"| {name} | {served} | {times} | {statuses.count(200)} | {statuses.count(429)} |")


if __name__ == "__main__":
    main()
