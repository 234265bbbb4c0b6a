"""The disks of this host, as its configs list them."""

import contextlib
import errno
import os
import socket
from pathlib import Path

import trio

from sectorfs.auth.credentials import read_identity
from sectorfs.base.addresses import join_address, split_address
from sectorfs.base.folder_lock import locked_folder
from sectorfs.base.locations import SYSTEM_CONFIG_FOLDER, user_config_folder
from sectorfs.errors import SectorError
from sectorfs.protocol.disks import MAX_DISKS, slave_name
from sectorfs.slave.config import DiskConfig, SlaveConfig
from sectorfs.slave.server.membership import list_slaves

PORTS = range(7300, 7300 + MAX_DISKS)
METRICS_PORTS = range(7400, 7400 + MAX_DISKS)


class HostDisks:
    """Reads slave.toml and disks/*.toml, and makes the config of a new disk."""

    def __init__(self, folder: Path | None) -> None:
        usual = [folder] if folder else [SYSTEM_CONFIG_FOLDER, user_config_folder()]
        found = [each for each in usual if os.path.exists(each / "slave.toml")]
        if not found:
            raise SectorError(
                errno.ENOENT,
                f"there is no slave.toml in {' or '.join(map(str, usual))}: join this host as a "
                "slave first, with `sector token slave NAME` and `sector join`",
            )
        self.folder = found[0]
        self.first = SlaveConfig.load(self.folder / "slave.toml")
        try:
            self.identity = read_identity(self.first.credentials)
        except SectorError as error:
            raise SectorError(errno.EACCES, f"{error}{'; use sudo' * bool(os.geteuid())}") from None

    def config_of(self, disk: str) -> Path:
        return self.folder / "disks" / f"{disk}.toml"

    def slave_of(self, disk: str) -> str:
        return slave_name(self.identity.name, disk)

    def further(self) -> dict[str, DiskConfig]:
        """The disks besides the first, by name."""
        disks = {}
        for path in sorted(self.folder.glob("disks/[!.]*.toml")):
            disks[path.stem] = config = DiskConfig.load(path)
            if config.disk != path.stem:
                raise SectorError(
                    errno.EINVAL,
                    f"{path} is for the disk {config.disk}: move it away, or call it "
                    f"{config.disk}.toml",
                )
        return disks

    def configs(self) -> dict[str, SlaveConfig | DiskConfig]:
        """All of them, by name. The first disk's name is empty."""
        return {"": self.first, **self.further()}

    def folders(self) -> dict[str, Path]:
        return {disk: Path(os.path.realpath(each.data)) for disk, each in self.configs().items()}

    def states(self) -> dict[str, str]:
        """Asks the master for the state of each slave that it lists."""
        return {slave.info.name: slave.state for slave in trio.run(list_slaves, self.first)}

    def locked(self) -> contextlib.AbstractContextManager[None]:
        """Keeps two commands from choosing the same name or port."""
        if not os.access(self.folder, os.W_OK):
            raise SectorError(errno.EACCES, f"you may not write in {self.folder}: use sudo")
        return locked_folder(self.folder)

    def new_config(
        self, disk: str, data: Path, port: int | None, capacity: str | None
    ) -> DiskConfig:
        others = self.configs().values()
        if len(others) > MAX_DISKS:
            raise SectorError(errno.ENOSPC, f"this host has its limit of {len(others)} disks")
        addresses = [address for each in others for address in (each.listen, each.metrics)]
        taken = {split_address(address)[1] for address in addresses if address}
        listen = _address_like(self.first.listen, PORTS, taken, port)
        taken.add(split_address(listen)[1])
        metrics = self.first.metrics and _address_like(self.first.metrics, METRICS_PORTS, taken)
        host_config = self.folder / "slave.toml"
        return DiskConfig(disk, host_config, data, listen, capacity, metrics=metrics)


def _address_like(first: str, usual: range, taken: set[int], given: int | None = None) -> str:
    """The first disk's address with another port, unless it takes any free one."""
    host, port = split_address(first)
    if not port and not given:
        return first
    for port in [given] if given else usual:
        if port not in taken and _is_free(host, port):
            return join_address(host, port)
    busy = f"port {given} is" if given else f"the ports {usual[0]} to {usual[-1]} are"
    raise SectorError(errno.EADDRINUSE, f"{busy} not free on {host}: choose one with --port")


def _is_free(host: str, port: int) -> bool:
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        socket.create_server((host, port), family=family).close()
    except OSError:
        return False
    return True
