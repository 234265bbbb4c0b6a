"""A host's disk: a real folder, and a record of what each of its files held when it was synced.

A loss of power keeps any mix of the pages that were written since. Names are taken to be durable at
once. SQLite syncs its own files, so they lose just the transaction that was open.
"""

import os
import random
import re
import shutil
from pathlib import Path

PAGE = 4096
SQLITE_FILE = re.compile(r"\.db(-wal)?$")


class Disk:
    def __init__(self, folder, seed):
        self.folder = folder
        self.before_sync = None  # a fault that strikes at the next sync
        self._seed = seed
        self._synced = {}  # content, by inode
        for path in folder.rglob("*"):
            if path.is_file() and not SQLITE_FILE.search(path.name):
                self._synced[path.stat().st_ino] = path.read_bytes()

    def sync(self, descriptor):
        fault, self.before_sync = self.before_sync, None
        if fault:
            fault()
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
