"""Harming a SQLite file as a failing disk would."""

import sqlite3
import subprocess
from contextlib import closing

PAGE_BYTES = 4096


def pages_of(database, table, kind="leaf"):
    """Also moves all pages from the write-ahead log into the file."""
    with closing(sqlite3.connect(database)) as connection:
        connection.execute("PRAGMA wal_checkpoint(TRUNCATE)")
        sql = "SELECT pageno FROM dbstat WHERE name = ? AND pagetype = ? ORDER BY path"
        return [page for (page,) in connection.execute(sql, (table, kind))]


def middle_leaf(database, table):
    leaves = pages_of(database, table)
    return leaves[len(leaves) // 2]


def zero_page(database, page):
    # In another process, as closing the file here would drop the locks of our own connections.
    where = [f"of={database}", f"bs={PAGE_BYTES}", f"seek={page - 1}"]
    command = ["dd", "if=/dev/zero", *where, "count=1", "conv=notrunc", "status=none"]
    subprocess.run(command, check=True)
