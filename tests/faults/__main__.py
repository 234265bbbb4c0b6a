"""`python -m tests.faults`: a long run of the fault harness."""

import time

import click

from tests.faults import harness


@click.command()
@click.option("--faults", default=200, show_default=True, help="How many to inflict.")
@click.option("--seed", default=1, show_default=True)
@click.option(
    "--durability",
    type=click.Choice(["close", "fsync"]),
    default="close",
    show_default=True,
    help="Of the folders in which the programs work.",
)
def main(faults, seed, durability):
    """Harm a cluster while it is in use. Exits 0 if it kept every promise."""
    start = time.monotonic()
    result = harness.run(seed, faults, say=click.echo, durability=durability)
    for title, counts in (("faults", result.faults), ("calls and checks", result.calls)):
        click.echo(f"\n{counts.total()} {title}")
        for name, count in sorted(counts.items()):
            click.echo(f"{count:8} {name}")
    click.echo(f"\n{len(result.violations)} violations in {time.monotonic() - start:.0f} s")
    for violation in result.violations:
        click.echo(violation)
    raise SystemExit(bool(result.violations))


main()
