"""`sector mount`."""

import errno
import math
import os
import urllib.parse
from pathlib import Path

import click

from sectorfs.base.config import ClientConfig
from sectorfs.base.locations import find_client_config
from sectorfs.cli.common import config_option
from sectorfs.cli.processes import Launch, wait_until_ready
from sectorfs.cli.remount import remount
from sectorfs.errors import SectorError
from sectorfs.mount.kernel.point import require_device, resolved
from sectorfs.mount.options import REMOUNT, parse_options

USUAL_WAIT = 10.0


@click.command()
@config_option
@click.argument("folder", metavar="MNT", type=Path)
@click.option(
    "-o",
    "options",
    multiple=True,
    metavar="OPTION,…",
    help="ro, suid, dev, noexec, sync, allow_other, noallow_other, fsname=NAME or remount.",
)
@click.option("--detach", is_flag=True, help="Return once the mount works, and leave it running.")
@click.option(
    "--log",
    type=click.Path(path_type=Path, dir_okay=False),
    metavar="FILE",
    help="Where a detached mount logs. Default: under ~/.local/state/sector.",
)
@click.option(
    "--wait",
    type=click.FloatRange(min=1),
    metavar="SECONDS",
    help=f"How long to wait for a master. Default: {USUAL_WAIT:.0f}, or for good as a service.",
)
def mount(
    config: Path | None,
    folder: Path,
    options: tuple[str, ...],
    detach: bool,
    log: Path | None,
    wait: float | None,
) -> None:
    """Mount a cluster on the folder MNT, until `umount MNT` or `fusermount3 -u MNT`.

    What a dead mount left on MNT is cleared first. With `-o remount`, it changes the options of the
    mount that is there.

    \b
    Example:
      sector mount --config /etc/sector/client.toml /sector --detach
    """
    chosen = parse_options(options)
    folder = resolved(folder)
    if REMOUNT in chosen:
        remount(folder, chosen)
        return
    config = find_client_config(config).absolute()
    settings = ClientConfig.load(config)
    if detach:
        require_device()
        arguments = ["--config", str(config), "--wait", str(wait or USUAL_WAIT), str(folder)]
        arguments += ["-o", ",".join(chosen)]
        log = log or _usual_log(folder)
        wait_until_ready([Launch("the mount", ["sectorfs.cli", "mount", *arguments], log)])
        return

    from sectorfs.base.service import run_daemon

    try:
        from sectorfs.mount.daemon import run_mount
    except ImportError as error:
        raise SectorError(
            errno.ENOSYS, f"cannot mount: {error}. Install libfuse3-dev, then sector-sphere again"
        ) from error
    patience = wait or (math.inf if "NOTIFY_SOCKET" in os.environ else USUAL_WAIT)
    run_daemon(lambda: run_mount(settings, folder, chosen, patience), settings)


def _usual_log(folder: Path) -> Path:
    state = Path(os.environ.get("XDG_STATE_HOME") or Path.home() / ".local/state") / "sector"
    state.mkdir(parents=True, exist_ok=True)
    name = urllib.parse.quote(bytes(folder).replace(b"/", b"-"))
    return state / f"mount{name[-200:]}.log"
