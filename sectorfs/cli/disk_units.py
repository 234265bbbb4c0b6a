"""The instances of sector-slave@.service, one for each further disk of a host."""

import contextlib
import errno
import re
import subprocess
from pathlib import Path

from sectorfs.base.atomic import write_atomically
from sectorfs.base.locations import SYSTEM_CONFIG_FOLDER
from sectorfs.cli.systemd import UNITS, is_systemd_running, run_program
from sectorfs.errors import SectorError

ACCOUNT = "sector-slave"
DROP_INS = Path("/etc/systemd/system")


def uses_units(configs: Path) -> bool:
    if configs != SYSTEM_CONFIG_FOLDER or not (UNITS / "sector-slave.service").exists():
        return False
    if not (UNITS / "sector-slave@.service").exists():
        raise SectorError(errno.ENOENT, "the units are of an older release: run `sector install`")
    return is_systemd_running()


def unit_of(disk: str) -> str:
    return f"sector-slave@{disk}"


def start(disk: str, data: Path) -> None:
    """Starts it now and at each boot, and returns once a master has registered it."""
    unit, drop_in = unit_of(disk), _drop_in(disk)
    folder = re.sub(r'["\\]', r"\\\g<0>", str(data)).replace("%", "%%")
    drop_in.parent.mkdir(parents=True, exist_ok=True)
    write_atomically(drop_in, f'[Unit]\nRequiresMountsFor="{folder}"\n'.encode())
    run_program("systemctl", "enable", unit)  # which also has systemd read the drop-in
    try:
        run_program("systemctl", "restart", unit)
    except (SectorError, subprocess.TimeoutExpired) as error:
        said = run_program("systemctl", "show", "--value", "-p", "StatusText", unit).strip()
        raise SectorError(
            errno.EIO,
            f"{unit} is set up, but has not started: {said or f'see `journalctl -u {unit}`'}. "
            f"Start it once that is mended, or run `sector disk remove {disk}`",
        ) from error


def remove(disk: str) -> None:
    unit, drop_in = unit_of(disk), _drop_in(disk)
    run_program("systemctl", "disable", "--now", unit)
    drop_in.unlink(missing_ok=True)
    with contextlib.suppress(OSError):  # it may hold the admin's own settings
        drop_in.parent.rmdir()
    with contextlib.suppress(SectorError):  # it had not failed
        run_program("systemctl", "reset-failed", unit)
    run_program("systemctl", "daemon-reload")


def _drop_in(disk: str) -> Path:
    return DROP_INS / f"{unit_of(disk)}.service.d/disk.conf"
