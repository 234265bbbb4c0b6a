"""The commands with which an admin checks the copies and steers them."""

import contextlib
import errno
import json
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click
import msgspec

from sectorfs.base.sizes import counted, format_size
from sectorfs.cli.common import config_option, json_option, run_with_client, table
from sectorfs.errors import SectorError
from sectorfs.protocol.cluster import (
    AdminProgress,
    AdminTaskKind,
    Drain,
    Forget,
    GetStatus,
    Shrink,
    StartAdminTask,
    WatchAdminTask,
    WatchDrain,
)

if TYPE_CHECKING:
    from sectorfs.client.session.client import Client

STALL_SECONDS = 900.0

wait_option = click.option("--wait", is_flag=True, help="Show progress until it is done.")


@click.command()
@config_option
@wait_option
@json_option
def scrub(config: Path | None, wait: bool, as_json: bool) -> None:
    """Read every copy, check it, and replace the bad ones.

    With --wait, exits 0 unless some data has no good copy left.

    \b
    sector scrub --wait
    """
    kind = AdminTaskKind.SCRUB
    _report(kind, _run_task(config, StartAdminTask(kind), wait), as_json)


@click.command()
@config_option
@click.option("--purge", is_flag=True, help="List the copies in quarantine, ask, and delete them.")
@click.option("--yes", "-y", is_flag=True, help="Purge without asking, as a script must.")
@click.option("--force", is_flag=True, help="Purge even if the database looks wrong or damaged.")
@json_option
def fsck(config: Path | None, purge: bool, yes: bool, force: bool, as_json: bool) -> None:
    """Check the metadata, and compare it with what the slaves hold.

    Exits 0 if they agree. The cluster may be in use meanwhile.

    \b
    sector fsck --json
    sector fsck --purge
    """
    if (force or yes) and not purge:
        raise click.UsageError("--force and --yes go with --purge")
    kind = AdminTaskKind.PURGE if purge else AdminTaskKind.FSCK
    if force:
        kind = AdminTaskKind.FORCED_PURGE
    progress = _run_task(config, StartAdminTask(kind, without_asking=yes), True)
    while progress.needs_consent:
        _ask_to_purge(progress, as_json)
        progress = _run_task(config, StartAdminTask(kind, progress.quarantine), True)
        if progress.needs_consent:
            click.echo("What is in quarantine has changed, so nothing was deleted.", err=True)
    _report(kind, progress, as_json)


def _ask_to_purge(progress: AdminProgress, as_json: bool) -> None:
    click.echo(_describe(progress), err=as_json)
    copies = counted(sum(part.copies for part in progress.quarantine), "copy", "copies")
    size = format_size(sum(part.size for part in progress.quarantine))
    question = (
        "If this is the wrong database, a purge loses the files that it lacks.\n"
        f"Accept this database, and delete {copies} ({size}) for good?"
    )
    with contextlib.suppress(click.Abort):
        if click.confirm(question, err=True):
            return
    raise click.ClickException("nothing was purged: answer y, or in a script add --yes")


@click.command()
@config_option
@click.option("--wait/--no-wait", default=True, help="Show progress until it is done (default).")
@json_option
def rebalance(config: Path | None, wait: bool, as_json: bool) -> None:
    """Move files from the fullest slaves to the emptiest, such as after adding one.

    \b
    sector rebalance --no-wait
    """
    kind = AdminTaskKind.REBALANCE
    _report(kind, _run_task(config, StartAdminTask(kind), wait), as_json)


@click.command()
@config_option
@click.argument("slave", metavar="SLAVE|HOST")
@wait_option
@click.option("--cancel", is_flag=True, help="Put the slave back in use.")
def drain(config: Path | None, slave: str, wait: bool, cancel: bool) -> None:
    """Move all data off a slave, or off all slaves of a host, so that it can be removed.

    \b
    sector drain slave-4 --wait     # exit 0: safe to remove
    sector forget slave-4
    """
    if wait and cancel:
        raise click.UsageError("give --wait or --cancel, not both")

    async def work(client: "Client") -> AdminProgress:
        await client.call(Drain(slave, cancel))
        return await _follow_drain(client, slave) if wait else await client.call(WatchDrain(slave))

    progress = run_with_client(config, work)
    if cancel:
        click.echo(f"{slave} is back in use.")
    elif progress.problems:
        undo = f"It takes no writes until `sector drain {slave} --cancel`."
        raise click.ClickException(f"{progress.problems[0]}. {undo}")
    elif progress.finished:
        click.echo(f"{slave} is safe to remove: stop it, then run `sector forget {slave}`.")
    elif not progress.total:
        click.echo(f"Draining {slave}: waiting for writes under way. --wait follows it.")
    else:
        click.echo(f"Draining {slave}: {format_size(progress.total)} to move. --wait follows it.")
    for note in [] if cancel else progress.notes:
        click.echo(f"Note: {note}.")


