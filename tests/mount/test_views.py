import errno
import os

import pytest
import xxhash

from tests.support.files import fails_with
from tests.support.waiting import wait_for

SLAVES = ["slave-1", "slave-2", "slave-3"]


def replicas_of(cluster, path):
    return cluster.mount / ".replicas" / path.relative_to(cluster.mount)


def test_the_trees_are_reached_by_name_only_and_cannot_be_changed(cluster):
    assert not {".replicas", ".cluster"} & set(os.listdir(cluster.mount))
    assert sorted(os.listdir(cluster.mount / ".cluster")) == [
        "clients",
        "lost",
        "slaves",
        "topology",
        "under-replicated",
        "users",
    ]
    with fails_with(errno.EROFS, errno.EACCES):
        (cluster.mount / ".replicas" / "new").touch()
    with fails_with(errno.EROFS, errno.EACCES):
        (cluster.mount / ".cluster/slaves/slave-1").write_text("")


def test_the_topology_is_a_file_and_a_command(cluster):
    shown = (cluster.mount / ".cluster/topology").read_text()
    assert shown == cluster.sector("topology").stdout
    assert shown.startswith((cluster.folder / "topology").read_text())
    assert "#> slave-2 (127.0.0.1) is at /site-" in shown


def test_each_slave_has_a_file(cluster):
    assert sorted(os.listdir(cluster.mount / ".cluster/slaves")) == SLAVES
    assert "state: up\n" in (cluster.mount / ".cluster/slaves/slave-2").read_text()


def test_each_replica_can_be_read_under_every_name_of_the_file(cluster, a):
    data = os.urandom(300_000)
    (a / "file").write_bytes(data)
    os.link(a / "file", a / "link")
    assert sorted(os.listdir(replicas_of(cluster, a))) == ["file", "link"]
    for name in ("file", "link"):
        copies = replicas_of(cluster, a / name)
        wait_for(lambda copies=copies: sorted(os.listdir(copies)) == SLAVES, "three copies")
        assert all((copies / slave).read_bytes() == data for slave in SLAVES)


@pytest.mark.needs_root
def test_a_private_file_is_as_private_in_the_trees(cluster, a):
    (a / "secret").write_text("secret")
    (a / "open").write_text("open")
    (a / "secret").chmod(0o600)
    as_other = {"user": 1234, "group": 1234, "check": False}
    for name, readable in (("secret", False), ("open", True)):
        copy = next(replicas_of(cluster, a / name).iterdir())
        assert (cluster.run("cat", copy, **as_other).stdout == name) == readable


def test_the_checksum_follows_the_content_and_is_not_listed(a, b):
    for data in (b"", os.urandom(5 << 20), b"short"):
        (a / "file").write_bytes(data)
        assert os.getxattr(b / "file", "user.sector.checksum").decode() == xxhash.xxh128_hexdigest(
            data
        )
    assert os.listxattr(b / "file") == []
    with fails_with(errno.ENODATA):
        os.getxattr(a, "user.sector.checksum")


def test_info_gathers_the_other_attributes(a):
    os.setxattr(a, "user.sector.replication", b"2")
    (a / "file").write_bytes(b"text")
    info = os.getxattr(a / "file", "user.sector.info").decode()
    assert "replication: 2\n" in info
    assert info.count("100%") == 2
    assert xxhash.xxh128_hexdigest(b"text") in info
    assert b"health:" in os.getxattr(a, "user.sector.info")


def test_a_file_with_vast_holes_is_refused_a_checksum_at_once(a):
    (a / "file").touch()
    os.truncate(a / "file", 1 << 50)
    with fails_with(errno.EFBIG):
        os.getxattr(a / "file", "user.sector.checksum")
    assert b"holes" in os.getxattr(a / "file", "user.sector.info")
