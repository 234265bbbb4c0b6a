"""A whole cluster in one folder, run as separate processes on loopback.

The folder holds `cluster.toml` (its shape), `client.toml`, and for each service a config in
`config/`, credentials in `keys/`, a pid in `run/` and a log in `log/`. Keys that an admin adds to
a config are kept.
"""

import contextlib
import errno
import math
import os
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import msgspec
import tomli_w

from sectorfs.base.atomic import write_atomically
from sectorfs.base.config import TomlFile, read_toml
from sectorfs.base.folder_lock import locked_folder
from sectorfs.cli import processes
from sectorfs.cli.ports import LOOPBACK, Ports
from sectorfs.errors import SectorError
from sectorfs.mount.kernel import point
from sectorfs.wire.identity import Role

MODULES = {
    "security": "sectorfs.securityd",
    "master": "sectorfs.master",
    "slave": "sectorfs.slave",
    "spe": "sphered.spe",
    "sphered": "sphered",
}
# Those that write stop first, while what they write to still answers. The master writes its backup.
STOP_ORDER = (("mount", "sphered"), ("spe", "master"), ("slave", "security"))


class ClusterShape(TomlFile, frozen=True, omit_defaults=False):
    """The keys of cluster.toml: what `sector up` was asked for, and the ports that it chose."""

    slaves: int = 3
    sites: int = 1
    slave_capacity: int = 0  # 0 is the disk's own
    mount: str = ""
    master_port: int = 0
    security_port: int = 0


def kind_of(service: str) -> str:
    return service.partition("-")[0]


