"""Where `sector status` gets its report: from the master or, without credentials, from a mount.

On a trusted host only root may read the credentials, since they can act as any user.
"""

import errno
import os
import subprocess
from pathlib import Path
from subprocess import DEVNULL, PIPE
from typing import cast

from sectorfs.base.config import ClientConfig
from sectorfs.base.locations import IDENTITY_FILE
from sectorfs.base.mounts import mount_table
from sectorfs.cli.common import load_client_config, run_with_client
from sectorfs.errors import SectorError, Unreachable
from sectorfs.protocol.services import STATUS_FILE, MountedStatus, StatusReport
from sectorfs.wire.framing import unpack

ANSWER_SECONDS = 10.0


def get_report(given: Path | None) -> StatusReport:
    try:
        config = load_client_config(given)
    except SectorError:
        # The host may keep its config elsewhere. Two mounts could be of different clusters.
        mounts = [] if given or os.environ.get("SECTOR_CONFIG") else _mounts()
        if len(mounts) == 1 and (status := _read(mounts[0])):
            return _report_in(status, mounts[0])
        raise
    if not lacks_credentials(config):
        from sectorfs.client.session.status import fetch_status

        return run_with_client(given, fetch_status)
    for mount in sorted(_mounts(), key=lambda mount: mount != config.mount):
        status = _read(mount)
        if status and (mount == config.mount or set(status.masters) & set(config.masters)):
            return _report_in(status, mount)
    raise no_credentials(config, "the cluster is not mounted here for you")


def lacks_credentials(config: ClientConfig) -> bool:
    """Whether they are somebody else's."""
    try:
        (config.credentials / IDENTITY_FILE).open("rb").close()
    except OSError as error:
        return isinstance(error, PermissionError)
    return False


def no_credentials(config: ClientConfig, reason: str) -> SectorError:
    return SectorError(
        errno.EACCES,
        f"you may not read the credentials in {config.credentials}, and {reason}: "
        "run this with sudo, or get credentials of your own with `sector login`",
    )


def _mounts() -> list[Path]:
    """Sector's mounts that are root's or our own. Another user's could say anything."""
    owners = {"user_id=0", f"user_id={os.geteuid()}"}
    topmost = {entry.point: entry for entry in mount_table()}.values()
    return [each.point for each in topmost if each.kind == "fuse.sector" and owners & each.options]


def _read(mount: Path) -> MountedStatus | None:
    """None if the mount is dead, or closed to this user.

    Without a master, the kernel waits for the mount's deadline on its way to the file. A process
    cannot end during that wait, so another one reads.
    """
    command = ["cat", "--", str(mount / ".cluster" / STATUS_FILE)]
    reader = subprocess.Popen(command, stdin=DEVNULL, stdout=PIPE, stderr=DEVNULL)
    try:
        packed = reader.communicate(timeout=ANSWER_SECONDS)[0]
    except subprocess.TimeoutExpired:
        reader.kill()
        raise Unreachable(
            f"the mount on {mount} gave no status in {ANSWER_SECONDS:.0f} s. Is the master running?"
        ) from None
    return None if reader.returncode else cast(MountedStatus, unpack(packed, MountedStatus))


def _report_in(status: MountedStatus, mount: Path) -> StatusReport:
    if status.report is None:
        raise SectorError(errno.EIO, f"asking through the mount on {mount}: {status.failure}")
    return status.report
