"""`sector disk` without systemd, on stand-ins for the table of mounts and the master's list."""

import json
import os
import socket
from pathlib import Path

import pytest
from click.testing import CliRunner

from sectorfs.auth.credentials import read_identity
from sectorfs.base.config import BadConfig
from sectorfs.base.mounts import MountEntry, mount_of, mount_table
from sectorfs.cli import disk_checks, disks, systemd
from sectorfs.cli.host_disks import HostDisks
from sectorfs.cli.main import main
from sectorfs.errors import SectorError, Unreachable
from sectorfs.securityd.ca import create_cluster, issue_credentials
from sectorfs.slave.config import SlaveConfig
from sectorfs.slave.volume.label import LockedFolder
from sectorfs.slave.volume.store_id import StoreIdFile
from sectorfs.wire.identity import Role


class Node:
    def __init__(self, folder):
        self.folder = folder
        self.mounts = [MountEntry(Path("/"), "8:0", "ext4", frozenset())]
        self.listed = {"node1": "up"}
        self.configs, self.keys = folder / "etc", folder / "keys"
        self.configs.mkdir()
        create_cluster(folder / "security")
        issue_credentials(folder / "security", Role.SLAVE, "node1", self.keys)
        self.cluster = read_identity(self.keys).cluster
        self.first = SlaveConfig(
            ["127.0.0.1:1"],
            self.keys,
            self.mount("one"),
            listen="127.0.0.1:7502",
            metrics="127.0.0.1:7512",
            capacity="1G",
            scrub_rate=5,
            failure_domain="rack-mate",
        )
        self.first.save(self.configs / "slave.toml")

    def mount(self, name, device=None, kind="ext4", option="rw"):
        (path := self.folder / name).mkdir(parents=True, exist_ok=True)
        self.mounts.append(
            MountEntry(path, device or f"8:{len(self.mounts)}", kind, frozenset([option]))
        )
        return path

    def store(self, path, slave, cluster=None):
        LockedFolder(path, StoreIdFile(self.keys, path.name), cluster or self.cluster, slave)

    def run(self, *arguments, status=0):
        umask = os.umask(0o022)
        line = ["disk", *map(str, arguments), "--config-dir", str(self.configs)]
        done = CliRunner().invoke(main, line, catch_exceptions=False)
        os.umask(umask)
        assert done.exit_code == status, done.output
        return done.output

    def refusal(self, *arguments, status=1):
        before = {path: path.stat().st_mode for path in self.folder.rglob("*")}
        said = self.run(*arguments, status=status)
        assert {path: path.stat().st_mode for path in self.folder.rglob("*")} == before
        return said

    def config(self, disk):
        return SlaveConfig.load(self.configs / f"disks/{disk}.toml")


@pytest.fixture
def node(tmp_path, monkeypatch):
    made = Node(tmp_path)
    monkeypatch.setattr(disks, "mount_table", lambda: made.mounts)
    monkeypatch.setattr(HostDisks, "states", lambda self: made.listed)
    return made


def test_a_disk_has_its_own_folder_and_ports_and_follows_the_hosts_config(node):
    (node.mount("two") / "lost+found").mkdir()
    assert "sector serve slave --config" in node.run("add", f"{node.folder}/two/")
    node.run("add", node.mount("disk 3 é"), "--capacity", "2T")
    text = (node.configs / "slave.toml").read_text()
    (node.configs / "slave.toml").write_text(text.replace("127.0.0.1:1", "127.0.0.1:2"))
    two, three = node.config("two"), node.config("disk-3-")
    assert (two.disk_name, two.data, two.masters) == ("two", node.folder / "two", ["127.0.0.1:2"])
    assert (two.credentials, two.failure_domain, two.scrub_rate) == (node.keys, "rack-mate", 5)
    assert (two.capacity, three.capacity) == (None, "2T")
    assert len({a for c in (node.first, two, three) for a in (c.listen, c.metrics)}) == 6
    assert two.data.stat().st_mode & 0o777 == 0o700
    listed = [(row["slave"], row["state"]) for row in json.loads(node.run("list", "--json"))]
    assert listed == [("node1", "up"), ("node1:disk-3-", "unlisted"), ("node1:two", "unlisted")]


def test_a_folder_that_is_no_disk_of_its_own_needs_force(node):
    (plain := node.folder / "plain").mkdir()
    assert "no disk is mounted on" in node.refusal("add", plain)
    assert "shares its file system with node1 in" in node.refusal("add", node.mount("a", "8:1"))
    assert "with the operating system" in node.refusal("add", node.mount("b", "8:0"))
    node.run("add", node.mount("two", "9:9"))
    assert "with node1:two in" in node.refusal("add", node.mount("c", "9:9"))
    node.run("add", plain, "--force")


