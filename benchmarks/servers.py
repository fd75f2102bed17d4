"""Prints how often `check --server` is wrong on simulated fleets, for one pair of namespaces.

python -m benchmarks.servers [--runs N]
"""

import argparse
import random
from collections import Counter

from tests.probes.server.deployment import ROUTERS, Deployment, simulate

FLEETS = {
    # replicas, how many of them leak, how many are declared, characters of template
    "One correct replica": (1, 0, 1, 0),
    "The same, with a template that almost fills a block": (1, 0, 1, 47),
    "One leaking replica": (1, 1, 1, 0),
    "Four correct replicas, declared": (4, 0, 4, 0),
    "One of four leaks, declared": (4, 1, 4, 0),
    "One of four leaks, not declared": (4, 1, 1, 0),
    "All four leak, not declared": (4, 4, 1, 0),
}


def measure(replicas, leaking, declared, template, router, runs):
    outcomes, requests = Counter(), 0
    for seed in range(runs):
        fleet = Deployment(
            lambda call, _: call.replica >= leaking and call.salt,
            template="x" * template,
            replicas=replicas,
            router=router,
            rng=random.Random(runs + seed),
        )
        outcomes[simulate(fleet, declared, seed)] += 1
        requests += len(fleet.calls)
    return outcomes, requests / runs


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.servers", description=__doc__)
    parser.add_argument("--runs", type=int, default=1000, help="for each fleet and router")
    runs = parser.parse_args().runs
    print("| Fleet | False clean | False alarm | Untested | Requests |")
    print("| --- | --- | --- | --- | --- |")
    for name, fleet in FLEETS.items():
        replicas, leaking, *_ = fleet
        routers = ROUTERS if replicas > 1 else ["at random"]
        counts, requests = zip(*(measure(*fleet, router, runs) for router in routers), strict=True)
        worst = {o: f"{max(c[o] for c in counts) / runs:.1%}" for o in ("pass", "fail", "untested")}
        wrong = (worst["pass"], "-") if leaking else ("-", worst["fail"])
        cells = name, *wrong, worst["untested"], f"{max(requests):.0f}"
        print("|", " | ".join(cells), "|", flush=True)


if __name__ == "__main__":
    main()
