"""What a service manager sees of a daemon."""

import os
import select
import signal
import socket
import subprocess
import sys

import pytest

PRELUDE = """
import logging, time, trio
from sectorfs.errors import SectorError
from sectorfs.base.service import notify_ready, run_daemon
async def main():
    {}
run_daemon(main)
"""


@pytest.fixture
def start(tmp_path):
    started = []
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as notices:
        notices.bind("")
        notices.settimeout(60)

        def start(body, **environment):
            with (tmp_path / "log").open("w") as log:
                stream = os.fstat(log.fileno())
                environment |= {
                    "NOTIFY_SOCKET": "@" + notices.getsockname()[1:].decode(),
                    "JOURNAL_STREAM": f"{stream.st_dev}:{stream.st_ino}",
                }
                command = [sys.executable, "-c", PRELUDE.format(body)]
                started.append(subprocess.Popen(command, stderr=log, env=environment, cwd=tmp_path))
            return started[-1], notices

        yield start
    for process in started:
        process.kill()
        process.wait()


def test_the_watchdog_starves_when_the_loop_is_stuck_and_the_log_says_where(start, tmp_path):
    body = "await trio.sleep(0.2); notify_ready(); time.sleep(600)"
    daemon, notices = start(body, WATCHDOG_USEC="40000")
    assert set(iter(lambda: notices.recv(99), b"READY=1")) == {b"WATCHDOG=1"}
    assert not select.select([notices], [], [], 0.2)[0]
    daemon.send_signal(signal.SIGABRT)
    daemon.wait()
    assert "line 6 in main" in (tmp_path / "log").read_text()


def test_each_line_has_a_priority_that_a_message_cannot_forge(start, tmp_path):
    daemon, _ = start(r"logging.getLogger('a').warning('one\n<0>two')")
    assert daemon.wait() == 0
    assert (tmp_path / "log").read_text() == "<4>a: one\n<4>  <0>two\n"


@pytest.mark.parametrize(
    ("body", "environment", "status", "said"),
    [
        ("raise SectorError(5, 'no disk')", {}, 1, "no disk"),
        ("1 / 0", {}, 70, "ZeroDivisionError"),
        ("pass", {"SECTOR_LOG": "loud"}, 78, "write one of debug"),
    ],
)
def test_the_exit_status_tells_a_refusal_from_a_bug(
    start, tmp_path, body, environment, status, said
):
    daemon, _ = start(body, **environment)
    assert daemon.wait() == status
    log = (tmp_path / "log").read_text()
    assert said in log and ("Traceback" in log) == (status == 70)
