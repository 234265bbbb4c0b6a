"""Following the pages of docs/ on three hosts, each with a real systemd."""

import contextlib
import json
import re
import sys
from pathlib import Path

import pytest

from contrib.testbed import Testbed
from tests.support.hosts import Host, own_cgroup
from tests.support.installing import ROOT, make_environment

NAMES = ("head", "node1", "node2")
PREFIX = "/opt/sector-sphere"
PASSWORD = "correct horse battery\n"
# What the hosts have in place of the pages' network and disks.
STAND_INS = {
    r"10\.1\.0\.0/16": "10.77.0.0/16",
    r"10\.1\.0\.(\d)": r"10.77.\1.1",
    r"LABEL=\w+ (\S+) ext4 (\S+) 0 2": r"tmpfs \1 tmpfs nofail,size=256m 0 0",
    r"mkfs\..*": "",
}


def page(name):
    return (ROOT / "docs" / name).read_text()


def upgrade_steps():
    """The texts of the steps that unmount, stop, install and start, and of the final check."""
    section = page("install.md").partition("## Upgrading")[2]
    return re.split(r"\*\*Step \d|At the end", section)[1:]


def environment_for_hosts(place, wheel):
    """One that works once it is mounted at PREFIX."""
    if not own_cgroup() or "overlay" not in Path("/proc/filesystems").read_text():
        pytest.skip("needs overlayfs, and a cgroup that it may write")
    if sys.base_prefix != "/usr":
        pytest.skip("needs the system's Python")
    make_environment(place, wheel)
    for program in ("sector", "sphere", "mount.sector"):
        path = place / "bin" / program
        path.write_text(path.read_text().replace(str(place), PREFIX))
    return place


@contextlib.contextmanager
def three_hosts(folder, shared):
    with Testbed(len(NAMES)) as bed, contextlib.ExitStack() as stack:
        hosts = {}
        for number, name in enumerate(NAMES, 1):
            hosts[name] = Host(name, folder / name, bed.prefix(number), shared)
            stack.callback(hosts[name].close)
        for host in hosts.values():
            host.wait_until_booted()
        yield hosts
        for host in hosts.values():
            assert "Traceback" not in (journal := host.journal()), journal


def follow(text, hosts, typed=PASSWORD):
    """Runs the blocks that say where they run, but not those of pip, which needs the network."""
    for pattern, stand_in in STAND_INS.items():
        text = re.sub(pattern, stand_in, text)
    blocks = re.findall(r"```sh\n# On (\w+|every host)\n(.*?)```", text, re.DOTALL)
    assert blocks
    printed = ""
    for where, block in blocks:
        for host in hosts.values() if where == "every host" else [hosts[where]]:
            for script in block.splitlines() if " ssh " in block else [block]:
                here, *there = re.split(r" \| ssh (\w+) ", script)
                output = host.run(here, input=typed).stdout
                printed += hosts[there[0]].run(there[1], input=output).stdout if there else output
    return printed


def states(host):
    slaves = json.loads(host.run("sector status --json").stdout)["slaves"]
    return {slave["name"]: slave["state"] for slave in slaves}