class LocalCluster:
    """Configures, starts and stops the services of the cluster in one folder."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder.absolute()
        self.client_config = self.folder / "client.toml"
        self.recovery_key = self.folder / "recovery.key"
        self._shape_file = self.folder / "cluster.toml"
        self._ports = Ports()
        self.shape = ClusterShape.load(self._shape_file) if self.exists() else ClusterShape()

    def exists(self) -> bool:
        return self._shape_file.exists()

    def services(self) -> list[str]:
        """The names of all services but the mount."""
        numbers = range(1, self.shape.slaves + 1)
        nodes = [f"{kind}-{number}" for kind in ("slave", "spe") for number in numbers]
        return ["security", "master", *nodes, "sphered"]

    def config_file(self, service: str) -> Path:
        return self.folder / "config" / f"{service}.toml"

    def credentials(self, service: str) -> Path:
        return self.folder / "keys" / service

    def pid_file(self, service: str) -> Path:
        return self.folder / "run" / f"{service}.pid"

    def log_file(self, service: str) -> Path:
        return self.folder / "log" / f"{service}.log"

    def is_running(self, service: str) -> bool:
        return processes.running_pid(self.pid_file(service)) is not None

    def host_of(self, service: str) -> str:
        return LOOPBACK

    def location_of(self, slave: int) -> str:
        rack, site = divmod(slave - 1, self.shape.sites)
        return f"/site-{site + 1}/rack-{rack + 1}"

    def locked(self) -> contextlib.AbstractContextManager[None]:
        """Keeps one `up` or `down` from overlapping another."""
        self.folder.mkdir(parents=True, exist_ok=True)
        return locked_folder(self.folder)

    def configure(self, **changes: Any) -> None:
        """Makes the cluster, or brings its files up to date with changes to its shape."""
        from sectorfs.securityd import ca

        before = ClusterShape.load(self._shape_file) if self.exists() else None
        self.shape = msgspec.structs.replace(before or ClusterShape(), **changes)
        if before and self.shape.slaves < before.slaves:
            raise SectorError(
                errno.EINVAL,
                f"the cluster in {self.folder} has {before.slaves} slaves, which may hold data: "
                "leave --slaves out, or use another --dir",
            )
        for name, mode in (("config", 0o755), ("run", 0o755), ("log", 0o700), ("keys", 0o700)):
            (self.folder / name).mkdir(mode, parents=True, exist_ok=True)
        (self.folder / "master").mkdir(0o700, exist_ok=True)
        if not any(map(self.is_running, self.services())):
            self._choose_ports()
        self.shape.save(self._shape_file)

        authority = self.folder / "security"
        if recovery_key := ca.create_cluster(authority):
            write_atomically(self.recovery_key, f"{recovery_key}\n".encode(), 0o600)
        for service in [*self.services(), "admin"]:
            role = Role(kind_of(service))
            ca.issue_credentials(authority, role, service, self.credentials(service))
            self._write_config(service)
        self._write_topology(afresh=not before or before.sites != self.shape.sites)

    def start(self, services: Iterable[str]) -> list[str]:
        """Starts those that are not running, and returns their names once all are ready."""
        self._check_master()
        launches = []
        try:
            for service in services:
                if not self.is_running(service):
                    launches.append(self.launch(service))
            processes.wait_until_ready(launches)
        except processes.Blocked as blocked:  # it stays, to tell `sector status` why
            self.stop([launch.name for launch in launches if launch.name != blocked.service])
            raise
        except BaseException:
            self.stop([launch.name for launch in launches])
            raise
        return [launch.name for launch in launches]

    def launch(self, service: str) -> processes.Launch:
        if service == "mount":
            config = str(self.client_config)
            arguments = ["sectorfs.cli", "mount", "--config", config, self.shape.mount]
        else:
            arguments = [MODULES[kind_of(service)], str(self.config_file(service))]
        return processes.Launch(service, arguments, self.log_file(service), self.pid_file(service))

    def stop(self, services: Iterable[str] | None = None) -> None:
        services = [*self.services(), "mount"] if services is None else list(services)
        for kinds in STOP_ORDER:
            processes.stop(self.pid_file(name) for name in services if kind_of(name) in kinds)
        if "mount" in services and self.shape.mount:
            point.clear_if_dead(point.resolved(Path(self.shape.mount)))

    def _check_master(self) -> None:
        """Raises if the running master has a damaged database: others would wait for it in vain."""
        from sectorfs.master.config import MasterConfig
        from sectorfs.master.meta.store.damage import DamageReport

        if self.is_running("master"):
            database = MasterConfig.load(self.config_file("master")).database
            if report := DamageReport(Path(database)).read():
                raise processes.Blocked("master", report)

    def _choose_ports(self) -> None:
        master, security = self._ports.choose(self.shape.master_port, self.shape.security_port)
        self.shape = msgspec.structs.replace(self.shape, master_port=master, security_port=security)

    def _write_config(self, service: str) -> None:
        path = self.client_config if service == "admin" else self.config_file(service)
        kept = read_toml(path) if path.exists() else {}
        slots = math.ceil(len(os.sched_getaffinity(0)) / self.shape.slaves)
        database = str(self.folder / "master" / "metadata.db")
        defaults: dict[str, dict[str, Any]] = {
            "master": {"database": database, "repair_grace": 5, "session_timeout": 10},
            "slave": {"failure_domain": service},  # each stands for a host of its own
            "spe": {"slots": slots},
        }
        settings = {**defaults.get(kind_of(service), {}), **kept, **self.settings_of(service)}
        given = {key: value for key, value in settings.items() if value is not None}
        write_atomically(path, tomli_w.dumps(given).encode())

    def settings_of(self, service: str) -> dict[str, Any]:
        """The keys of a config that follow from the shape. None leaves a key out."""
        master = f"{self.host_of('master')}:{self.shape.master_port}"
        security = f"{self.host_of('security')}:{self.shape.security_port}"
        keys = {"credentials": str(self.credentials(service))}
        member = {**keys, "masters": [master], "security": security}
        data = str(self.folder / service)
        node = {**member, "data": data, "listen": f"{self.host_of(service)}:0"}
        match kind_of(service):
            case "security":
                return {**keys, "masters": [master], "data": data, "listen": security}
            case "master":
                return {
                    **keys,
                    "listen": master,
                    "security": security,
                    "topology": str(self.folder / "topology"),
                    "root_owner": f"{os.geteuid()}:{os.getegid()}",
                }
            case "slave":
                return {**node, "capacity": self.shape.slave_capacity or None}
            case "spe":
                return {**node, "slave": service.replace("spe", "slave")}
            case "sphered":
                return {**member, "mount_points": [self.shape.mount] if self.shape.mount else []}
        return {**member, "mount": self.shape.mount or None}

    def _write_topology(self, *, afresh: bool) -> None:
        path = self.folder / "topology"
        text = f"{LOOPBACK} /site-1/clients\n"
        if path.exists() and not afresh:
            text = path.read_text("utf-8-sig", "surrogateescape")  # as an admin's editor saved it
        listed = re.findall(r"""^[ \t"']*([\w.-]+)""", text.lower(), re.MULTILINE)
        for number in range(1, self.shape.slaves + 1):
            if f"slave-{number}" not in listed:
                text = f"{text.rstrip()}\nslave-{number} {self.location_of(number)}\n"
        write_atomically(path, text.encode(errors="surrogateescape"))
