"""Where `sector status` gets its report: from the master or, without credentials, from a mount.

On a trusted host only root may read the credentials, since they can act as any user.
"""

import errno
import os
import subprocess
from pathlib import Path
from subprocess import DEVNULL, PIPE
from typing import cast

from sectorfs.base.mounts import mount_table
from sectorfs.cli.common import lacks_credentials, load_client_config, run_with_client
from sectorfs.errors import SectorError, Unreachable
from sectorfs.protocol.services import STATUS_FILE, MountedStatus, StatusReport
from sectorfs.wire.framing import unpack

ANSWER_SECONDS = 10.0


def get_report(given: Path | None) -> StatusReport:
    try:
        config = load_client_config(given)
    except SectorError:
        if not (given or os.environ.get("SECTOR_CONFIG")) and (report := _of_only_cluster()):
            return report
        raise
    if lacks_credentials(config):
        for mount in sorted(_mounts(), key=lambda mount: mount != config.mount):
            status = _read(mount)
            if status and (mount == config.mount or set(status.masters) & set(config.masters)):
                return _report_in(status, mount)
    from sectorfs.client.session.status import fetch_status

    return run_with_client(given, fetch_status, "The cluster is not mounted here for you")


def _of_only_cluster() -> StatusReport | None:
    """For a host that keeps its config elsewhere. None unless all its mounts are of one cluster."""
    if not (mounts := _mounts()) or not (first := _read(mounts[0])):
        return None
    for other in map(_read, mounts[1:]):
        if not (other and set(other.masters) & set(first.masters)):
            return None
    return _report_in(first, mounts[0])


def _mounts() -> list[Path]:
    """Sector's mounts that are root's or our own. Another user's could say anything."""
    owners = {"user_id=0", f"user_id={os.geteuid()}"}
    topmost = {entry.point: entry for entry in mount_table()}.values()
    return [each.point for each in topmost if each.is_sector and owners & each.options]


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
