"""The folder to mount on: what is mounted there, and clearing what a dead mount left."""

import contextlib
import errno
import os
import subprocess
import threading
from pathlib import Path

from sectorfs.base.mounts import MountEntry, mount_table
from sectorfs.errors import SectorError, quoted

PROBE_SECONDS = 10.0
GLANCE_SECONDS = 2.0
READ_AHEAD_KIB = 1024
MAX_SYMLINKS = 40  # as in the kernel


def mount_at(folder: Path) -> MountEntry | None:
    """The topmost mount on `folder`, if that is one of Sector's."""
    top = next((entry for entry in reversed(mount_table()) if entry.point == folder), None)
    return top if top and top.is_sector else None


def device_at(folder: Path) -> str | None:
    """That mount's MAJOR:MINOR."""
    return top.device if (top := mount_at(folder)) else None


def resolved(folder: Path) -> Path:
    """Does not look at a mount that is there, which may never answer."""
    for _ in range(MAX_SYMLINKS):
        place = Path(os.path.normpath(Path(os.path.realpath(folder.parent), folder.name)))
        if device_at(place) or not os.path.islink(place):
            break
        folder = place.parent / os.readlink(place)
    return place


def require_device() -> None:
    if not os.path.exists("/dev/fuse"):
        raise SectorError(
            errno.ENODEV,
            "there is no /dev/fuse: run `modprobe fuse`, or start the container with "
            "--device /dev/fuse --cap-add SYS_ADMIN",
        )
    if not os.access("/dev/fuse", os.R_OK | os.W_OK):
        raise SectorError(
            errno.EACCES,
            "you may not open /dev/fuse: ask an admin to let you, or do without a mount, "
            "with `sector up --no-mount`, `sector put`, `sphere run` and `sector get`",
        )


def prepare(folder: Path, *, clear: bool) -> None:
    """Leaves a folder that can be mounted on, or says why not. Only `clear` takes a dead mount
    away, after which programs could write into the bare folder."""
    require_device()
    if clear:
        clear_if_dead(folder)
    if device_at(folder):
        if clear or _answers(folder, GLANCE_SECONDS):
            raise SectorError(errno.EBUSY, f"{quoted(str(folder))} is already mounted")
        return
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        why = "it is not a folder" if error.errno == errno.EEXIST else error.strerror
        raise SectorError(errno.EINVAL, f"cannot mount on {quoted(str(folder))}: {why}") from error


def clear_if_dead(folder: Path) -> None:
    while (device := device_at(folder)) and not _answers(folder, PROBE_SECONDS):
        _clear(folder, device)


def widen_read_ahead(device: str) -> None:
    """Fewer and larger requests. Only root may, and the mount reads ahead by itself too."""
    with contextlib.suppress(OSError):
        Path("/sys/class/bdi", device, "read_ahead_kb").write_text(str(READ_AHEAD_KIB))


def _answers(folder: Path, seconds: float) -> bool:
    """Asks for something that the kernel does not cache, and a live mount needs no master for."""
    codes = []

    def probe() -> None:
        try:
            os.getxattr(folder, "system.probe")
        except OSError as error:
            codes.append(error.errno)

    thread = threading.Thread(target=probe, daemon=True)
    thread.start()
    thread.join(seconds)
    return bool(codes) and codes[0] not in (errno.ENOTCONN, errno.ECONNABORTED)


def _clear(folder: Path, device: str) -> None:
    # Programs would go on waiting for a mount that is frozen, or whose notifier died with it.
    with contextlib.suppress(OSError):
        Path("/sys/fs/fuse/connections", device.partition(":")[2], "abort").write_text("1")
    command = ["umount", "-cfl"] if os.geteuid() == 0 else ["fusermount3", "-uz"]
    result = subprocess.run([*command, folder], capture_output=True, text=True, errors="replace")
    if result.returncode:
        raise SectorError(
            errno.EBUSY,
            f"cannot clear the dead mount on {quoted(str(folder))}: {result.stderr.strip()}",
        )
