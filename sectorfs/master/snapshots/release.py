"""Gives back what dropped snapshots have kept, a few rows at a time.

Each old version names its keeper, the newest snapshot that shows it. When that one goes, the
version passes to the next, or becomes an orphan. So the work follows what the snapshot kept, and
not the size of its tree, and a restarted master goes on where the last one stopped.
"""

from collections.abc import Iterator
from dataclasses import dataclass

from sectorfs.master.fs.orphans import Orphans
from sectorfs.master.meta.history.numbers import split
from sectorfs.master.meta.history.versions import Snapshot
from sectorfs.master.meta.store.store import Store
from sectorfs.master.meta.tree import Tree
from sectorfs.master.replicas.policies import Policies
from sectorfs.master.sessions.sessions import Sessions
from sectorfs.protocol.namespace import ROOT_INO

VERSIONS_AT_ONCE = 16


@dataclass
class SnapshotRelease:
    """Ends the dropped snapshots in which no file is open."""

    store: Store
    tree: Tree
    sessions: Sessions
    orphans: Orphans
    policies: Policies

    def finish_retired(self) -> Iterator[None]:
        """For those that an earlier master had begun to release."""
        for snapshot in self.tree.history.retired():
            yield from self._release(snapshot)

    def release_dropped(self) -> Iterator[None]:
        while snapshot := self._next_unused():
            self.tree.history.retire(snapshot)
            yield from self._release(snapshot)

    def _release(self, snapshot: Snapshot) -> Iterator[None]:
        sql = "SELECT kept_as FROM old_versions WHERE keeper = ? ORDER BY kept_as LIMIT ?"
        while versions := self.store.column(sql, snapshot.generation, VERSIONS_AT_ONCE):
            with self.store.transaction():
                for kept_as in versions:
                    self._pass_on(kept_as)
            yield
        with self.store.transaction():
            self.store.write("DELETE FROM snapshots WHERE generation = ?", snapshot.generation)
            if snapshot.holds_copies:  # its files may have moved anywhere
                self.policies.changed(ROOT_INO)
        yield

    def _next_unused(self) -> Snapshot | None:
        dropped = [snapshot for snapshot in self.tree.history.snapshots if snapshot.dropped]
        if not dropped or self.sessions.recovering:
            return None
        sessions = self.sessions.by_id.values()
        in_use = {split(handle.ino)[0] for each in sessions for handle in each.handles.values()}
        return next((snapshot for snapshot in dropped if snapshot.slot not in in_use), None)

    def _pass_on(self, kept_as: int) -> None:
        history = self.tree.history
        if showing := history.showing(self.tree.get(kept_as)):
            keeper = history.newest(showing).generation
            self.store.write(
                "UPDATE old_versions SET keeper = ? WHERE kept_as = ?", keeper, kept_as
            )
            return
        for table in ("old_versions", "old_names"):
            self.store.write(f"DELETE FROM {table} WHERE kept_as = ?", kept_as)
        self.tree.update(kept_as, nlink=0, ctime=self.tree.now())
        self.orphans.keep(kept_as)
