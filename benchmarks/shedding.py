"""Who is answered within a second at twice a server's capacity, with shedding and without."""

import asyncio

from benchmarks.overload import arriving, looping, percentile, server

WORKERS, TARGET, SECONDS = 4, "/slow/50/", 15
MIX = {"high": 0.25, "normal": 0.35, "low": 0.4}
POLICY = """
for priority in (Priority.LOW, Priority.NORMAL, Priority.HIGH):
    slug = priority.name.lower()
    make_account(make_plan("1000000/hour", slug=slug, priority=priority), slug)
"""
SHEDDING = "Controls.objects.create(shed_queue_ms=200)"


async def load(port, keys, rate):
    streams = (arriving(port, TARGET, keys[name], rate * MIX[name], SECONDS) for name in MIX)
    return zip(MIX, await asyncio.gather(*streams), strict=True)


def main():
    capacity = None
    for shedding, policy in (("off", POLICY), ("on", POLICY + SHEDDING)):
        with server(policy, WORKERS) as (port, keys):
            if capacity is None:
                capacity = len(asyncio.run(looping(port, TARGET, keys["high"], WORKERS * 2, 4))) / 4
                print(f"{WORKERS} sync workers serve {capacity:.0f} requests a second.", end=" ")
                print(f"Offered: {2 * capacity:.0f} a second for {SECONDS} s.\n")
                print("| Shedding | Priority | Requests | 200 within 1 s | Shed | p99 |")
                print("|---|---|---|---|---|---|")
            for name, results in asyncio.run(load(port, keys, 2 * capacity)):
                good = sum(status == 200 and took <= 1 for status, took in results) / len(results)
                shed = sum(status == 503 for status, _ in results) / len(results)
                figures = f"{len(results)} | {good:.1%} | {shed:.1%} | {percentile(results, 99)}"
                print(f"| {shedding} | {name} | {figures} |")


if __name__ == "__main__":
    main()
