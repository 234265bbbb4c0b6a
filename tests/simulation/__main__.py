"""`python -m tests.simulation --faults N --seed S`"""

import itertools
import os
import sys
from collections import Counter

import click

from tests.simulation.bugs import BUGS
from tests.simulation.rounds import run_round
from tests.simulation.workloads import WORKLOADS

FAULTS_PER_ROUND = 200


@click.command()
@click.option("--faults", default=1000, show_default=True, help="How many to inflict in all.")
@click.option("--seed", default=1, show_default=True, help="The first round's. Each adds 1.")
@click.option(
    "--workload",
    "workloads",
    type=click.Choice(list(WORKLOADS)),
    multiple=True,
    default=list(WORKLOADS),
    help="Run only these.",
)
@click.option("--plant", type=click.Choice(list(BUGS)), help="Plant a bug, to see it caught.")
@click.option("--trace", is_flag=True, help="Print each call, fault and line of the daemons' logs.")
def main(faults, seed, workloads, plant, trace):
    """Run real mounts, a master and slaves under simulated faults. Exits 1 at a broken promise."""
    if plant:
        BUGS[plant]()
    counts = Counter()
    for round_seed in itertools.count(seed):
        size = min(FAULTS_PER_ROUND, faults - counts["faults"])
        result = run_round(round_seed, size, workloads, trace)
        counts += result.counts
        print(
            f"seed {round_seed}: {result.seconds:.0f} simulated s, trace {result.digest[:16]}",
            flush=True,
        )
        if result.broken:
            options = [f"--workload {name}" for name in workloads] * (workloads != tuple(WORKLOADS))
            options += [f"--plant {plant}"] * bool(plant)
            print(f"BROKEN: {result.broken}\nTo replay it: python -m tests.simulation", end=" ")
            print(f"--faults {size} --seed {round_seed} --trace", *options)
            sys.exit(1)
        if counts["faults"] >= faults:
            break
    for name, count in sorted(counts.items()):
        print(f"{count:8} {name}")
    print("No promise was broken.")


if __name__ == "__main__":
    if os.environ.get("PYTHONHASHSEED") != "0":  # it decides the order of a set of bytes
        os.execve(sys.executable, sys.orig_argv, os.environ | {"PYTHONHASHSEED": "0"})
    main()
