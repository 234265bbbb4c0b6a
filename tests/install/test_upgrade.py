"""A cluster of 0.1.0, installed by its own guide and then upgraded by that of docs/install.md."""

import json
import re

import pytest

from tests.support.guides import (
    NAMES,
    PREFIX,
    environment_for_hosts,
    follow,
    page,
    states,
    three_hosts,
    upgrade_steps,
)
from tests.support.installing import build_wheel_at, file_at
from tests.support.waiting import wait_for

pytestmark = [pytest.mark.needs_root, pytest.mark.timeout(600)]

RELEASE = "75a6c124899fa8e4d342241e868072efe4fdfda7"
NEW = "/opt/new-release"
SUMS = "cd /sector; cksum hello.txt large loud/*"


def test_a_running_cluster_is_upgraded_and_then_takes_a_second_disk(environment, tmp_path):
    if not (old_page := file_at(RELEASE, "docs/install.md")):
        pytest.skip(f"needs commit {RELEASE[:7]} in git's history: run `git fetch --unshallow`")
    old = environment_for_hosts(tmp_path / "old", build_wheel_at(RELEASE, tmp_path))
    install = page("install.md")
    unmount, stop, put_in, starting, checking = upgrade_steps()

    with three_hosts(tmp_path, {old: PREFIX, environment: NEW}) as hosts:
        head, node1, node2 = hosts.values()
        follow(old_page.partition("## Upgrading")[0], hosts)
        head.run("head -c 3M /dev/urandom >/sector/large")
        sums = node1.run(SUMS).stdout

        # node2 is overlooked at first, and runs the old release beside the new one.
        early = {"head": head, "node1": node1}
        follow(unmount, hosts)
        follow(stop, early)
        for host in early.values():
            assert "fuse.sector" not in host.run("cat /proc/mounts").stdout
            host.run(f"mount --bind {NEW} {PREFIX}")  # as pip would leave it
        follow(put_in + starting, early)
        assert states(head) == {"head": "up", "node1": "up", "node2": "down"}
        refusal = re.search("`(the peer speaks .*?)`", install)[1]
        wait_for(lambda: refusal in node2.journal("-t sector-slave"), "the old slave's complaint")

        follow(stop, {"node2": node2})
        node2.run(f"mount --bind {NEW} {PREFIX}")
        follow(put_in + starting, {"node2": node2})
        follow(checking, hosts)
        assert head.run(SUMS).stdout == node1.run(SUMS).stdout == sums

        follow(install.partition("## More disks")[2].partition("\n##")[0], hosts)
        spec = {"input": "hello.txt", "output": "again", "command": "rev", "merge": True}
        head.run("cat >/sector/.jobs/again.json; sphere wait again", input=json.dumps(spec))
        assert node1.run("cat /sector/again").stdout == "olleh\n"
        assert states(head) == dict.fromkeys([*NAMES, "node1:disk2"], "up")
        assert "ana" in head.run("sector user list").stdout
