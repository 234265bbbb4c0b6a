"""Nothing grows for good: once all is deleted, the master's tables are as small as when new."""

import contextlib
import fcntl
import os
import shutil
import sqlite3
import sys

from sectorfs.master.backup.journal import SPARE_COMMITS
from tests.support.cluster import Cluster
from tests.support.files import opened
from tests.support.trash import empty_trash
from tests.support.waiting import wait_for

# Rows that stay however much is done, such as one for each kind of id.
ALLOWANCE = {
    "backup_log": 2 * SPARE_COMMITS,
    "counters": 12,
    "folder_usage": 1,  # the root's, which a new cluster still has in `usage_log`
    "grant_series": 1,
    "inode_ranges": 2,  # one for each mount
    "replies": 8,
    "settings": 4,
    "site_lists": 1,
}


def rows_in(cluster):
    uri = f"file:{cluster.folder / 'master' / 'metadata.db'}?mode=ro"
    with contextlib.closing(sqlite3.connect(uri, uri=True)) as database:
        tables = database.execute("SELECT name FROM sqlite_master WHERE type = 'table'").fetchall()
        return {
            table: database.execute(f"SELECT COUNT(*) FROM {table}").fetchone()[0]
            for (table,) in tables
        }


def use_files(top, elsewhere):
    for number in range(30):
        (folder := top / str(number)).mkdir()
        (folder / "file").write_text("line\n" * number)
        (top / "state").write_text(str(number))
        os.link(folder / "file", folder / "link")
        (folder / "symlink").symlink_to("file")
        os.setxattr(folder / "file", "user.note", b"%d" % number)
        os.setxattr(folder, "user.sector.replication", b"%d" % (1 + number % 3))
        os.setxattr(folder / "file", "user.sector.sites", b"site-1")
        shutil.copyfile(folder / "file", folder / "copy")
        (elsewhere / folder.name / "copy").rename(elsewhere / "latest")
        for mount in (top, elsewhere):
            with (mount / "log").open("a") as log:
                log.write("line\n")
        with opened(folder / "unlinked") as file:
            (folder / "unlinked").unlink()
            os.write(file, b"text")
            fcntl.flock(file, fcntl.LOCK_EX)
            for start in range(0, 10, 2):
                fcntl.lockf(file, fcntl.LOCK_EX, 1, start)


def use_jobs(cluster, top):
    spec = {"input": f"{top.name}/log", "output": f"{top.name}/out", "command": "cat"}
    cluster.run_job("works", spec)
    assert not cluster.submit(
        "fails", {**spec, "output": f"{top.name}/no", "command": "false"}
    ).wait()
    assert not cluster.submit("invalid", "input = ").wait()


def use_sessions(cluster, top):
    cluster.sector("put", __file__, f"/{top.name}/put")
    dies_with_an_open_file = (
        "import fsspec, os\n"
        f"file = fsspec.filesystem('sector').open('/{top.name}/half', 'wb', block_size=1)\n"
        "file.write(bytes(9 << 20)), os._exit(0)"
    )
    cluster.run(sys.executable, "-c", dies_with_an_open_file)


def test_every_table_shrinks_again_while_the_mounts_stay_up():
    def grown():
        now = rows_in(cluster)
        return {name: now[name] for name in now if now[name] > new[name] + ALLOWANCE.get(name, 0)}

    with Cluster(settings={"master": {"session_timeout": 5}}) as cluster:
        second = cluster.add_mount()
        new = rows_in(cluster)
        (top := cluster.mount / "top").mkdir()
        use_files(top, second / "top")
        use_sessions(cluster, top)
        use_jobs(cluster, top)
        assert {"inodes", "extents", "xattrs"} <= grown().keys()
        shutil.rmtree(top)
        for result in cluster.jobs.iterdir():
            result.unlink()
        empty_trash(cluster.mount)
        with contextlib.suppress(AssertionError):
            wait_for(lambda: not grown(), "the tables to shrink", 60)
        assert grown() == {}
