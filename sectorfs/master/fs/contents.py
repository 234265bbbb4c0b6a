"""Reading and changing what files hold. The callers have checked the rights and the lease."""

import errno
from collections.abc import Sequence

from sectorfs.auth.permissions import clamp_time, protected, without_set_ids
from sectorfs.errors import SectorError
from sectorfs.master.fs.access import EffectiveUser
from sectorfs.master.meta.changes import ContentChanged, SlicesMoved, WriteBegan, WriteEnded
from sectorfs.master.meta.inode import NOBODY_YET, SEVERAL, Inode
from sectorfs.master.meta.maps import ALL, FileMaps
from sectorfs.master.meta.store.store import Store
from sectorfs.master.meta.tree import Tree
from sectorfs.master.replicas.service import Replicas
from sectorfs.master.sessions.session import SessionState
from sectorfs.protocol.extents import Layout, NewExtent, Slice
from sectorfs.protocol.files import MAX_SLICES
from sectorfs.protocol.namespace import IMMUTABLE, MAX_FILE_SIZE, PROTECTED


def require_file(inode: Inode) -> None:
    if inode.is_folder:
        raise SectorError(errno.EISDIR)
    if not inode.is_file:
        raise SectorError(errno.EINVAL, "it is not a regular file")
    if not inode.version:
        raise SectorError(errno.ESTALE, "the file has been removed")


class FileContents:
    """Gives out files' layouts, and applies writes and truncations to their maps."""

    def __init__(
        self,
        store: Store,
        tree: Tree,
        maps: FileMaps,
        replicas: Replicas,
    ) -> None:
        self._store = store
        self._tree = tree
        self._maps = maps
        self._replicas = replicas

    def layout(
        self,
        session: SessionState,
        inode: Inode,
        start: int,
        end: int | None,
        limit: int = MAX_SLICES,
    ) -> Layout:
        if start < 0:
            raise SectorError(errno.EINVAL, f"a file has no byte {start}")
        end = max(start, inode.size if end is None else min(end, inode.size))
        pieces = self._maps.read(self._tree.stored(inode.ino), start, end, limit + 1)
        if len(pieces) > limit:
            end = pieces.pop().position
        return self._replicas.locate(pieces, start, end, session.peer.host)

    def write(
        self,
        session: SessionState,
        inode: Inode,
        writers: set[int],
        *,
        size: int,
        mtime: int,
        extents: list[NewExtent],
        slices: list[Slice],
        holes: Sequence[tuple[int, int]] = (),
    ) -> Inode:
        """Lays slices over the file. `writers` are all the users whose bytes these may be."""
        if max(len(extents), len(slices), len(holes)) > MAX_SLICES:
            raise SectorError(errno.E2BIG, f"over the limit of {MAX_SLICES} slices at once")
        _check_change(inode, size, slices, holes)
        if slices:
            self._replicas.adopt(session.id, inode.ino, extents, slices)
        return self.lay(inode, writers, size=size, mtime=mtime, slices=slices, holes=holes)

    def lay(
        self,
        inode: Inode,
        writers: set[int],
        *,
        size: int,
        mtime: int,
        slices: list[Slice],
        holes: Sequence[tuple[int, int]] = (),
    ) -> Inode:
        """Like `write`, for slices whose extents the caller has had adopted."""
        _check_change(inode, size, slices, holes)
        size = max(size, inode.size)
        holes = [(start, min(end, size)) for start, end in holes]
        self._tree.preserve(inode.ino)
        more = self._maps.overlay(inode.ino, inode.size, holes, slices)
        return self._changed(inode, writers, size, more, clamp_time(mtime))

    def truncate(self, user: EffectiveUser, inode: Inode, size: int) -> Inode:
        _check_size(size)
        if inode.flags & PROTECTED:
            raise protected(inode)
        self._tree.preserve(inode.ino)
        holes = [(size, ALL)] if size < inode.size else []
        self._store.emit(WriteBegan(inode, user.actor, empties=not size))
        more = self._maps.overlay(inode.ino, inode.size, holes, [])
        changed = self._changed(inode, {user.uid}, size, more, self._tree.now())
        self._store.emit(WriteEnded(inode.ino))
        return changed

    def swap_slices(
        self, ino: int, old: Sequence[Slice], new: list[Slice], extents: list[NewExtent]
    ) -> bool:
        """Puts the same bytes in other slices, and leaves the inode as it is.

        Does nothing, and returns False, unless `old` is still all that lies in its span.
        """
        # The map holds neither slaves nor tickets.
        expected = [Slice(one.position, one.length, one.extent, one.offset) for one in old]
        start, end = expected[0].position, expected[-1].end
        is_inside = all(start <= piece.position < piece.end <= end for piece in new)
        if not is_inside or sum(one.length for one in new) != sum(one.length for one in old):
            raise ValueError("the new slices do not hold the same bytes as the old")
        inode = self._tree.find(ino)
        found = self._maps.read(ino, start, end, len(expected) + 1)
        if not inode or [piece.within(start, end) for piece in found] != expected:
            return False
        with self._store.transaction():
            self._replicas.adopt(None, ino, extents, new)
            self._maps.overlay(ino, inode.size, [(start, end)], new)
            self._store.emit(SlicesMoved(ino))
        return True

    def _changed(self, inode: Inode, writers: set[int], size: int, more: int, mtime: int) -> Inode:
        authors = (writers | {inode.author}) - {NOBODY_YET}
        changed = self._tree.update(
            inode.ino,
            mode=without_set_ids(inode.mode) if writers - {0} else inode.mode,
            size=size,
            allocated=inode.allocated + more,
            mtime=mtime,
            ctime=inode.next_ctime(mtime, self._tree.now()),
            version=inode.version + 1,
            capability=b"",
            from_job=int(inode.from_job and self._tree.in_work_area(inode.ino)),
            author=NOBODY_YET if not size else authors.pop() if len(authors) == 1 else SEVERAL,
        )
        self._store.emit(ContentChanged(changed))
        return changed


def _check_change(
    inode: Inode, size: int, slices: list[Slice], holes: Sequence[tuple[int, int]]
) -> None:
    _check_size(size)
    if inode.flags & PROTECTED:
        starts = [*(piece.position for piece in slices), *(start for start, _ in holes)]
        if inode.flags & IMMUTABLE or min(starts, default=inode.size) < inode.size:
            raise protected(inode)
    size = max(size, inode.size)
    for piece in slices:
        if not 0 <= piece.position < piece.position + piece.length <= size:
            raise SectorError(errno.EINVAL, f"a slice lies outside the file's {size} bytes")
    for start, end in holes:
        if not 0 <= start <= end:
            raise SectorError(errno.EINVAL, "a hole ends before it starts")


def _check_size(size: int) -> None:
    if size < 0:
        raise SectorError(errno.EINVAL, f"{size} is not a size")
    if size > MAX_FILE_SIZE:
        raise SectorError(errno.EFBIG, f"a file has at most {MAX_FILE_SIZE} bytes")
