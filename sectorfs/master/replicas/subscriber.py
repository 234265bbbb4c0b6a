"""What changes to files and folders mean for their extents' copies."""

import itertools

from sectorfs.master.meta.changes import (
    EntryAdded,
    EntryRemoved,
    ExtentThinned,
    SlicesDropped,
    UnnamedFileLinked,
    XattrChanged,
)
from sectorfs.master.replicas.catalog import SCRATCH
from sectorfs.master.replicas.state import ReplicaState
from sectorfs.protocol.extents import INDEX_SUFFIX


class ReplicaSubscriber:
    """Follows the change records, inside their transactions, to release and re-place extents."""

    def __init__(self, state: ReplicaState) -> None:
        self._state = state

    def subscribe(self) -> None:
        changes = self._state.store.changes
        changes.subscribe(SlicesDropped, self._slices_dropped)
        changes.subscribe(XattrChanged, self._xattr_changed)
        changes.subscribe(EntryAdded, self._entry_added)
        changes.subscribe(EntryRemoved, self._entry_removed)
        changes.subscribe(UnnamedFileLinked, self._unnamed_file_linked)

    def _slices_dropped(self, change: SlicesDropped) -> None:
        for extent in self._state.extent_manager.slices_changed(change.extents):
            if extent.cohort.policy != SCRATCH:
                self._state.store.emit(ExtentThinned(extent.id))

    def _xattr_changed(self, change: XattrChanged) -> None:
        if change.column in ("replication", "sites"):
            self._state.policies.changed(change.ino)

    def _entry_added(self, change: EntryAdded) -> None:
        inode = change.inode
        if change.moved_from is not None:
            self._review_policy(inode.ino, change.moved_from, change.folder)
            self._keep_index_with_file(change.folder, change.name)
        elif inode.nlink > 1 and not inode.is_folder:  # a hard link
            self._review_policy(inode.ino, change.folder, inode.parent)

    def _entry_removed(self, change: EntryRemoved) -> None:
        if change.moved_to is None and change.inode.nlink:  # one of several hard links
            self._review_policy(change.inode.ino, change.folder, change.inode.parent)

    def _unnamed_file_linked(self, change: UnnamedFileLinked) -> None:
        """No walk finds a file without a name, so even its own folder's policy may be new."""
        self._state.policies.changed(change.ino)

    def _review_policy(self, ino: int, one: int, other: int) -> None:
        """The inode gained or lost a name in one folder, and has or had a name in the other."""
        policies, policy_in = self._state.policies, self._state.tree.policy
        # A walk that is under way may have passed the folder that the inode is now in.
        if policies.is_walking() or (one != other and policy_in(one) != policy_in(other)):
            policies.changed(ino)

    def _keep_index_with_file(self, folder: int, name: bytes) -> None:
        """A rename may have paired FILE with FILE.idx, which belong on the same slaves."""
        state = self._state
        if name.endswith(INDEX_SUFFIX) or state.tree.child(folder, name + INDEX_SUFFIX):
            pair = state.affinities.pair(folder, name)
            if len(pair) == 2 and (holders := state.catalog.holders_at_end(pair[0])):
                pages = state.catalog.pages_of(pair[1])
                state.planner.request_move(itertools.chain.from_iterable(pages), holders)
