"""`sector put` and `sector get`: whole trees in and out, with no mount."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import click
import trio
from tqdm import tqdm

from sectorfs.base.config import ClientConfig
from sectorfs.base.sizes import counted, format_size
from sectorfs.cli.common import config_option, load_client_config, require_credentials
from sectorfs.client.files.files import open_files
from sectorfs.client.transfer.sides import LocalSide, SectorSide
from sectorfs.client.transfer.trees import CopySummary, TreeCopy

RULES = """TARGET becomes a copy of SOURCE; end it with / to put the copy inside it. Files,
folders and symlinks are copied with their modes and times. A file takes its name only once it has
been read back and verified. Run the same command again to resume: what has arrived is kept."""


def transfer_command(function: Callable[..., None]) -> click.Command:
    for decorate in (
        config_option,
        click.option(
            "--archive",
            "-a",
            is_flag=True,
            help="Also keep owners, hard links, special files, ACLs, xattrs and policies.",
        ),
        click.option("--checksum", is_flag=True, help="Compare contents, not sizes and times."),
        click.option("--parallel", type=click.IntRange(1, 256), default=16, help="Files at once."),
        click.argument("target"),
        click.argument("source"),
    ):
        function = decorate(function)
    return click.command(epilog=RULES)(function)


@transfer_command
def put(**arguments: Any) -> None:
    """Copy a local file or tree into Sector.

    \b
    Example:
      sector put ~/survey /data/survey
    """
    _transfer(upload=True, **arguments)


@transfer_command
def get(**arguments: Any) -> None:
    """Copy a file or tree out of Sector.

    \b
    Example:
      sector get /data/survey ~/survey
    """
    _transfer(upload=False, **arguments)


def _transfer(
    *,
    upload: bool,
    source: str,
    target: str,
    config: Path | None,
    parallel: int,
    checksum: bool,
    archive: bool,
) -> None:
    if not (source and target):  # an unset shell variable, which would mean . or Sector's root
        raise click.UsageError("SOURCE and TARGET must not be empty")
    require_credentials(settings := load_client_config(config))
    local, remote = (source, target) if upload else (target, source)
    ends = [os.fsencode(os.path.abspath(local)), _within_sector(remote, settings)]
    into = os.path.basename(target) in ("", ".", "..")

    async def copy() -> CopySummary:
        async with open_files(settings) as files:
            disk, sector = LocalSide(), SectorSide(files)
            sides = (disk, sector) if upload else (sector, disk)
            tree = TreeCopy(*sides, parallel=parallel, by_content=checksum, archive=archive)
            size = await tree.scan(*(ends if upload else ends[::-1]), into=into)
            with tqdm(total=size, unit="B", unit_scale=True, leave=False, disable=None) as bar:
                await tree.run(bar.update)
            return tree.outcome

    outcome = trio.run(copy)
    for failure in outcome.failures:
        click.echo(f"Not copied: {failure}", err=True)
    click.echo(_summary(outcome))
    if outcome.failures:
        raise click.ClickException(f"{len(outcome.failures)} could not be copied")


def _summary(outcome: CopySummary) -> str:
    size = format_size(outcome.copied_bytes)
    if outcome.resumed_bytes:
        size += f", after {format_size(outcome.resumed_bytes)} from an earlier try"
    kept = f"; {counted(outcome.unchanged, 'was', 'were')} there already"
    copied = counted(outcome.copied, "file")
    return f"Copied and verified {copied} ({size}){kept if outcome.unchanged else ''}."


def _within_sector(path: str, settings: ClientConfig) -> bytes:
    """Paths are as seen through the mount, or relative to its root."""
    rooted = Path(os.path.normpath("/" + path.lstrip("/")))
    if settings.mount and os.path.isabs(path) and rooted.is_relative_to(settings.mount):
        rooted = "/" / rooted.relative_to(settings.mount)
    return os.fsencode(rooted)
