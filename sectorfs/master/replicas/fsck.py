"""Checks that the master's tables agree with each other, while they are in use.

Each page of rows is read with all that it is compared to in one statement, so a change between
pages is never taken for a fault. Each check yields its complaints, and "" for each sound row.
"""

import itertools
import stat
from collections.abc import Iterator
from typing import Any

from sectorfs.errors import quoted
from sectorfs.master.meta.inode import OLD_VERSION
from sectorfs.master.meta.store.database import Row
from sectorfs.master.meta.usage.recount import Recount
from sectorfs.master.replicas.catalog import PAGE
from sectorfs.master.replicas.state import ReplicaState
from sectorfs.protocol.namespace import ROOT_INO, WORK_INO

_DEEPEST = 1 << 16
_INODES = f"""
SELECT ino, mode, nlink, size, allocated, parent,
    (SELECT COUNT(*) FROM entries e WHERE e.ino = i.ino),
    (SELECT COUNT(*) FROM entries e WHERE e.ino = i.ino AND e.parent + 0 = i.parent),
    (SELECT COUNT(*) FROM orphans o WHERE o.ino = i.ino),
    (SELECT COUNT(*) FROM entries e JOIN inodes c ON c.ino = e.ino
        WHERE e.parent = i.ino AND e.cookie > 0 AND c.mode / 4096 = {stat.S_IFDIR // 4096}),
    (SELECT COALESCE(SUM(length), 0) FROM slices s WHERE s.ino = i.ino),
    (SELECT COUNT(*) FROM old_versions v WHERE v.kept_as = i.ino),
    (SELECT COUNT(*) FROM queued_files q WHERE q.ino = i.ino)
FROM inodes i WHERE ino > ? ORDER BY ino LIMIT ?"""
_ENTRIES = """
SELECT parent, name,
    (SELECT mode FROM inodes i WHERE i.ino = e.parent),
    (SELECT mode FROM inodes i WHERE i.ino = e.ino)
FROM entries e WHERE (parent, name) > (?, ?) ORDER BY parent, name LIMIT ?"""
_SLICES = """
SELECT ino, position, length, extent_offset,
    (SELECT size FROM inodes i WHERE i.ino = s.ino),
    (SELECT length FROM extents e WHERE e.id = s.extent),
    (SELECT MIN(position) FROM slices n WHERE n.ino = s.ino AND n.position > s.position)
FROM slices s WHERE (ino, position) > (?, ?) ORDER BY ino, position LIMIT ?"""
_OLD_VERSIONS = """
SELECT kept_as, ino, born, died, keeper,
    (SELECT parent FROM inodes i WHERE i.ino = v.kept_as),
    (SELECT COUNT(*) FROM snapshots s WHERE s.generation = v.keeper),
    (SELECT MIN(born) FROM old_versions n WHERE n.ino = v.ino AND n.died > v.died),
    (SELECT generation FROM inodes i WHERE i.ino = v.ino),
    (SELECT COUNT(*) FROM old_names n WHERE n.kept_as = v.kept_as)
FROM old_versions v WHERE kept_as > ? ORDER BY kept_as LIMIT ?"""
_OLD_NAMES = """
SELECT kept_as, parent, name, (SELECT ino FROM old_versions v WHERE v.kept_as = n.kept_as)
FROM old_names n WHERE (kept_as, parent, name) > (?, ?, ?) ORDER BY kept_as, parent, name LIMIT ?"""
_EXTENTS = """
SELECT id, (SELECT ino FROM slices s WHERE s.extent = e.id LIMIT 1)
FROM extents e WHERE id > ? ORDER BY id LIMIT ?"""
_TRASHED = """
SELECT ino, (SELECT nlink FROM inodes i WHERE i.ino = t.ino)
FROM trashed t WHERE ino > ? ORDER BY ino LIMIT ?"""
_QUEUED = """
SELECT ino, name,
    (SELECT COUNT(*) FROM inodes i JOIN trashed t ON t.ino = i.parent WHERE i.ino = q.ino)
FROM queued_files q WHERE ino > ? ORDER BY ino LIMIT ?"""


def count_rows(state: ReplicaState) -> int:
    tables = (
        "inodes",
        "entries",
        "slices",
        "extents",
        "trashed",
        "queued_files",
        "old_versions",
        "old_names",
        "snapshots",
    )
    return sum(state.store.value(f"SELECT COUNT(*) FROM {table}") for table in tables)


def check_metadata(state: ReplicaState) -> Iterator[str]:
    checks = (
        _check_inodes,
        _check_entries,
        _check_slices,
        _check_extents,
        _check_snapshots,
        _check_trash,
        _check_totals,
        _check_usage,
    )
    return itertools.chain.from_iterable(check(state) for check in checks)


def _scan(state: ReplicaState, sql: str, *key: Any) -> Iterator[Row]:
    while rows := state.store.rows(sql, *key, PAGE):
        yield from rows
        key = rows[-1][: len(key)]


