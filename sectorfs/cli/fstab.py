"""`mount.sector`, which mount(8) runs for a line of /etc/fstab."""

import os
import sys
from pathlib import Path

import click

from sectorfs.base.locations import SYSTEM_CONFIG_FOLDER
from sectorfs.cli.mount import mount
from sectorfs.mount.kernel.point import device_at
from sectorfs.mount.options import REMOUNT, source_option

MOUNT_FAILED = 32  # mount(8)'s status
LOG_FOLDER = Path("/var/log/sector")
OURS = ("config", "log", "wait")
# mount(8) keeps `suid` and `dev` to itself, as it takes them for the default.
SPELLINGS = {"allow_suid": "suid", "allow_dev": "dev"}
# These are for mount(8) and systemd, or say when to update access times, which no mount does.
NOT_FOR_THE_MOUNT = {
    *("defaults", "auto", "noauto", "nofail", "_netdev", "comment"),
    *("user", "users", "nouser", "owner", "group", "noatime", "nodiratime", "relatime"),
    *("user_id", "group_id", "default_permissions", "seclabel"),  # a remount repeats these
}


def mount_arguments(source: str, folder: str, options: str) -> list[str]:
    """Translates a line of /etc/fstab into the arguments of `sector mount`."""
    # mount(8) turns the source `sector` into `/sector`, if that is a path from where it runs.
    label = Path(source).name if source == folder else source
    settings, passed = {}, [source_option(label)]
    if source.endswith(".toml"):  # any other is only the mount's name
        settings["config"] = source
    if os.geteuid() == 0:
        settings.setdefault("config", str(SYSTEM_CONFIG_FOLDER / "client.toml"))
        settings["log"] = str(LOG_FOLDER / "mount.log")
    for option in options.split(","):
        name, _, value = option.partition("=")
        if name in OURS:
            settings[name] = value
        elif option in SPELLINGS:
            passed.insert(0, SPELLINGS[option])  # so that a `nosuid` wins, as `user` implies one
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
    help="config=FILE, log=FILE, wait=SECONDS, allow_suid, allow_dev, "
    "and those of `sector mount -o`.",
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
    if fake or (REMOUNT not in options.split(",") and _is_mounted(folder)):
        return
    try:
        if os.geteuid() == 0:
            LOG_FOLDER.mkdir(0o700, exist_ok=True)
        mount.main(arguments, standalone_mode=False)
    except OSError as error:
        click.echo(f"mount.sector: {error}", err=True)
        sys.exit(MOUNT_FAILED)
