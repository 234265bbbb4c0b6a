"""Turns the change records into charges on folders.

An inode counts once in every folder that has one of its names at or below it, as `du` would count
it there. An orphan and an old version count nowhere. The root, the trash, the work area and each
removed folder are the tops of separate trees, so nothing in one counts in another.

Moving a folder moves its totals, whatever its size. Only files that also have a name outside it
must be found, since they may go on counting in the folders that it leaves.
"""

import stat
from collections.abc import Callable, Collection, Iterator

import msgspec

from sectorfs.master.meta.changes import EntryAdded, EntryRemoved, InodeCreated, InodeUpdated
from sectorfs.master.meta.inode import BORROWED, OLD_VERSION, Inode
from sectorfs.master.meta.store.store import Store
from sectorfs.master.meta.usage.totals import Folders, UsageTotals, add_to
from sectorfs.protocol.namespace import ROOT_INO, WORK_INO

REMEMBERED = 1 << 19  # folders in all the cached paths
IS_FOLDER = f"mode / 4096 = {stat.S_IFDIR // 4096}"
OWN_SIZE = f"CASE WHEN scratch = {BORROWED} THEN 0 ELSE allocated END"
SETS_POLICY = "CASE WHEN replication <> 0 OR sites <> 0 THEN 1 ELSE 0 END"
_CHILDREN = "FROM entries e JOIN inodes i ON i.ino = e.ino"
_LINKED = (
    f"SELECT e.ino, l.folders, uid, {OWN_SIZE}, {SETS_POLICY} {_CHILDREN} "
    "JOIN usage_links l ON l.ino = e.ino WHERE e.parent = ?"
)


def spread(paths: Collection[Folders]) -> tuple[Folders, Folders]:
    """For a file with a name at the start of each path: the folders that it counts in, and those
    of them that lack one of its names."""
    everywhere = set[int]().union(*paths)
    common = everywhere.intersection(*paths)
    return tuple(sorted(everywhere)), tuple(sorted(everywhere - common))


def pack_folders(folders: Folders) -> bytes:
    return msgspec.msgpack.encode(folders)


