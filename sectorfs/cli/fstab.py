"""`mount.sector`, which mount(8) runs for a line of /etc/fstab."""

import os
import sys
from pathlib import Path

import click

from sectorfs.base.locations import SYSTEM_CONFIG_FOLDER
from sectorfs.cli.mount import mount
from sectorfs.mount.kernel.point import device_at

MOUNT_FAILED = 32  # mount(8)'s status
LOG_FOLDER = Path("/var/log/sector")
OURS = ("config", "log", "wait")
# These are for mount(8) and systemd, or say when to update access times, which no mount does.
NOT_FOR_THE_MOUNT = {
    *("defaults", "auto", "noauto", "nofail", "_netdev", "comment"),
    *("user", "users", "nouser", "owner", "group", "noatime", "nodiratime", "relatime"),
}


def mount_arguments(source: str, folder: str, options: str) -> list[str]:
    """Translates a line of /etc/fstab into the arguments of `sector mount`."""
    settings, passed = {}, []
    if source.endswith(".toml"):  # any other is only a label
        settings["config"] = source
    if os.geteuid() == 0:
        settings.setdefault("config", str(SYSTEM_CONFIG_FOLDER / "client.toml"))
        settings["log"] = str(LOG_FOLDER / "mount.log")
    for option in options.split(","):
        name, _, value = option.partition("=")
        if name == "remount":
            raise click.UsageError("options cannot be changed in place: unmount, then mount again")
        if name in OURS:
            settings[name] = value
        elif name not in NOT_FOR_THE_MOUNT and not name.lower().startswith("x-"):
            passed.append(option)
    flags = [f"--{name}={value}" for name, value in settings.items()]
    return [*flags, "-o", ",".join(passed), "--detach", "--", folder]


def _is_mounted(folder: str) -> bool:
    """`mount -a` can overlook an existing mount, if a folder has the same name as its source."""
    try:
        return bool(device_at(Path(folder)) and os.statvfs(folder))
    except OSError:  # a dead mount, which the new one clears
        return False


@click.command("mount.sector", context_settings={"help_option_names": ["-h", "--help"]})
@click.argument("source")
@click.argument("folder")
@click.option(
    "-o",
    "options",
    default="",
    help="config=FILE, log=FILE, wait=SECONDS, and those of `sector mount -o`.",
)
@click.option("-f", "fake", is_flag=True, help="Read the options, but do not mount.")
@click.option("-t", hidden=True)
@click.option("-n", "-s", "-v", is_flag=True, hidden=True)
def main(source: str, folder: str, options: str, fake: bool, **_: object) -> None:
    """Mount a cluster for mount(8). In /etc/fstab:

    \b
      sector  /sector  fuse.sector  _netdev,nofail  0  0
    """
    arguments = mount_arguments(source, folder, options)
    if fake or _is_mounted(folder):
        return
    try:
        if os.geteuid() == 0:
            LOG_FOLDER.mkdir(0o700, exist_ok=True)
        mount.main(arguments, standalone_mode=False)
    except OSError as error:
        click.echo(f"mount.sector: {error}", err=True)
        sys.exit(MOUNT_FAILED)
