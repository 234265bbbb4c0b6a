"""`python -m tests.faults`: a long run of the fault harness."""

import time

import click

from tests.faults import harness


@click.command()
@click.option("--faults", default=200, show_default=True, help="How many to inflict.")
@click.option("--seed", default=1, show_default=True)
def main(faults, seed):
    """Harm a cluster while it is in use. Exits 0 if it kept every promise."""
    start = time.monotonic()
    result = harness.run(seed, faults, say=click.echo)
    for title, counts in (("faults", result.faults), ("calls and checks", result.calls)):
        click.echo(f"\n{counts.total()} {title}")
        for name, count in sorted(counts.items()):
            click.echo(f"{count:8} {name}")
    click.echo(f"\n{len(result.violations)} violations in {time.monotonic() - start:.0f} s")
    for violation in result.violations:
        click.echo(violation)
    raise SystemExit(bool(result.violations))


main()
