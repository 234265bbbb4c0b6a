"""Builds a test bed, and keeps it until interrupted."""

import signal
import sys

import click

from contrib.testbed import Link, Testbed


@click.command(help=__doc__)
@click.option("--sites", type=click.IntRange(2, 16), default=2, show_default=True)
@click.option("--round-trip", type=float, default=80, show_default=True, help="Milliseconds.")
@click.option("--loss", type=float, default=0.1, show_default=True, help="Percent, each way.")
@click.option("--rate", type=float, default=0, help="Mbit/s of each link. Default: unlimited.")
def main(sites: int, round_trip: float, loss: float, rate: float) -> None:
    for number in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, lambda *_: sys.exit())
    with Testbed(sites, Link(round_trip, loss, rate)) as bed:
        for site in bed.sites:
            print(f"site {site} is {bed.address(site)}: {' '.join(bed.prefix(site))} COMMAND")
        print("Ctrl-C removes them.", flush=True)
        signal.pause()


main()
