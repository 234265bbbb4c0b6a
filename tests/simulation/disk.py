"""A host's disk: a real folder, and a record of what each of its files held when it was synced.

A loss of power keeps any mix of the pages that were written since. Names are taken to be durable at
once. SQLite syncs its own files, so they lose just the transaction that was open. The exception is
the master's log, which the master syncs, and which loses the commits since then.
"""

import os
import random
import re
import shutil
import struct
from pathlib import Path

PAGE = 4096
LOG_HEADER, LOG_FRAME = 32, 24 + PAGE
SQLITE_FILE = re.compile(r"\.db(-wal)?$")


def _log_state(path):
    """The salt of a write-ahead log, its frames, and how many of them a checkpoint has synced."""
    with open(path.removesuffix("-wal") + "-shm", "rb") as index:
        frames, salt, checkpointed = struct.unpack("=16xI12x8s56xI", index.read(100))
    return salt, frames, checkpointed


class Disk:
    def __init__(self, folder, seed):
        self.folder = folder
        self.before_sync = None  # a fault that strikes at the next sync
        self._seed = seed
        self._synced = {}  # content, by inode
        self._synced_logs = {}  # salt and number of frames, by path
        for path in folder.rglob("*"):
            if path.is_file() and not SQLITE_FILE.search(path.name):
                self._synced[path.stat().st_ino] = path.read_bytes()

    def sync(self, descriptor):
        fault, self.before_sync = self.before_sync, None
        if fault:
            fault()
        if SQLITE_FILE.search(path := os.readlink(f"/proc/self/fd/{descriptor}")):
            self._synced_logs[path] = _log_state(path)[:2]
            return
        try:
            content = Path(f"/proc/self/fd/{descriptor}").read_bytes()
        except IsADirectoryError:
            return
        self._synced[os.fstat(descriptor).st_ino] = content

    def after_crash(self, folder, *, power_lost):
        """What the next process finds. It is a copy, since the dead one keeps its files' locks."""
        unsynced = {}

        def copy(source, target):
            content = Path(source).read_bytes()
            if not SQLITE_FILE.search(source):
                synced = self._synced.get(os.stat(source).st_ino, b"")
                if synced != content and power_lost:
                    content = self._mix(synced, content, os.path.basename(source))
                elif synced != content:
                    unsynced[target] = synced
            elif power_lost and source in self._synced_logs:
                synced_salt, frames = self._synced_logs[source]
                salt, _, checkpointed = _log_state(source)
                frames = max(checkpointed, frames if salt == synced_salt else 0)
                content = content[: LOG_HEADER + frames * LOG_FRAME]
            Path(target).write_bytes(content)

        ignore = shutil.ignore_patterns("*-shm")
        shutil.copytree(self.folder, folder, copy_function=copy, ignore=ignore)
        disk = Disk(folder, self._seed)
        disk._synced |= {os.stat(path).st_ino: synced for path, synced in unsynced.items()}
        self._synced.clear()
        return disk

    def _mix(self, synced, written, name):
        # Seeded by the name, since the order in which a folder is listed may differ between runs.
        chance = random.Random(f"{self._seed} {self.folder.name} {name}")
        if chance.random() < 0.5:
            return synced
        versions = synced.ljust(len(written), b"\0"), written
        pages = range(0, len(written), PAGE)
        return b"".join(chance.choice(versions)[start : start + PAGE] for start in pages)
