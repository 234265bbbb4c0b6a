"""Starting services in the background, waiting until they are ready, and stopping them."""

import contextlib
import errno
import fcntl
import os
import select
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Iterable
from pathlib import Path
from typing import IO

from sectorfs.errors import SectorError

START_SECONDS = 120.0
STOP_SECONDS = 30.0
LOG_TAIL_BYTES = 2000


class Blocked(SectorError):
    """A service that runs, but cannot work until an admin acts."""

    def __init__(self, service: str, why: str) -> None:
        super().__init__(errno.EIO, f"{service} is not serving: {why}")
        self.service = service


class Launch:
    """A Python module started in its own session, which reports readiness as it would to systemd.

    With `pid_file`, the process inherits a lock on that file. The lock, not the number, says
    whether it runs, so a reused pid is never taken for the service.
    """

    def __init__(
        self, name: str, arguments: list[str], log: Path, pid_file: Path | None = None
    ) -> None:
        self.name = name
        self._log = log
        self._notices = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)
        self._notices.bind("")  # the kernel picks an abstract name
        notify_socket = "@" + self._notices.getsockname()[1:].decode()
        with contextlib.ExitStack() as files:
            output = files.enter_context(open(log, "ab", opener=_private))
            self._log_start = output.tell()
            pid_lock = files.enter_context(_lock_pid_file(pid_file)) if pid_file else None
            self.process = subprocess.Popen(
                [sys.executable, "-P", "-m", *arguments],
                stdin=pid_lock or subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                env={**os.environ, "NOTIFY_SOCKET": notify_socket},
                cwd="/",
                start_new_session=True,
            )
            if pid_file:
                pid_file.write_text(f"{self.process.pid}\n")

    def is_ready(self) -> bool:
        while select.select([self._notices], [], [], 0)[0]:
            lines = self._notices.recv(1 << 16).decode().split("\n")
            notice = dict(line.partition("=")[::2] for line in lines)
            if "READY" in notice:
                self._notices.close()
                if "ERRNO" in notice:
                    raise Blocked(self.name, notice["STATUS"])
                return True
        if self.process.poll() is not None:
            raise self.failure("failed to start")
        return False

    def failure(self, what: str) -> SectorError:
        with self._log.open("rb") as log:
            log.seek(max(self._log_start, self._log.stat().st_size - LOG_TAIL_BYTES))
            tail = log.read().decode(errors="replace").strip()
        return SectorError(errno.EIO, f"{self.name} {what}. Its log, {self._log}, ends:\n{tail}")


def wait_until_ready(launches: Iterable[Launch]) -> None:
    waiting = list(launches)
    deadline = time.monotonic() + START_SECONDS
    while waiting := [launch for launch in waiting if not launch.is_ready()]:
        if time.monotonic() > deadline:
            raise waiting[0].failure(f"was not ready in {START_SECONDS:.0f} s")
        time.sleep(0.02)


def running_pid(pid_file: Path) -> int | None:
    try:
        with pid_file.open() as file:
            try:
                fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
            except BlockingIOError:
                return int(file.read() or 0) or None
    except FileNotFoundError:
        pass
    return None


def stop(pid_files: Iterable[Path]) -> None:
    """Asks the services to stop, and kills those that do not."""
    pid_files = list(pid_files)
    for signals in ((signal.SIGTERM, signal.SIGCONT), (signal.SIGKILL,)):
        for pid in filter(None, map(running_pid, pid_files)):
            with contextlib.suppress(ProcessLookupError):
                for number in signals:
                    os.kill(pid, number)
        deadline = time.monotonic() + STOP_SECONDS
        while any(map(running_pid, pid_files)) and time.monotonic() < deadline:
            time.sleep(0.02)
    for pid_file in pid_files:
        pid_file.unlink(missing_ok=True)


def _lock_pid_file(path: Path) -> IO[bytes]:
    # A new file, since a dying process may still hold the old one's lock.
    path.unlink(missing_ok=True)
    path.touch()
    file = path.open("rb")
    fcntl.flock(file, fcntl.LOCK_EX)
    return file


def _private(path: str, flags: int) -> int:
    return os.open(path, flags, 0o600)
