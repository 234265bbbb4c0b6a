"""`sector disk`: the further disks of a host that has joined as a slave."""

import errno
import json
import os
import pwd
import re
import shlex
from pathlib import Path
from typing import TYPE_CHECKING

import click

from sectorfs.base.mounts import mount_of, mount_table
from sectorfs.base.sizes import parse_size
from sectorfs.cli import disk_units
from sectorfs.cli.common import json_option, table
from sectorfs.cli.systemd import run_program
from sectorfs.errors import SectorError, quoted
from sectorfs.protocol.disks import FIRST_DISK, check_disk_name

if TYPE_CHECKING:
    from sectorfs.cli.host_disks import HostDisks

config_dir_option = click.option(
    "--config-dir",
    type=click.Path(path_type=Path, file_okay=False, resolve_path=True),
    help="Where slave.toml is. Default: /etc/sector, or ~/.config/sector.",
)


@click.group()
def disk() -> None:
    """Add, list and remove the disks of this host."""


@disk.command()
@click.argument("path")
@click.option("--name", help="Its slave is called HOST:NAME. Default: the last name in PATH.")
@click.option(
    "--port",
    type=click.IntRange(1024, 65535),
    metavar="PORT",
    help="Default: the first free one from 7300.",
)
@click.option("--capacity", metavar="SIZE", help="The most that it stores. Default: all of it.")
@click.option("--force", is_flag=True, help="Accept a folder that is not a file system of its own.")
@config_dir_option
def add(
    path: str,
    name: str | None,
    port: int | None,
    capacity: str | None,
    force: bool,
    config_dir: Path | None,
) -> None:
    """Put the disk that is mounted on PATH into service, on a host that has joined as a slave.

    It gets a slave of its own, which shares the host's certificate and settings. Under systemd,
    that is the unit sector-slave@NAME, which this starts. The disk must be empty, or hold a store
    that this host had before.

    \b
    sudo sector disk add /srv/disk2
    """
    from sectorfs.base.addresses import split_address
    from sectorfs.cli import disk_checks
    from sectorfs.cli.host_disks import HostDisks
    from sectorfs.slave.volume.label import is_labelled

    if not path:
        raise click.BadParameter("it is empty: give the disk's mount point", param_hint="PATH")
    if capacity is not None:
        _check_capacity(capacity)
    host, data, mounts = HostDisks(config_dir), Path(os.path.realpath(path)), mount_table()
    uses_units = disk_units.uses_units(host.folder)
    os.umask(0o022)
    with host.locked():
        disk_checks.check_folder(data)
        folders = host.folders()
        known = next((each for each, folder in folders.items() if folder == data), None)
        if known == "":
            raise SectorError(
                errno.EBUSY,
                f"{data} is already in service, as the first disk of {host.identity.name}",
            )
        others = {host.slave_of(each): folders[each] for each in folders if each != known}
        if not (known and is_labelled(data)):  # which is refused below, with a better reason
            disk_checks.check_mount(data, others, mounts, force=force)
        stored = disk_checks.disk_stored_in(data, host.identity.cluster, host.identity.name)
        if stored is not None and stored in folders:
            _refuse_twice(host, stored, data, uses_units)
        if uses_units:
            disk_checks.check_reachable_by_unit(data)
        name = _chosen_name(host, data, name, known, stored)
        if known and (port or capacity):
            raise SectorError(
                errno.EEXIST, f"{data} is set up already: change it in {host.config_of(name)}"
            )
        config = host.further()[name] if known else host.new_config(name, data, port, capacity)
        slave = host.slave_of(name)
        if slave in host.states() and not stored:
            raise SectorError(
                errno.EEXIST,
                f"the master lists {slave}, and {data} does not hold its store: mount that disk, "
                f"or if its data is gone for good, run `sector forget {slave}` first",
            )
        _hand_over(host, data, uses_units, has_store=bool(stored))
        if not known:
            host.config_of(name).parent.mkdir(exist_ok=True)
            config.save(host.config_of(name))
    if (mount := mount_of(data, mounts)) and mount.kind in disk_checks.IN_MEMORY:
        click.echo(f"Warning: {data} is in memory, so a reboot loses its copies.", err=True)
    port = split_address(config.listen)[1]
    where = f"as {slave}" + f", on TCP port {port}" * bool(port)
    if uses_units:
        disk_units.start(name, data)
        click.echo(f"{data} is in service {where}. `sector rebalance` moves older data to it.")
    else:
        command = _start_command(host, name, uses_units)
        click.echo(f"{data} is set up {where}. Start on this host:\n  {command}")


def _check_capacity(capacity: str) -> None:
    try:
        if not parse_size(capacity):
            raise ValueError("it must be more than 0")
    except ValueError as error:
        raise click.BadParameter(str(error), param_hint="--capacity") from None


def _start_command(host: "HostDisks", name: str, uses_units: bool) -> str:
    if uses_units:
        return f"systemctl start {disk_units.unit_of(name)}"
    return shlex.join(["sector", "serve", "slave", "--config", str(host.config_of(name))])


