"""`sphere try` and `sphere index`."""

import os
import tempfile
from pathlib import Path

import click

from sectorfs.base.sizes import counted, parse_size
from sectorfs.cli.common import config_option
from sectorfs.errors import quoted
from sphered.api.find_spool import find_mount
from sphered.api.spool_folder import SPOOL, MountedSpool
from sphered.cli.indexing import check_index, write_index, xattr_of
from sphered.model.paths import ORIGIN
from sphered.records.formats import Format, FormatKind

existing_file = click.Path(exists=True, dir_okay=False, path_type=Path)


def _sizes(context: click.Context, option: click.Parameter, text: str | None) -> list[int]:
    try:
        return [parse_size(size) for size in text.split(",")] if text else []
    except ValueError as error:
        raise click.BadParameter(str(error)) from None


@click.command("try")
@click.argument("spec", type=existing_file)
@click.option("--segment", type=click.IntRange(min=0), default=0, help="Which one. Default: 0.")
@click.option(
    "--stage",
    type=click.IntRange(min=1),
    default=1,
    help="Of which stage. Those before it are run here first. Default: 1.",
)
@click.option(
    "--cuts",
    metavar="SIZE,...",
    callback=_sizes,
    help="The segment size that the cluster chose for each stage, as a failed job prints it.",
)
@click.option(
    "--unconfined", is_flag=True, help="Run it as you, with no sandbox, so that breakpoint() works."
)
@config_option
def try_spec(
    spec: Path, segment: int, stage: int, cuts: list[int], unconfined: bool, config: Path | None
) -> None:
    """Run one segment of SPEC here, and print its output. Nothing is published.

    It is confined as it would be in a job, and has the same limits.

    \b
      sphere try errors.toml | head
    """
    from sphered.cli.mounted_paths import Mounted
    from sphered.cli.trial import Trial
    from sphered.model.parse import check_spec_size, parse_spec
    from sphered.model.protocol import split_kept

    check_spec_size(spec.stat().st_size)
    parsed = parse_spec(spec.read_bytes(), spec.name)
    os.environ["LC_ALL"] = "C.UTF-8"
    mount = find_mount(config, spec.parent).resolve()
    is_spooled = spec.parent.resolve() == mount / SPOOL
    origin = (
        xattr_of(bytes(spec), ORIGIN) if is_spooled else MountedSpool(mount).place_of(spec.parent)
    )
    with tempfile.TemporaryDirectory(prefix="sphere-try-") as scratch:
        namespace = Mounted(mount, origin)
        trial = Trial(parsed, namespace, Path(scratch), cuts=cuts, confined=not unconfined)
        task, outcome = trial.run(stage - 1, segment)
    if outcome.skipped:
        click.echo("No record starts in this range: try another --segment.", err=True)
    for name, _ in outcome.files:
        is_kept, name = split_kept(name, bool(task.keep))
        where = "for `keep`" if is_kept else "in $SPHERE_OUTDIR"
        click.echo(f"It left {quoted(name)} {where}.", err=True)
    if len(parsed.stages) > stage:
        click.echo("The later stages were not run.", err=True)


@click.command()
@click.argument("files", metavar="FILE...", nargs=-1, required=True, type=existing_file)
@click.option("--records", default="lines", help="lines (the default), lines:N, csv or fixed:N.")
@click.option("--starts-with", metavar="TEXT", help="A record starts at each line that does so.")
@click.option("--check", is_flag=True, help="Check each FILE.idx, and write nothing.")
def index(files: tuple[Path, ...], records: str, starts_with: str | None, check: bool) -> None:
    """Write FILE.idx, by which jobs cut FILE into records.

    \b
      sphere index /sector/genomes/*.fasta --starts-with '>'
    """
    try:
        format = Format.parse(records)
    except ValueError as error:
        raise click.BadParameter(str(error), param_hint="--records") from None
    if not format.is_text and format.kind is not FormatKind.FIXED:
        raise click.BadParameter(f"{records!r} says nothing of where records end")
    if starts_with is not None and format != Format(FormatKind.LINES):
        raise click.UsageError("give --records or --starts-with, not both")
    marker = None if starts_with is None else os.fsencode(starts_with)
    for path in files:
        if path.suffix == ".idx" and path.with_suffix("") in files:
            continue
        count = check_index(path) if check else write_index(path, format, marker)
        click.echo(f"{quoted(str(path))}: {counted(count, 'record')}")