def _check_inodes(state: ReplicaState) -> Iterator[str]:
    for row in _scan(state, _INODES, 0):
        ino, mode, nlink, _, allocated, parent, names, names_in_parent = row[:8]
        orphaned, folders, data, is_kept, is_queued = row[8:]
        is_top = ino in (ROOT_INO, WORK_INO)
        links = 2 + folders if stat.S_ISDIR(mode) else names
        if orphaned:  # it may be half erased
            fault = "is to be erased, but still has a name" if names else ""
        elif allocated != data and stat.S_ISREG(mode):
            fault = f"counts {allocated} bytes of data, and has {data}"
        elif parent == OLD_VERSION:
            fault = "" if is_kept and not names else "is kept for no snapshot"
        elif is_queued:
            fault = "is queued for the trash, but still has a name" if names or nlink else ""
        elif not names and not is_top:
            fault = "has no name, and is not to be erased"
        elif nlink != links:
            fault = f"counts {nlink} links, and has {links}"
        elif not names_in_parent and not is_top:
            fault = "is not in the folder whose policy it inherits"
        elif stat.S_ISDIR(mode) and (names > 1 or _is_in_a_loop(state, ino)):
            yield f"the folder with inode {ino} is inside itself, or has several names"
            continue
        else:
            fault = ""
        yield fault and f"{_name(state, ino)} {fault}"


def _check_entries(state: ReplicaState) -> Iterator[str]:
    for parent, name, parent_mode, mode in _scan(state, _ENTRIES, 0, b""):
        if not stat.S_ISDIR(parent_mode or 0):
            yield f"the name {quoted(name)} is in inode {parent}, which is no folder"
        elif mode is None:
            yield f"the name {quoted(name)} in {_name(state, parent)} leads nowhere"
        else:
            yield ""


def _check_slices(state: ReplicaState) -> Iterator[str]:
    for ino, position, length, offset, size, extent_length, following in _scan(
        state, _SLICES, 0, 0
    ):
        end = position + length
        if size is None:
            fault = "belong to no file"
        elif extent_length is None:
            fault = "are in an extent that is not recorded"
        elif length <= 0 or offset + length > extent_length:
            fault = "reach outside their extent"
        elif end > size:
            fault = "lie past the end of the file"
        else:
            fault = "overlap the next slice" if following is not None and end > following else ""
        yield fault and f"bytes {position} to {end} of {_name(state, ino)} {fault}"


def _check_extents(state: ReplicaState) -> Iterator[str]:
    for id, ino in _scan(state, _EXTENTS, b""):
        yield "" if ino else f"the extent {id.hex()} is kept, though no file uses it"


def _check_snapshots(state: ReplicaState) -> Iterator[str]:
    history = state.tree.history
    for generation in [snapshot.generation for snapshot in history.snapshots]:
        for snapshot in history.members(history.at(generation)):
            is_whole = snapshot.dropped or history.inode_at(snapshot, snapshot.folder)
            yield "" if is_whole else f"the snapshot {quoted(snapshot.name)} has lost its folder"
    for row in _scan(state, _OLD_VERSIONS, 0):
        _, ino, born, died, keeper, parent, has_keeper, next_born, live_born, names = row
        if parent != OLD_VERSION:
            fault = "has lost its attributes"
        elif not (has_keeper and born < keeper <= died):
            fault = "is kept for no snapshot"
        elif any(later is not None and later < died for later in (next_born, live_born)):
            fault = "overlaps a later one"
        else:
            fault = "" if names or ino == ROOT_INO else "has lost its names"
        yield fault and f"an old version of {_name(state, ino)} {fault}"
    for _, _, name, ino in _scan(state, _OLD_NAMES, 0, 0, b""):
        yield "" if ino else f"the name {quoted(name)} in a snapshot leads nowhere"


def _check_trash(state: ReplicaState) -> Iterator[str]:
    for ino, nlink in _scan(state, _TRASHED, 0):
        yield "" if nlink else f"the trash counts inode {ino}, which has been removed"
    for _, name, folder in _scan(state, _QUEUED, 0):
        yield "" if folder else f"the removed file {quoted(name)} has lost its place in the trash"


def _check_totals(state: ReplicaState) -> Iterator[str]:
    for cohort in list(state.catalog.counts):
        stored = state.store.value("SELECT COUNT(*) FROM extents WHERE cohort = ?", cohort.key)
        counted = state.catalog.counts[cohort]
        yield "" if stored == counted else f"{stored} extents are counted as {counted}"


def _check_usage(state: ReplicaState) -> Iterator[str]:
    """The totals follow from the other tables, so a wrong one is corrected at once."""
    for wrong in Recount(state.store, state.tree.usage).run():
        if not wrong:
            yield ""
            continue
        stored, counted = (f"{each.size} bytes in {each.files} files" for each in wrong[2:])
        outcome = "" if state.store.refusal else "; that is corrected"
        yield (
            f"the usage of uid {wrong.uid} in {_name(state, wrong.folder)} was {stored}, "
            f"and a count gives {counted}{outcome}"
        )


def _is_in_a_loop(state: ReplicaState, ino: int) -> bool:
    return any(itertools.islice(state.tree.lineage(ino), _DEEPEST, None))


def _name(state: ReplicaState, ino: int) -> str:
    path = None if _is_in_a_loop(state, ino) else state.tree.path(ino)
    return quoted(path) if path else f"inode {ino}"
