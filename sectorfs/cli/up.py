"""`sector up` and `sector down`: a cluster on one machine."""

import contextlib
import os
import shlex
import signal
from pathlib import Path

import click

from sectorfs.base.locations import default_local_folder
from sectorfs.cli.common import SizeParameter
from sectorfs.cli.local_cluster import LocalCluster
from sectorfs.mount.kernel.point import require_device

STOP_SIGNALS = {signal.SIGINT, signal.SIGTERM, signal.SIGHUP}

folder_option = click.option(
    "--dir",
    "folder",
    type=click.Path(path_type=Path, file_okay=False),
    default=default_local_folder,
    help="Holds the cluster's data. Default: /var/lib/sector-local for root, else "
    "~/.local/share/sector-local.",
)


@click.command()
@folder_option
@click.option("--mount", metavar="MNT", help="Default: /sector for root, else ~/sector.")
@click.option("--slaves", type=click.IntRange(1, 64), help="Default: 3.")
@click.option(
    "--sites", type=click.IntRange(1, 64), help="Spread the slaves over these. Default: 1."
)
@click.option(
    "--slave-capacity", type=SizeParameter(), help="The most that each slave stores, such as 50M."
)
@click.option("--no-mount", is_flag=True, help="Start the services only.")
@click.option("--detach", is_flag=True, help="Return once the cluster works, and leave it running.")
def up(folder: Path, mount: str | None, no_mount: bool, detach: bool, **shape: int | None) -> None:
    """Start a cluster on this machine, and mount it.

    Run again, it starts whatever is not running, with the data and the earlier options kept.

    \b
    Example:
      sector up --dir ~/cluster --mount ~/sector --detach
    """
    cluster = LocalCluster(folder)
    mount = os.path.abspath(mount or cluster.shape.mount or _default_mount())
    _check_folders(cluster, Path(mount))
    if not (no_mount or cluster.is_running("mount")):
        require_device()
    changes = {key: value for key, value in shape.items() if value is not None}
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with cluster.locked():
        cluster.configure(mount=mount, **changes)
        if not no_mount:
            with contextlib.suppress(FileExistsError):  # a dead mount too, which the new one clears
                os.makedirs(mount)
        started = cluster.start(cluster.services() + ([] if no_mount else ["mount"]))
    if not detach:
        signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
    click.echo(f"Started {', '.join(started)}." if started else "Everything is running already.")
    click.echo(_welcome(cluster, mounted=not no_mount, detached=detach))
    if not detach:
        signal.sigwait(STOP_SIGNALS)
        _stop(cluster)


@click.command()
@folder_option
def down(folder: Path) -> None:
    """Unmount and stop the cluster that `sector up` started. Its data is kept.

    \b
    sector down --dir ~/cluster
    """
    cluster = LocalCluster(folder)
    if not cluster.exists():
        raise click.ClickException(f"there is no cluster in {cluster.folder}: check --dir")
    _stop(cluster)


def _stop(cluster: LocalCluster) -> None:
    with cluster.locked():
        cluster.stop()
    click.echo(f"Stopped. The data stays in {cluster.folder}.")


def _default_mount() -> Path:
    return Path("/sector") if os.geteuid() == 0 else Path.home() / "sector"


def _check_folders(cluster: LocalCluster, mount: Path) -> None:
    if cluster.folder.is_relative_to(mount):
        raise click.UsageError(f"--dir may not lie within the mount point {mount}")
    if cluster.is_running("mount") and str(mount) != cluster.shape.mount:
        raise click.UsageError(
            f"the cluster is mounted on {cluster.shape.mount}: run `sector down` first, "
            "or add a mount with `sector mount`"
        )


def _welcome(cluster: LocalCluster, *, mounted: bool, detached: bool) -> str:
    mount = shlex.quote(cluster.shape.mount)
    usual = cluster.folder == default_local_folder()
    lines = [f"Sector is mounted on {mount}." if mounted else "Sector is running.", ""]
    if not usual:
        lines.append(f"  export SECTOR_CONFIG={shlex.quote(str(cluster.client_config))}")
    lines.append("  sector status")
    spec = """printf '%s\\n' 'input = "numbers"' 'output = "sevens"' 'command = "grep -c 7"'"""
    lines += ["", "A first job to try:", ""]
    if mounted:
        lines += [
            f"  mkdir {mount}/numbers && seq 100000 | split -l 25000 - {mount}/numbers/",
            f"  {spec} > {mount}/.jobs/sevens.toml",
            f"  sphere wait {mount}/.jobs/sevens.toml && head {mount}/sevens/*",
        ]
    else:
        lines += [
            "  mkdir numbers && seq 100000 | split -l 25000 - numbers/ && sector put numbers /",
            f"  {spec} > sevens.toml",
            "  sphere run sevens.toml && sector get /sevens . && head sevens/*",
        ]
    down = "sector down" if usual else f"sector down --dir {shlex.quote(str(cluster.folder))}"
    return "\n".join([*lines, "", f"To stop it: {down if detached else 'Ctrl-C'}"])