def _refuse_twice(host: "HostDisks", name: str, data: Path, uses_units: bool) -> None:
    slave, usual = host.slave_of(name), host.folders()[name]
    if usual == data:
        advice = f"if it is stopped, run `{_start_command(host, name, uses_units)}`"
    else:
        advice = f"its place is {usual}, so mount it there"
    raise SectorError(errno.EBUSY, f"{data} is already in service, as {slave}: {advice}")


def _chosen_name(
    host: "HostDisks", data: Path, given: str | None, known: str | None, stored: str | None
) -> str:
    """`known` is the disk whose config names the folder, and `stored` the one whose store it is."""
    if known and stored:
        raise SectorError(
            errno.EEXIST,
            f"{data} is the place of {host.slave_of(known)}, but holds the store of "
            f"{host.slave_of(stored)}: mount that disk elsewhere",
        )
    if fixed := known or stored:
        if given not in (None, fixed):
            raise SectorError(errno.EEXIST, f"{data} is {host.slave_of(fixed)}: leave --name out")
        given = fixed
    name = re.sub(r"[^\w.-]+", "-", data.name, flags=re.ASCII)[:32] if given is None else given
    try:
        check_disk_name(name)
    except SectorError as error:
        raise SectorError(errno.EINVAL, f"{error}. Choose a name with --name") from None
    for other, folder in host.folders().items():
        # Names that differ only in case would be mixed up, but a store keeps the name that it has.
        if not known and (other == name or (not stored and other.lower() == name.lower())):
            raise SectorError(
                errno.EEXIST,
                f"{host.slave_of(other)} is the disk on {folder}: choose another with --name",
            )
    return name


def _hand_over(host: "HostDisks", data: Path, uses_units: bool, *, has_store: bool) -> None:
    """Gives the folder to the account that runs the host's slaves, and closes it to others."""
    if uses_units:
        account = pwd.getpwnam(disk_units.ACCOUNT)
        uid, gid = account.pw_uid, account.pw_gid
    else:
        credentials = host.first.credentials.stat()
        uid, gid = credentials.st_uid, credentials.st_gid
    if os.geteuid() == 0 and data.stat().st_uid != uid:
        # After a reinstall the account may have another uid. chown does the top folder last.
        deep = ["--recursive"] * has_store
        run_program("chown", *deep, f"+{uid}:+{gid}", str(data), seconds=None)
    if os.geteuid() in (0, data.stat().st_uid):
        data.chmod(0o700)


@disk.command("list")
@json_option
@config_dir_option
def list_disks(as_json: bool, config_dir: Path | None) -> None:
    """Show this host's disks, with their folders, and their states as the master sees them.

    \b
    sudo sector disk list
    """
    from sectorfs.cli.host_disks import HostDisks

    host = HostDisks(config_dir)
    try:
        states, otherwise = host.states(), "unlisted"
    except SectorError as error:
        states, otherwise = {}, "unknown"
        click.echo(f"Warning: {error}", err=True)
    columns = ("slave", "state", "listen", "path")
    rows = [
        (slave := host.slave_of(name), states.get(slave, otherwise), each.listen, str(each.data))
        for name, each in host.configs().items()
    ]
    if as_json:
        click.echo(json.dumps([dict(zip(columns, row, strict=True)) for row in rows], indent=2))
    else:
        click.echo(table([tuple(map(str.upper, columns)), *rows]))


@disk.command()
@click.argument("which", metavar="PATH|NAME")
@config_dir_option
def remove(which: str, config_dir: Path | None) -> None:
    """Take away the config and the unit of a disk whose slave has been forgotten.

    What is on the disk stays there. An admin first runs `sector drain HOST:NAME --wait`, unless
    the disk is dead, and then `sector forget HOST:NAME`.

    \b
    sudo sector disk remove /srv/disk2
    """
    from sectorfs.cli.host_disks import HostDisks
    from sectorfs.slave.volume.store_id import StoreIdFile

    host = HostDisks(config_dir)
    with host.locked():
        name = _disk_meant(host, which)
        slave, data = host.slave_of(name), host.folders()[name]
        if state := host.states().get(slave):
            draining = f"`sector drain {slave} --wait` and " * (state not in ("down", "drained"))
            raise SectorError(
                errno.EBUSY,
                f"the master still lists {slave}, as {state}: have an admin run "
                f"{draining}`sector forget {slave}` first",
            )
        if disk_units.uses_units(host.folder):
            disk_units.remove(name)
        StoreIdFile(host.first.credentials, name).remove()
        host.config_of(name).unlink()
    click.echo(f"{slave} is removed. You may unmount {data}, whose files were left as they are.")


def _disk_meant(host: "HostDisks", which: str) -> str:
    folders = host.folders()
    by_name = {word: name for name in folders for word in (name, host.slave_of(name)) if word}
    by_name |= dict.fromkeys((FIRST_DISK, host.slave_of(FIRST_DISK)), "")
    by_path = {str(folder): name for name, folder in folders.items()}
    name = by_name.get(which, by_path.get(os.path.realpath(which)) if which else None)
    if name is None:
        raise SectorError(
            errno.ENOENT, f"this host has no disk {quoted(which[:200])}: see `sector disk list`"
        )
    if not name:
        raise SectorError(
            errno.EINVAL,
            f"the first disk keeps its config, which the others share: drain and forget "
            f"{host.slave_of(FIRST_DISK)}, then run `systemctl disable --now sector-slave`",
        )
    return name