def test_what_is_in_service_is_refused_even_by_force(node):
    node.run("add", two := node.mount("two"))
    node.store(two, "node1:two")
    (node.folder / "link").symlink_to(two)
    for path, words in [
        (node.folder / "one", "already in service, as the first disk"),
        (two, "already in service, as node1:two"),
        (node.folder / "link", "already in service, as node1:two"),
        (node.mount("two/inner"), "lies in the store of node1:two"),
        (node.folder, "holds the store of node1"),
    ]:
        assert words in node.refusal("add", path, "--force")
    node.store(moved := node.mount("moved"), "node1:two")
    assert f"its place is {two}" in node.refusal("add", moved, "--force")


def test_what_is_unfit_or_someone_elses_is_refused_even_by_force(node):
    (node.mount("used") / "thesis.tex").touch()
    node.store(node.mount("theirs"), "node2:theirs")
    node.store(node.mount("foreign"), "node1:foreign", "c0ffee")
    node.store(node.mount("old"), "node1")
    node.mount("ro", option="ro")
    node.mount("sector", kind="fuse.sector")
    node.mount("a\nb")
    for name, words in {
        "used": "holds other files",
        "theirs": "the store of node2:theirs",
        "foreign": "of another cluster",
        "old": "this host's first disk",
        "ro": "read-only",
        "sector": "in a Sector mount",
        "absent": "there is no folder",
        "a\nb": "cannot stand in a config",
    }.items():
        assert words in node.refusal("add", node.folder / name, "--force")


def test_bad_names_ports_and_sizes_are_refused(node):
    node.run("add", node.mount("a/data"))
    path = node.mount("b/data")
    assert "choose another with --name" in node.refusal("add", path)
    for name in ("first", "../x", "a:b", ""):
        assert "cannot name a disk" in node.refusal("add", path, "--name", name)
    with socket.create_server(("127.0.0.1", 0)) as busy:
        for port in (7502, busy.getsockname()[1]):
            assert "is not free" in node.refusal("add", path, "--name", "b", "--port", port)
    for size in ("0", "lots"):
        assert "--capacity" in node.refusal("add", path, "--capacity", size, status=2)


def test_a_new_disk_takes_a_dead_ones_place_only_once_that_is_forgotten(node):
    node.run("add", two := node.mount("two"), "--name", "b")
    before, node.listed["node1:b"] = node.config("b"), "down"
    assert "run `sector forget node1:b` first" in node.refusal("add", two)
    del node.listed["node1:b"]
    assert "as node1:b" in node.run("add", two)
    assert node.config("b") == before


def test_a_disk_is_removed_once_forgotten_and_returns_under_its_name(node):
    node.run("add", two := node.mount("two"))
    node.store(two, "node1:two")
    node.listed["node1:two"] = "up"
    assert "sector drain node1:two --wait" in node.refusal("remove", two)
    for first in ("node1", "node1:first", node.folder / "one"):
        assert "the first disk keeps its config" in node.refusal("remove", first)
    assert "has no disk" in node.refusal("remove", "three")
    del node.listed["node1:two"]
    node.run("remove", "node1:two")
    assert not [*node.configs.glob("disks/*"), *node.keys.glob("store-id*")]
    two.rename(node.folder / "elsewhere")
    assert "as node1:two" in node.run("add", node.mount("elsewhere"))


def test_nothing_changes_while_no_master_answers(node, monkeypatch):
    def silent(self):
        raise Unreachable("no master has answered")

    node.run("add", node.mount("two"))
    monkeypatch.setattr(HostDisks, "states", silent)
    assert "no master" in node.refusal("add", node.mount("three"))
    assert "no master" in node.refusal("remove", "two")
    assert "unknown" in node.run("list")


def test_a_mistake_in_a_disks_config_names_its_file(node):
    node.run("add", node.mount("two"))
    with (node.configs / "disks/two.toml").open("a") as file:
        file.write('capacty = "1T"\n')
    with pytest.raises(BadConfig, match=r"two\.toml: unknown key 'capacty': did you mean"):
        node.config("two")


def test_a_folder_that_the_unit_cannot_reach_is_refused():
    with pytest.raises(SectorError, match="may not write under /home"):
        disk_checks.check_reachable_by_unit(Path("/home/ana/disk"))
    disk_checks.check_reachable_by_unit(Path("/srv/disk2"))


def test_the_real_table_of_mounts_is_read():
    proc = mount_of(Path("/proc/self"), mount_table())
    assert (proc.point, proc.kind) == (Path("/proc"), "proc")


def test_a_disks_unit_is_confined_as_the_first_slaves_is():
    def settings(unit):
        return (systemd.SHIPPED / unit).read_text().partition("StateDirectoryMode")[2]

    assert settings("sector-slave@.service") == settings("sector-slave.service") != ""


def test_two_disks_names_differ_in_more_than_letter_case(node):
    node.run("add", node.mount("two"))
    assert "node1:two is the disk on" in node.refusal("add", node.mount("TWO"))
