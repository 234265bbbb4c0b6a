"""MooseFS from Debian's packages, as a peer: a master, three chunkservers and a mount."""

import contextlib
import shutil
import socket
import subprocess
import tempfile
from pathlib import Path
from typing import Self

import psutil

from contrib.testbed import Link, Testbed
from tests.support.waiting import wait_for

EMPTY_METADATA = "MFSM NEW"
MASTER_PORT = 9421
FIRST_PORT = 9422


class MooseFS:
    """It refuses loopback addresses, so it runs in a namespace. With `apart`, each chunkserver
    has its own. With `to_master`, the master is across that link."""

    def __init__(self, *, apart: bool, chunk_fsync: bool, to_master: Link | None = None) -> None:
        self.home = Path(tempfile.mkdtemp(prefix="moosefs-"))
        self.mount = self.home / "mount"
        self._sites = [2, 3, 4] if apart else [1, 1, 1]
        self._master_site = max(self._sites) + 1 if to_master else 1
        self._bed = Testbed(max(*self._sites, self._master_site), to_master)
        self._master_host = self._bed.address(self._master_site)
        self._chunk_fsync = chunk_fsync
        self._daemons: dict[str, subprocess.Popen[bytes]] = {}

    def __enter__(self) -> Self:
        with contextlib.ExitStack() as undo:
            undo.callback(shutil.rmtree, self.home)
            undo.enter_context(self._bed)
            undo.callback(self._stop)
            self._start_master()
            for number, site in enumerate(self._sites):
                self._start_chunkserver(number, site)
            self.mount.mkdir()
            self.remount()
            self._ask("mfssetgoal", 2, self.mount)
            self._ask("mfssettrashtime", 0, self.mount)
            wait_for(self._keeps_two_copies, "MooseFS's chunkservers")
            self._undo = undo.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self._undo.close()

    def _stop(self) -> None:
        self._unmount()
        for daemon in self._daemons.values():
            daemon.kill()
            daemon.wait()

    def processes(self) -> list[tuple[str, psutil.Process]]:
        daemons = list(self._daemons.items())  # another thread may be remounting
        return [(name, psutil.Process(daemon.pid)) for name, daemon in daemons]

    def remount(self) -> None:
        self._unmount()
        self._start("mount", 1, "mfsmount", "-f", self.mount, "-H", self._master_host)
        wait_for(self.mount.is_mount, "MooseFS's mount")

    def _ask(self, *command: object) -> str:
        words = [*self._bed.prefix(1), *map(str, command)]
        return subprocess.run(words, check=True, capture_output=True, text=True).stdout

    def _unmount(self) -> None:
        if mount := self._daemons.pop("mount", None):
            subprocess.run(["umount", "--lazy", self.mount], check=False)
            mount.kill()
            mount.wait()

    def _keeps_two_copies(self) -> bool:
        probe = self.mount / "probe"
        probe.write_text("probe")
        copies = self._ask("mfsfileinfo", probe)
        probe.unlink()
        return "copy 2" in copies

    def _start_master(self) -> None:
        data = self.home / "master"
        data.mkdir()
        (data / "metadata.mfs").write_text(EMPTY_METADATA)
        (data / "exports").write_text("* / rw,alldirs,admin,maproot=0:0\n")
        self._start_server(
            "master", self._master_site, "mfsmaster", EXPORTS_FILENAME=data / "exports"
        )
        wait_for(self._master_listens, "MooseFS's master")

    def _master_listens(self) -> bool:
        if self._daemons["master"].poll() is not None:
            raise SystemExit((self.home / "master.log").read_text())
        with self._bed.inside(1), socket.socket() as probe:
            return not probe.connect_ex((self._master_host, MASTER_PORT))

    def _start_chunkserver(self, number: int, site: int) -> None:
        data = self.home / f"slave-{number}"
        (data / "chunks").mkdir(parents=True)
        (data / "disks").write_text(f"{data / 'chunks'}\n")
        self._start_server(
            data.name,
            site,
            "mfschunkserver",
            HDD_CONF_FILENAME=data / "disks",
            HDD_FSYNC_BEFORE_CLOSE=int(self._chunk_fsync),
            MASTER_HOST=self._master_host,
            CSSERV_LISTEN_PORT=FIRST_PORT + number,
        )

    def _start_server(self, name: str, site: int, program: str, **settings: object) -> None:
        data = self.home / name
        settings |= {"WORKING_USER": "root", "WORKING_GROUP": "root", "DATA_PATH": data}
        (data / "config").write_text("".join(f"{k} = {v}\n" for k, v in settings.items()))
        self._start(name, site, program, "-f", "-c", data / "config")

    def _start(self, name: str, site: int, *command: object) -> None:
        with (self.home / f"{name}.log").open("ab") as log:
            words = [*self._bed.prefix(site), *map(str, command)]
            self._daemons[name] = subprocess.Popen(words, stdout=log, stderr=log)
