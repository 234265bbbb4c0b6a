"""Changing the options of a live mount. The kernel enforces those that can change."""

import contextlib
import errno
import os
from pathlib import Path

from sectorfs.base import linux
from sectorfs.errors import SectorError, quoted
from sectorfs.mount.kernel.point import mount_at
from sectorfs.mount.options import CHOICES

MS_REMOUNT = 0x20
_FLAGS = {"ro": 0x1, "nosuid": 0x2, "nodev": 0x4, "noexec": 0x8, "sync": 0x10}
_FIXED = ("sync", "allow_other")  # the mount's process or connection was set up for these


def remount(folder: Path, given: list[str]) -> None:
    """What `given` does not mention stays as it is, so a remount never drops `nosuid` unasked."""
    where = quoted(str(folder))
    if not (mount := mount_at(folder)):
        raise SectorError(errno.EINVAL, f"cannot remount {where}: Sector is not mounted there")
    before = after = mount.options
    for option in given:
        for choice in CHOICES:
            if option in choice:
                after = after - set(choice) | {option}
    for option in _FIXED:
        if (option in before) != (option in after):
            raise SectorError(
                errno.EINVAL, f"cannot change {option} of {where} in place: unmount it first"
            )
    try:
        linux.mount(folder, MS_REMOUNT | sum(_FLAGS.get(option, 0) for option in after))
    except OSError as error:
        reasons = {errno.EBUSY: "a file is open for writing", errno.EPERM: "only root may"}
        why = reasons.get(error.errno or 0, error.strerror)
        raise SectorError(error.errno or errno.EIO, f"cannot remount {where}: {why}") from error
    if "ro" in after and "ro" not in before:
        _send_changes(folder)


def _send_changes(folder: Path) -> None:
    """The kernel does not tell the mount of a remount, and `fsync` folders may have changes."""
    with contextlib.suppress(PermissionError):  # it is another user's private mount
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        except OSError as error:
            what = f"{quoted(str(folder))} is read-only now, but its last changes were not saved"
            raise SectorError(errno.EIO, f"{what}: {error.strerror}") from error
        finally:
            os.close(descriptor)
