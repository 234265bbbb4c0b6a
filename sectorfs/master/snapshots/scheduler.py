"""Takes the snapshots that folders' schedules ask for, and drops the oldest of them.

It keeps no state of its own: a snapshot is due when the folder has none with the present period's
name. So a master that was down takes one when it returns.
"""

import logging

import trio

from sectorfs.base.tasks import open_tasks
from sectorfs.errors import SectorError, quoted
from sectorfs.master.fs.folder_leases import FolderLeaseManager
from sectorfs.master.fs.schedules import counts_of, scheduled_name
from sectorfs.master.fs.snapshots import SnapshotRequests
from sectorfs.master.meta.changes import XattrChanged
from sectorfs.master.meta.inode import OLD_VERSION
from sectorfs.master.meta.store.database import StoreFailed
from sectorfs.master.meta.store.store import Store
from sectorfs.master.meta.tree import Tree
from sectorfs.protocol.snapshots import SCHEDULE_XATTR

log = logging.getLogger(__name__)

CHECK_SECONDS = 10.0
REST_PER_FOLDER = 0.002  # so that very many schedules cannot keep the master busy
_SCHEDULED = f"SELECT ino FROM inodes WHERE schedule <> 0 AND parent <> {OLD_VERSION}"


class SnapshotScheduler:
    """Follows every folder's `user.sector.snapshots`."""

    def __init__(
        self, store: Store, tree: Tree, requests: SnapshotRequests, leases: FolderLeaseManager
    ) -> None:
        self._store = store
        self._tree = tree
        self._requests = requests
        self._leases = leases
        self._busy: set[int] = set()  # folders that wait for their leases
        self._failures: dict[int, str] = {}
        self._changed = trio.Event()
        store.changes.subscribe_after((XattrChanged,), self._note_changes)

    async def run(self) -> None:
        async with open_tasks() as nursery:
            while True:
                self._changed = trio.Event()
                folders = self._store.column(_SCHEDULED)
                self._failures = {i: self._failures[i] for i in self._failures.keys() & folders}
                self._warn()
                for folder in folders:
                    if folder not in self._busy and self._is_behind(folder):
                        self._busy.add(folder)
                        nursery.start_soon(self._catch_up, folder)
                    await trio.sleep(REST_PER_FOLDER)
                with trio.move_on_after(CHECK_SECONDS):
                    await self._changed.wait()

    def _note_changes(self, changes: list[XattrChanged]) -> None:
        if any(change.name == SCHEDULE_XATTR for change in changes):
            self._changed.set()

    def _counts(self, folder: int) -> dict[str, int]:
        inode = self._tree.find(folder)
        if not inode or self._store.refusal or not self._requests.may_have_snapshots(folder):
            return {}
        return counts_of(inode.schedule)

    def _due_name(self, folder: int, period: str) -> bytes | None:
        name = scheduled_name(period, self._tree.now())
        return None if any(s.name == name for s in self._tree.history.of_folder(folder)) else name

    def _is_behind(self, folder: int) -> bool:
        periods = [snapshot.period for snapshot in self._tree.history.of_folder(folder)]
        return any(
            self._due_name(folder, period) or periods.count(period) > count
            for period, count in self._counts(folder).items()
        )

    async def _catch_up(self, folder: int) -> None:
        async with self._leases.all_recalled_below(folder):
            self._failures.pop(folder, None)
            for period, count in self._counts(folder).items():
                try:
                    with self._store.transaction():
                        self._rotate(folder, period, count)
                except StoreFailed:
                    raise
                except SectorError as error:
                    what = f"no {period} snapshot of inode {folder} was taken"
                    self._failures[folder] = f"{what}: {error}. The master's log has its path"
        self._busy.remove(folder)
        self._warn()

    def _rotate(self, folder: int, period: str, count: int) -> None:
        """The oldest makes room for the new one, and stays if the transaction fails."""
        name = self._due_name(folder, period)
        taken = [each for each in self._tree.history.of_folder(folder) if each.period == period]
        for snapshot in taken[: max(0, len(taken) + bool(name) - count)]:
            self._requests.drop(snapshot)
        if name:
            self._requests.take(self._tree.get(folder), name, period)

    def _warn(self) -> None:
        if not self._failures:
            self._store.warnings.pop("snapshots", None)
        elif self._store.warnings.get("snapshots") not in self._failures.values():
            # Every user may read the warnings, so only the log names the folder.
            folder, warning = next(iter(self._failures.items()))
            self._store.warnings["snapshots"] = warning
            log.warning("%s: %s", warning, quoted(self._tree.path(folder) or b""))
