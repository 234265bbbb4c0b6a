import os
import re
import shutil
import sqlite3
import stat
from contextlib import closing

import trio

from sectorfs.client.paths import Paths
from sectorfs.master.backup import format
from sectorfs.protocol.namespace import (
    ROOT_INO,
    TRASH_XATTR,
    Lookup,
    MakeNode,
    Remove,
    Resolve,
    SetXattr,
)
from tests.support.cluster import Cluster
from tests.support.master import ROOT
from tests.support.waiting import wait_for

FILES = {b"secret-name-%d" % number: os.urandom(1000) for number in range(10)}


async def write_files(cluster):
    async with cluster.client() as client:
        for name, content in FILES.items():
            await Paths(client).write(ROOT_INO, name, content[::-1])
        await client.call(SetXattr(ROOT, ROOT_INO, TRASH_XATTR, b"0"))
        hidden = await client.call(Lookup(ROOT, ROOT_INO, b".snapshots"))
        await client.call(MakeNode(ROOT, hidden.ino, b"s", stat.S_IFDIR))
        for name, content in FILES.items():
            await client.call(Remove(ROOT, ROOT_INO, name))
            await Paths(client).write(ROOT_INO, name, content)


async def read_files(cluster, folder=b"."):
    async with cluster.client() as client:
        paths, top = Paths(client), await client.call(Resolve(ROOT, folder))
        entries = [entry async for entry in paths.entries(top.ino) if entry.name != b".jobs"]
        return {entry.name: await paths.read(entry.attr.ino) for entry in entries}


def query(cluster, sql):
    with closing(sqlite3.connect(cluster.folder / "master" / "metadata.db")) as database:
        return database.execute(sql).fetchone()[0]


def wait_for_backup(cluster):
    def reach():
        items = format.whole_items(os.listdir(cluster.folder / "slave-1" / "blobs"))
        return max((item.last.position for item in items), default=0)

    position = query(cluster, "SELECT MAX(position) FROM backup_log")
    wait_for(lambda: reach() >= position, "the backup")
    wait_for((cluster.folder / "slave-2" / "blobs" / format.DIRECTORY_NAME).exists)


def lose_first_host(cluster):
    cluster.kill("master", "security")
    for service in ("master", "security"):
        shutil.rmtree(cluster.folder / service)


def test_a_lost_first_host_is_rebuilt_from_the_slaves():
    with Cluster(compute=False, mounted=False, slaves=2) as cluster:
        cluster.sector(
            "user", "add", "ana", "--uid", "3000", "--quota", "5G", input="a long password\n"
        )
        trio.run(write_files, cluster)
        wait_for_backup(cluster)
        blobs = cluster.folder.glob("slave-*/blobs/[!.]*")
        assert not any(b"secret-name" in blob.read_bytes() for blob in blobs)
        port = query(cluster, "SELECT port FROM slaves WHERE name = 'slave-2'")
        running = cluster.sector("restore", "--dir", cluster.folder, check=False)
        assert re.fullmatch(r"Error: a master is using .*: stop it first\n", running.stderr)
        usage = cluster.sector("user", "usage").stdout
        assert "5.0 GiB" in usage
        lose_first_host(cluster)

        # As on a new host: with nothing but the key, and the address of a slave with no backup.
        for blob in (cluster.folder / "slave-2" / "blobs").glob("*.*"):
            blob.unlink()
        new = cluster.home / "new"
        where = ["--config-dir", new / "etc", "--data-dir", new, "--name", "head"]
        command = ["restore", "127.0.0.1", "--slave", f"127.0.0.1:{port}", *where]
        done = cluster.sector(*command, input=cluster.recovery_key.read_text())
        assert "Restored 10 files" in done.stdout
        assert str(new / "master" / "metadata.db") in (new / "etc" / "master.toml").read_text()
        assert (new / "etc" / "topology").read_text() == (cluster.folder / "topology").read_text()

        cluster.sector("restore", "--dir", cluster.folder)
        again = cluster.sector("restore", "--dir", cluster.folder, check=False)
        assert "a restore replaces nothing" in again.stderr
        cluster.configure()
        cluster.up()
        assert trio.run(read_files, cluster) == FILES
        earlier = {name: content[::-1] for name, content in FILES.items()}
        assert trio.run(read_files, cluster, b".snapshots/s") == earlier
        assert "ana" in cluster.sector("user", "list").stdout
        assert cluster.sector("user", "usage").stdout == usage
        wait_for(lambda: cluster.sector("fsck", check=False).returncode == 0, "the slaves")
