"""Hosts that run a real systemd, each in namespaces of its own."""

import contextlib
import os
import subprocess
from pathlib import Path

import psutil

from tests.support.waiting import wait_for

PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
NAMESPACES = ("--mount", "--pid", "--uts", "--ipc", "--cgroup")


def own_cgroup():
    """The folder of this process's group in the unified hierarchy, if one can be made below it."""
    group = Path("/proc/self/cgroup").read_text().partition("0::/")[2].strip()
    for mount in psutil.disk_partitions(all=True):
        if mount.fstype == "cgroup2" and os.access(
            folder := Path(mount.mountpoint, group), os.W_OK
        ):
            return folder
    return None


class Host:
    """`shared` maps folders of this machine to where the host sees them."""

    def __init__(self, name, folder, network, shared):
        self.name = name
        self._cgroup = own_cgroup() / f"sector-{os.urandom(4).hex()}"
        self._cgroup.mkdir()
        folder.mkdir()
        self._process = subprocess.Popen(
            [
                *("sh", "-c", 'echo $$ >"$0/cgroup.procs" && exec "$@"', self._cgroup),
                *(*network, "unshare", *NAMESPACES, "--fork", "--kill-child"),
                *("bash", Path(__file__).with_name("boot.sh"), folder, name),
                *(path for pair in shared.items() for path in pair),
            ],
            stdin=subprocess.DEVNULL,
            start_new_session=True,
        )

    def wait_until_booted(self):
        def booted():
            assert self._process.poll() is None, f"{self.name} did not boot"
            first = psutil.Process(self._process.pid).children()
            if not first or first[0].name() != "systemd":
                return False
            self.pid = first[0].pid
            return not self.run("systemctl is-active systemd-journald", check=False).returncode

        wait_for(booted, f"{self.name} to boot")

    def run(self, script, *, check=True, **options):
        """Runs a shell script there, as root."""
        enter = ["nsenter", f"--target={self.pid}", "--net", *NAMESPACES]
        done = subprocess.run(
            [*enter, "bash", "-euo", "pipefail", "-c", script],
            env={"PATH": PATH, "HOME": "/root", "LANG": "C.UTF-8"},
            text=True,
            capture_output=True,
            timeout=200,
            **options,
        )
        if check and done.returncode:
            raise AssertionError(f"{script}\n{done.stdout}{done.stderr}\n{self.journal()[-6000:]}")
        return done

    def journal(self, *options):
        return self.run(f"journalctl --no-pager {' '.join(options)}", check=False).stdout

    def show(self, unit, name):
        return self.run(f"systemctl show --value -p {name} {unit}").stdout.strip()

    def close(self):
        def is_removed():
            with contextlib.suppress(OSError):
                for group, _, _ in os.walk(self._cgroup, topdown=False):
                    os.rmdir(group)
            return not self._cgroup.exists()

        self._process.kill()  # which kills its systemd, and with that all the rest
        self._process.wait()
        wait_for(is_removed, f"the processes of {self.name} to end")
