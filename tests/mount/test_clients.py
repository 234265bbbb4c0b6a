"""`.cluster/clients` and `user.sector.holders`. tests/mount/test_trouble.py has the evictions."""

import fcntl
import json
import os
import socket

import pytest

from sectorfs.base.version import VERSION
from tests.support.clients import client_file, holders
from tests.support.files import opened
from tests.support.metrics import value
from tests.support.waiting import wait_for


def facts_of(file):
    return dict(line.split(": ", 1) for line in file.read_text().splitlines())


def test_a_mounts_file_tells_who_it_is_and_what_it_has_moved(cluster, second_mount, a, b):
    file = client_file(cluster.mount, second_mount)
    before = facts_of(file)
    assert (before["host"], before["version"]) == (socket.gethostname(), VERSION)
    assert (before["state"], int(before["pid"])) == ("connected", cluster.pid(second_mount.name))
    (b / "written").write_bytes(bytes(300_000))
    (a / "read").write_bytes(bytes(500_000))
    (b / "read").read_bytes()
    after = facts_of(file)
    assert int(after["bytes_written"]) - int(before["bytes_written"]) == 300_000
    assert int(after["bytes_read"]) - int(before["bytes_read"]) == 500_000
    assert int(after["requests"]) > int(before["requests"])
    assert file.name in cluster.sector("clients").stdout
    assert f"mount: {second_mount}\n" in cluster.sector("clients", file.name.upper()).stdout


def test_the_list_of_clients_points_out_a_frozen_mount(cluster, second_mount, b):
    file = client_file(cluster.mount, second_mount)
    with opened(b / "locked") as locked:
        fcntl.flock(locked, fcntl.LOCK_EX)
        [held] = json.loads(cluster.sector("clients", "--json", file).stdout)["locks"]
    assert (held["path"], held["lock"]["kind"]) == (f"/{b.name}/locked", "exclusive")
    cluster.freeze(second_mount.name)
    try:
        listed = json.loads(cluster.sector("clients", "--json").stdout)
    finally:
        cluster.thaw(second_mount.name)
    states = {each["mount_point"]: each["state"] for each in listed}
    assert (states[str(cluster.mount)], states[str(second_mount)]) == ("connected", "not answering")


@pytest.mark.parametrize("asker", ["a", "b"])
def test_a_file_made_or_opened_under_a_lease_has_its_holder(cluster, a, b, durability, asker):
    seen, me = {"a": a, "b": b}[asker], client_file(cluster.mount, cluster.mount)
    for name in "012345":
        (a / name).write_text("leases follow a run of changes")
    with opened(a / "new"), opened(a / "5", os.O_RDONLY):
        who = f"uid {os.geteuid()}, pid {os.getpid()}"
        if asker == "b":
            text = me.read_text()
            kind = "folder" if durability == "fsync" else "names"
            assert f"lease: {kind}: /{a.name}\n" in text
            assert f"open: writing, {who}: /{a.name}/new\n" in text
            assert f"open: reading, {who}: /{a.name}/5\n" in text
        assert holders(seen / "5") == {me.name: f"open for reading, {who}"}
        assert holders(seen / "new") == {me.name: f"open for writing, {who}"}
        assert holders(seen / "4") == {}
    wait_for(lambda: not holders(seen / "new"), "the kernel's release")


def test_a_file_that_was_only_opened_ahead_has_no_holder(cluster, second_mount, a, b):
    for number in range(20):
        (a / str(number)).write_text("small")
    names, reader = os.listdir(b), client_file(cluster.mount, second_mount)
    for name in names[:4]:
        (b / name).read_text()
    with opened(b / names[4], os.O_RDONLY) as file:
        assert holders(a / names[5]) == {}
        assert value(cluster, second_mount.name, "open_files") > 1
        assert f"/{a.name}/{names[5]}\n" not in reader.read_text()
        fcntl.flock(file, fcntl.LOCK_SH)
        assert holders(a / names[4])[reader.name].startswith(f"shared flock, pid {os.getpid()}; ")


@pytest.mark.needs_root
def test_an_ordinary_user_sees_no_private_path_and_evicts_nobody(cluster, a):
    (a / "private").mkdir(0o700)
    me, as_other = client_file(cluster.mount, cluster.mount), {"user": 1234, "group": 1234}
    with opened(a / "private/secret"), opened(a / "public"):
        assert "secret" in me.read_text()
        text = cluster.run("cat", me, **as_other).stdout
        assert f"/{a.name}/public\n" in text and "secret" not in text
    assert "denied" in cluster.run("rm", "-f", me, check=False, **as_other).stderr
    assert me.exists()
