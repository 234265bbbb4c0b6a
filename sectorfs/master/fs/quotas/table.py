"""The table of quotas, which is also kept in memory."""

import enum
from collections.abc import Callable
from typing import NamedTuple

from sectorfs.master.meta.store.store import Store
from sectorfs.master.meta.usage.totals import Folders
from sectorfs.protocol.namespace import ROOT_INO, WORK_INO

# A job may hold its shuffled input, its segments' results and its draft output all at once.
JOB_FACTOR = 4


class QuotaKind(enum.IntEnum):
    """The numbers are stored."""

    FOLDER = 1
    USER = 2
    JOBS = 3  # a user's files in the work area. Its limit follows from the user's quota
    TRASHED = 4  # a folder's in the trash. It limits nothing until the folder is restored


QuotaKey = tuple[QuotaKind, int]  # with an inode's number or a uid


class Quota(NamedTuple):
    """In `size` and `files`, 0 stands for no limit."""

    size: int = 0
    files: int = 0
    copies: int = 0  # that the folder had when an admin last set its quota or its copies


class QuotaTable:
    """Stores quotas, and finds those that a charge counts against."""

    def __init__(self, store: Store) -> None:
        self.folders: dict[int, Quota] = {}
        self.users: dict[int, Quota] = {}
        self.trashed: dict[int, Quota] = {}
        self.on_change: Callable[[], None] = lambda: None
        self._store = store
        self._start: Callable[[], None] | None = None
        for kind, id, *quota in store.rows("SELECT kind, id, size, files, copies FROM quotas"):
            self._of_kind(kind)[id] = Quota(*quota)

    def __bool__(self) -> bool:
        return bool(self.folders or self.users or self.trashed)

    def when_first_used(self, start: Callable[[], None]) -> None:
        """Calls `start` as soon as there is a quota."""
        self._start = start
        self._start_if_used()

    def get(self, key: QuotaKey) -> Quota:
        quota = self._of_kind(key[0]).get(key[1], Quota())
        return Quota(quota.size * JOB_FACTOR) if key[0] is QuotaKind.JOBS else quota

    def put(self, key: QuotaKey, quota: Quota) -> None:
        """A quota with no limit is removed. It must be called in a transaction."""
        before = self.get(key)
        self._store.write("DELETE FROM quotas WHERE kind = ? AND id = ?", int(key[0]), key[1])
        if quota.size or quota.files:
            sql = "INSERT INTO quotas VALUES (?, ?, ?, ?, ?)"
            self._store.write(sql, int(key[0]), key[1], *quota)
        self._store.on_rollback(lambda: self._remember(key, before))
        self._remember(key, quota)

    def keys_for(self, folders: Folders, uid: int) -> list[QuotaKey]:
        """The quotas on what that user owns in those folders."""
        keys = [(QuotaKind.FOLDER, folder) for folder in folders if folder in self.folders]
        if uid in self.users:
            if ROOT_INO in folders:
                keys.append((QuotaKind.USER, uid))
            if WORK_INO in folders:
                keys.append((QuotaKind.JOBS, uid))
        return keys

    def _remember(self, key: QuotaKey, quota: Quota) -> None:
        if quota.size or quota.files:
            self._of_kind(key[0])[key[1]] = quota
        else:
            self._of_kind(key[0]).pop(key[1], None)
        self.on_change()
        self._start_if_used()

    def _start_if_used(self) -> None:
        if self and (start := self._start):
            self._start = None
            start()

    def _of_kind(self, kind: int) -> dict[int, Quota]:
        if kind == QuotaKind.TRASHED:
            return self.trashed
        return self.folders if kind == QuotaKind.FOLDER else self.users
