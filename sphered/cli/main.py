"""The commands of `sphere`."""

import os
import pwd
import sys
import time
from pathlib import Path

import click
import msgspec

from sectorfs.base.version import VERSION
from sectorfs.cli.common import LazyGroup, config_option, table
from sectorfs.errors import quoted
from sphered.api.find_spool import find_spool
from sphered.cli.awaited import AwaitedRun
from sphered.cli.cleaning import clean
from sphered.cli.spooled import CANCELLED_SUFFIX, SpooledJob, is_spec, name_of
from sphered.cli.submitting import submit
from sphered.cli.watching import polls, wait_for
from sphered.model.status import JobState

COMMANDS = {
    "report": "sphered.cli.report.cli:report",
    "try": "sphered.cli.local_commands:try_spec",
    "index": "sphered.cli.local_commands:index",
}
CANCEL_SECONDS = 60.0
FOLLOW_SECONDS = 0.5

timeout_option = click.option(
    "--timeout",
    type=click.FloatRange(min=0),
    metavar="SECONDS",
    help="Stop waiting after this long, and exit 1. The job carries on.",
)


@click.group("sphere", cls=LazyGroup, lazy=COMMANDS)
@click.version_option(VERSION, prog_name="sphere")
def main() -> None:
    """Run parallel jobs on the files in Sector.

    A JOB is a name, such as `errors`, or a spec's path, such as /sector/.jobs/errors.toml.
    """


@main.command()
@click.argument("spec", type=click.Path(exists=True, dir_okay=False, path_type=Path))
@click.option("--name", help="The job's name. Default: the spec's, less its extension.")
@click.option("--replace", is_flag=True, help="Cancel a running or standing job of that name.")
@click.option("--detach", is_flag=True, help="Print the job's name, and do not wait.")
@timeout_option
@config_option
def run(
    spec: Path,
    name: str | None,
    replace: bool,
    detach: bool,
    timeout: float | None,
    config: Path | None,
) -> None:
    """Submit SPEC and show its progress. Exits 0 only if the job is done.

    If a running or standing job or another user has the name, this one gets a number after it.
    Paths in SPEC that start with ./ or ../ are relative to SPEC's folder.

    \b
      sphere run errors.toml && cat /sector/reports/errors/*
    """
    from sphered.model.parse import MAX_SPEC_BYTES, check_spec_size

    file_name = name + (spec.suffix or ".toml") if name else spec.name
    if "/" in file_name or not is_spec(file_name):
        raise click.ClickException(f"{quoted(file_name)} cannot be a spec's name: use --name")
    check_spec_size(spec.stat().st_size)
    with spec.open("rb") as file:
        content = file.read(MAX_SPEC_BYTES + 1)
    if not content:
        raise click.ClickException(f"{quoted(str(spec))} is empty")
    spool = find_spool(config, spec.parent)
    started = submit(spool, file_name, content, spool.place_of(spec.parent), replace=replace)
    if started.job.spec != file_name:
        wanted, given = quoted(name_of(file_name)), quoted(started.job.name)
        click.echo(f"Another job has the name {wanted}, so this one is {given}.", err=True)
    if detach:
        click.echo(started.job.name)
    else:
        _wait([started], timeout)


@main.command()
@click.argument("jobs", metavar="JOB...", nargs=-1, required=True)
@timeout_option
@config_option
def wait(jobs: tuple[str, ...], timeout: float | None, config: Path | None) -> None:
    """Wait for jobs to end. Exits 0 only if all are done.

    \b
    sphere wait errors --timeout 600
    """
    _wait([AwaitedRun.current(SpooledJob.find(job, config)) for job in jobs], timeout)


def _wait(runs: list[AwaitedRun], timeout: float | None) -> None:
    began, done = time.monotonic(), True
    try:
        for waited, each in enumerate(runs, 1):
            left = timeout and round(timeout - (time.monotonic() - began), 1)
            done &= wait_for(each, left, runs[waited:])
    except KeyboardInterrupt:
        click.echo("\nThe job carries on: see `sphere wait` and `sphere cancel`.", err=True)
        sys.exit(130)
    sys.exit(0 if done else 1)


