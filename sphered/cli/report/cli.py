"""`sphere report`."""

import errno
import os
import sys
import time
from pathlib import Path

import click

from sectorfs.cli.common import config_option
from sectorfs.errors import SectorError, quoted
from sphered.api.spool_folder import SPOOL
from sphered.cli.report.page import OPENING, render
from sphered.cli.spooled import SpooledJob
from sphered.model.record import Record

TRIES = 5


@click.command()
@click.argument("job")
@click.option(
    "-o",
    "--output",
    type=click.Path(dir_okay=False, allow_dash=True, path_type=Path),
    help="Default: NAME.html, or standard output if that is not a terminal.",
)
@config_option
def report(job: str, output: Path | None, config: Path | None) -> None:
    """Write an HTML page on a job's attempts, locality, retries and stragglers.

    \b
    sphere report errors -o errors.html
    """
    found = SpooledJob.find(job, config)
    status = found.status()
    page = render(found.name, status, read_record(found), time.time()).encode()
    if output == Path("-") or not (output or sys.stdout.isatty()):
        click.echo(page, nl=False)
        return
    path = output or Path(f"{found.name}.html")
    if path.resolve().parent.name == SPOOL:
        raise click.ClickException(f"a file in {SPOOL} is taken for a spec: use -o, elsewhere")
    if not output and path.exists() and not _is_report(path):
        raise click.ClickException(f"{quoted(str(path))} exists, and is not a report: use -o")
    with open(path, "wb", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
        file.write(page)
    click.echo(f"Wrote {quoted(str(path))}", err=True)


def _is_report(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(len(OPENING)) == OPENING.encode()


def read_record(job: SpooledJob) -> Record:
    """From one version of the log, which is replaced while the job runs."""
    for _ in range(TRIES):
        try:
            return Record.from_xattrs(job.spool.xattrs(job.file("log")))
        except PermissionError:
            raise SectorError(errno.EACCES, f"the job {quoted(job.name)} is not yours") from None
        except OSError as error:
            if error.errno not in (errno.ENOENT, errno.ESTALE):
                raise
    return Record()