class UsageLedger:
    """Keeps `totals` in step with the tree, inside each transaction."""

    def __init__(self, store: Store, find: Callable[[int], Inode | None]) -> None:
        self.totals = totals = UsageTotals(store)
        sql = "SELECT ino FROM entries WHERE parent = ? AND cookie = 0"
        self.tops = {ROOT_INO, WORK_INO, *store.column(sql, ROOT_INO)}
        self._store = store
        self._find = find
        self._charge = totals.charge
        self._paths: dict[int, Folders] = {}
        self._remembered = 0
        store.changes.subscribe(InodeCreated, self._inode_created)
        store.changes.subscribe(InodeUpdated, self._inode_updated)
        store.changes.subscribe(EntryAdded, self._entry_changed)
        store.changes.subscribe(EntryRemoved, self._entry_changed)

    def path(self, folder: int) -> Folders:
        """The folder, then each above it up to the top of its tree."""
        if known := self._paths.get(folder):
            return known
        unknown, ino, above = [], folder, Folders()
        while inode := self._find(ino):
            unknown.append(ino)
            if ino in self.tops or not inode.nlink or (above := self._paths.get(inode.parent, ())):
                break
            ino = inode.parent
        path = (*unknown, *above)
        if self._remembered > REMEMBERED:
            self._forget_paths()
        self._paths[folder] = path
        self._remembered += len(path) + 8
        self._store.on_rollback(self._forget_paths)
        return path

    def set_apart(self, top: Inode) -> None:
        """Makes a new, empty folder the top of a tree of its own."""
        self._count(top, -1)
        self.tops.add(top.ino)

    def with_policy_below(self, top: int) -> Iterator[int]:
        """The inodes below the folder that set their own copies or sites."""
        sql = f"SELECT e.ino {_CHILDREN} WHERE e.parent = ? AND {SETS_POLICY} = 1"
        for folder in self._folders_with("policies", top):
            yield from self._store.column(sql, folder)

    def record_links(self, ino: int, folders: Folders | None) -> None:
        self._store.write("DELETE FROM usage_links WHERE ino = ?", ino)
        if folders:
            self._store.write("INSERT INTO usage_links VALUES (?, ?)", ino, pack_folders(folders))

    def _forget_paths(self) -> None:
        self._paths.clear()
        self._remembered = 0

    def _inode_created(self, change: InodeCreated) -> None:
        self._count(change.inode, 1)

    def _inode_updated(self, change: InodeUpdated) -> None:
        before, after = change.before, change.after
        if (
            before.nlink == after.nlink
            and before.parent == after.parent
            and before.uid == after.uid
            and before.replication == after.replication
            and before.sites == after.sites
        ):
            if before.allocated == after.allocated:
                return
            if after.nlink == 1 and after.parent != OLD_VERSION and after.scratch != BORROWED:
                more = after.allocated - before.allocated
                self._charge(self.path(after.parent), after.uid, more, 0, 0, 0)
                return
        if stat.S_ISDIR(after.mode):
            if before.parent != after.parent or not (before.nlink and after.nlink):
                self._folder_moved(before, after)
            elif before.nlink != after.nlink and _weight(before) == _weight(after):
                return
        elif (before.nlink > 1 or after.nlink > 1) and (folders := self._links_of(after.ino)):
            self._count_in(folders, before, -1)
            if after.nlink > 1:
                self._count_in(folders, after, 1)
            else:
                self.record_links(after.ino, None)
                self._count(after, 1)
            return
        self._count(before, -1)
        self._count(after, 1)

    def _entry_changed(self, change: EntryAdded | EntryRemoved) -> None:
        """Only now do the entries show where a file with several names lies."""
        if change.inode.nlink < 2 or stat.S_ISDIR(change.inode.mode):
            return
        inode = self._find(change.inode.ino)
        if not inode or inode.nlink < 2:
            return
        sql = "SELECT DISTINCT parent FROM entries WHERE ino = ?"
        folders = tuple(sorted(self._store.column(sql, inode.ino)))
        if folders != (before := self._links_of(inode.ino) or (inode.parent,)):
            self._count_in(before, inode, -1)
            self._count_in(folders, inode, 1)
            self.record_links(inode.ino, None if folders == (inode.parent,) else folders)

    def _count(self, inode: Inode, sign: int) -> None:
        """For an inode whose names all lie in its `parent`."""
        if inode.nlink and inode.parent != OLD_VERSION and inode.ino not in self.tops:
            size = 0 if inode.scratch == BORROWED else sign * inode.allocated
            policies = sign if inode.replication or inode.sites else 0
            self._charge(self.path(inode.parent), inode.uid, size, sign, 0, policies)

    def _count_in(self, folders: Folders, inode: Inode, sign: int) -> None:
        uid, size, policies = _weight(inode)
        self._charge_spread(list(map(self.path, folders)), uid, [size, 1, 0, policies], sign)

    def _charge_spread(self, paths: list[Folders], uid: int, amounts: list[int], sign: int) -> None:
        size, files, _, policies = (sign * amount for amount in amounts)
        everywhere, partly = spread(paths)
        self._charge(everywhere, uid, size, files, 0, policies)
        if partly:
            self._charge(partly, uid, 0, 0, files, 0)

    def _links_of(self, ino: int) -> Folders:
        row = self._store.value("SELECT folders FROM usage_links WHERE ino = ?", ino)
        return msgspec.msgpack.decode(row, type=Folders) if row else ()

    def _folder_moved(self, before: Inode, after: Inode) -> None:
        """Moves what is below it. A folder that is removed becomes a top."""
        if not before.nlink or before.parent == OLD_VERSION:
            return
        moved, old = after.ino, self.path(before.parent)
        new = self.path(after.parent) if after.nlink else ()
        if not after.nlink and old and old[-1] != WORK_INO and old[-1] in self.tops:
            self._paths.pop(moved, None)  # only in the work area may it still have entries
            return
        self._forget_paths()
        self._store.on_rollback(self._forget_paths)

        def paths_of(folders: Folders, above: Folders) -> list[Folders]:
            paths = map(self.path, folders)
            return [p[: p.index(moved) + 1] + above if moved in p else p for p in paths]

        linked = self._linked_below(moved)
        for (folders, uid), amounts in linked.items():
            self._charge_spread(paths_of(folders, old), uid, amounts, -1)
        for uid, (size, files, _, policies) in self.totals.by_owner(moved).items():
            self._charge(old, uid, -size, -files, 0, -policies)
            self._charge(new, uid, size, files, 0, policies)
        for (folders, uid), amounts in linked.items():
            self._charge_spread(paths_of(folders, new), uid, amounts, 1)

    def _linked_below(self, top: int) -> dict[tuple[Folders, int], list[int]]:
        """The files that have names below and outside the folder, summed by folders and owner."""
        sums: dict[tuple[bytes, int], list[int]] = {}
        seen: set[int] = set()
        for folder in self._folders_with("linked", top):
            for ino, folders, uid, size, policies in self._store.rows(_LINKED, folder):
                if ino not in seen:
                    seen.add(ino)
                    add_to(sums, (folders, uid), size, 1, 0, policies)
        decode = msgspec.msgpack.Decoder(Folders).decode
        return {(decode(folders), uid): amounts for (folders, uid), amounts in sums.items()}

    def _folders_with(self, amount: str, top: int) -> Iterator[int]:
        """The folders at and below `top` in whose totals that field is not 0."""
        ahead, sql = [top], f"SELECT e.ino {_CHILDREN} WHERE e.parent = ? AND {IS_FOLDER}"
        while ahead:
            if getattr(self.totals.of(folder := ahead.pop()), amount):
                yield folder
                ahead += self._store.column(sql, folder)


def _weight(inode: Inode) -> tuple[int, int, int]:
    size = 0 if inode.scratch == BORROWED else inode.allocated
    return inode.uid, size, int(bool(inode.replication or inode.sites))