@main.command("list")
@click.option("--json", "as_json", is_flag=True, help="Print each job's whole status as JSON.")
@config_option
def list_jobs(as_json: bool, config: Path | None) -> None:
    """List the jobs in the spool.

    \b
    sphere list --json | jq -r '.[] | select(.state == "failed").name'
    """
    found = [(job, job.status()) for job in SpooledJob.all_in(find_spool(config)).values()]
    if as_json:
        jobs = [
            {"name": _shown(job.name), "uid": job.owner(), **msgspec.to_builtins(status)}
            for job, status in found
        ]
        click.echo(msgspec.json.format(msgspec.json.encode(jobs)))
        return
    rows = [("NAME", "OWNER", "STATE", "PROGRESS", "TIME", "")]
    for job, status in found:
        took = f"{(status.ended or time.time()) - status.started:.1f} s" if status.started else ""
        why = (
            (status.error or "").partition("\n")[0][:70] if status.state is JobState.FAILED else ""
        )
        if status.waiting_for and not status.ended:
            why = f"after {', '.join(map(_shown, status.waiting_for))}"[:70]
        elif status.standing and job.spec:
            why = "standing" + f": {why}" * bool(why)
        progress = f"{status.progress:.0%}"
        rows.append((_shown(job.name), _user_name(job.owner()), status.state, progress, took, why))
    click.echo(table(rows))


def _shown(name: str) -> str:
    return name if name.isprintable() else quoted(name)


def _user_name(uid: int | None) -> str:
    try:
        return "" if uid is None else pwd.getpwuid(uid).pw_name
    except KeyError:
        return str(uid)


@main.command()
@click.argument("job")
@click.option("-f", "--follow", is_flag=True, help="Keep printing until the job ends.")
@config_option
def log(job: str, follow: bool, config: Path | None) -> None:
    """Print what happened in a job, with its programs' standard error.

    \b
    sphere log errors --follow
    """
    found, shown = SpooledJob.find(job, config), b""

    def show_news() -> None:
        nonlocal shown
        text = found.read("log") or b""
        start = len(shown)
        if not text.startswith(shown):  # a long log has lost its middle, or a new run has begun
            seen = text.rfind(shown[-1024:])
            start = seen + len(shown[-1024:]) if seen >= 0 else 0
        click.echo(text[start:], nl=False)
        shown = text

    if follow:
        for _ in polls(AwaitedRun.current(found), None):
            show_news()
            time.sleep(FOLLOW_SECONDS)
    show_news()


@main.command()
@click.argument("jobs", metavar="JOB...", nargs=-1, required=True)
@config_option
def cancel(jobs: tuple[str, ...], config: Path | None) -> None:
    """Stop jobs, and wait until they have stopped. Each spec is kept under a hidden name.

    \b
    sphere cancel errors
    """
    for job in [SpooledJob.find(job, config) for job in jobs]:
        current = AwaitedRun.current(job)
        if job.spec and (not job.ending() or job.is_standing()):
            current.forget_outcome()
            kept = f".{os.fsdecode(os.fsencode(job.spec)[:240])}{CANCELLED_SUFFIX}"
            try:
                job.spool.rename(job.spec, kept)
            except PermissionError as error:
                raise click.ClickException(f"the job {quoted(job.name)} is not yours") from error
            click.echo(f"Its spec is kept as {job.spool.shown(kept)}.", err=True)
        for _ in polls(current, CANCEL_SECONDS):
            pass
        state = (current.outcome() or job.status()).state
        how = "is cancelled" if state is JobState.CANCELLED else f"had already ended as {state}"
        click.echo(f"{quoted(job.name)} {how}", err=True)


@main.command("clean")
@click.argument("jobs", metavar="[JOB]...", nargs=-1)
@click.option("-n", "--dry-run", is_flag=True, help="Only print the names.")
@config_option
def clean_jobs(jobs: tuple[str, ...], dry_run: bool, config: Path | None) -> None:
    """Remove the specs and result files of your ended jobs, and print their names.

    The results that they have kept for `reuse` go too. Outputs stay, and so do standing jobs.

    \b
    sphere clean
    """
    named = [SpooledJob.find(job, config) for job in jobs]
    spool = named[0].spool if named else find_spool(config)
    cleaned = clean(spool, [job.name for job in named] or None, dry_run=dry_run)
    for name in cleaned:
        click.echo(_shown(name))
    if left := next((job for job in named if job.name not in cleaned), None):
        raise click.ClickException(
            f"{quoted(left.name)} has not ended, stands, or is not yours: see `sphere cancel`"
        )