@click.command()
@config_option
@click.argument("slave", metavar="SLAVE|HOST")
@click.option("--force", is_flag=True, help="Give up data of which it has the only copy.")
def forget(config: Path | None, slave: str, force: bool) -> None:
    """Take a drained or dead slave or host off the list. A slave may then join with a new disk.

    Files want as many copies as before, unless you also run `sector shrink`.

    \b
    sector forget slave-4
    """

    async def work(client: "Client") -> list[str]:
        await client.call(Forget(slave, force))
        return (await client.call(GetStatus())).warnings

    warnings = run_with_client(config, work)
    click.echo("\n".join([f"{slave} is forgotten.", *(f"Warning: {each}" for each in warnings)]))


@click.command()
@config_option
def shrink(config: Path | None) -> None:
    """Accept that the cluster has only the slaves and hosts that are listed and not draining.

    With fewer than three slaves, files that set no count then want a copy on each. With one, a
    write waits for that disk alone. With one host, all copies may be on it. Slaves that join
    later raise these again.

    \b
    sector shrink
    """
    size = run_with_client(config, lambda client: client.call(Shrink()))
    slaves, hosts = counted(size.slaves, "slave"), counted(size.hosts, "host")
    risk = f" Losing that {'slave' if size.slaves == 1 else 'host'} loses all data."
    click.echo(f"The cluster is now meant to have {slaves} on {hosts}.{risk * (size.hosts == 1)}")


def _run_task(config: Path | None, request: StartAdminTask, wait: bool) -> AdminProgress:
    kind = request.kind

    async def work(client: "Client") -> AdminProgress:
        started = await client.call(request)
        if not wait:
            return AdminProgress(0, 0, False, notes=[f"the {kind} has begun; --wait follows it"])
        in_bytes = kind in (AdminTaskKind.SCRUB, AdminTaskKind.REBALANCE)
        with _open_bar(kind, in_bytes=in_bytes) as bar:
            while not (progress := await client.call(WatchAdminTask(started))).finished:
                bar.total = progress.total
                bar.update(progress.done - bar.n)
        return progress

    return run_with_client(config, work)


def _describe(progress: AdminProgress) -> str:
    rows = [
        (part.slave, part.copies, format_size(part.size), " ".join(part.examples))
        for part in progress.quarantine
    ]
    listing = (
        [table([("IN QUARANTINE ON", "COPIES", "SIZE", "FIRST EXTENTS"), *rows])] if rows else []
    )
    problems = [f"PROBLEM: {problem}" for problem in progress.problems]
    return "\n".join([*listing, *progress.notes, *problems])


def _report(kind: AdminTaskKind, progress: AdminProgress, as_json: bool) -> None:
    if as_json:
        click.echo(json.dumps(msgspec.to_builtins(msgspec.structs.asdict(progress)), indent=2))
    else:
        is_clean = progress.finished and not progress.problems
        click.echo(_describe(progress) + f"\n{kind}: ok" * is_clean)
    if progress.problems:
        raise SystemExit(1)


async def _follow_drain(client: "Client", slave: str) -> AdminProgress:
    import trio

    with _open_bar(f"draining {slave}", in_bytes=True) as bar:
        left, changed_at = -1, 0.0
        while not (progress := await client.call(WatchDrain(slave))).finished:
            if progress.total != left:
                left, changed_at = progress.total, trio.current_time()
            elif trio.current_time() > changed_at + STALL_SECONDS:
                raise SectorError(
                    errno.ETIMEDOUT,
                    f"nothing has left {slave} for {STALL_SECONDS / 60:.0f} minutes: "
                    "see `sector status` and the master's log",
                )
            bar.total = max(bar.total or 0, bar.n + left)
            bar.update(bar.total - left - bar.n)
            await trio.sleep(0.25)
    return progress


def _open_bar(title: str, in_bytes: bool) -> Any:
    from tqdm import tqdm

    unit, divisor = ("B", 1024) if in_bytes else ("", 1000)
    return tqdm(
        desc=title, unit=unit, unit_scale=True, unit_divisor=divisor, leave=False, disable=None
    )
