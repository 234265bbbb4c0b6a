"""The stored sums of what each user owns below each folder.

A change counts in every folder above it, and a statement for each would cost more than the change.
So a commit only appends one row to a log, with its charges. Every few hundred commits, the log is
added to the table and emptied. A total is always the table's row plus the log, so it is exact after
a crash, a failover or a restore.
"""

import logging
from collections.abc import Callable, Hashable, Iterable
from typing import NamedTuple, TypeVar

import msgspec

from sectorfs.master.meta.store.database import Statement
from sectorfs.master.meta.store.store import Store

log = logging.getLogger(__name__)

LONGEST_LOG = 2048  # mentions of a folder
_ADD = (
    "INSERT INTO folder_usage VALUES (?, ?, ?, ?, ?, ?) ON CONFLICT (folder, uid) DO UPDATE SET "
    "size = folder_usage.size + excluded.size, files = folder_usage.files + excluded.files, "
    "linked = folder_usage.linked + excluded.linked, "
    "policies = folder_usage.policies + excluded.policies"
)
_DROP_IF_EMPTY = (
    "DELETE FROM folder_usage WHERE folder = ? AND uid = ? "
    "AND size = 0 AND files = 0 AND linked = 0 AND policies = 0"
)
_SELECT = "SELECT uid, size, files, linked, policies FROM folder_usage WHERE folder = ?"

Folders = tuple[int, ...]
# The folders that it counts in, the owner, and then the fields of `Amounts`.
Charge = tuple[Folders, int, int, int, int, int]
Key = TypeVar("Key", bound=Hashable)

_encode = msgspec.msgpack.Encoder().encode


class Amounts(NamedTuple):
    """What lies below a folder. A file with several names there counts once."""

    size: int = 0  # of one copy, without holes
    files: int = 0  # inodes of every kind
    linked: int = 0  # files that also have a name outside the folder
    policies: int = 0  # inodes that set their own copies or sites


def add_to(
    sums: dict[Key, list[int]], key: Key, size: int, files: int, linked: int, policies: int
) -> None:
    if found := sums.get(key):
        found[0] += size
        found[1] += files
        found[2] += linked
        found[3] += policies
    else:
        sums[key] = [size, files, linked, policies]


class UsageTotals:
    """Takes charges and gives totals. It is the store's `RowBuffer` for the log."""

    table = "usage_log"  # no statement but those here may name it

    def __init__(self, store: Store) -> None:
        self.on_charge: Callable[[Folders, int, int, int], None] | None = None  # uid, size, files
        self.uncommitted: list[Charge] = []
        self.followers: list[Callable[[list[Charge]], None]] = []  # of each commit's charges
        self._store = store
        self._undo = self.uncommitted.pop
        # The log's charges are kept as they came, until a reader has them summed by folder.
        self._logged: dict[tuple[Folders, int], list[int]] = {}
        self._summed: dict[int, dict[int, list[int]]] = {}  # by folder and owner
        self._log_length = self._length_seen = self._last_id = 0
        self.need_recount = not store.row("SELECT 1 FROM folder_usage LIMIT 1")
        is_damaged = False
        for self._last_id, row in store.rows("SELECT id, charges FROM usage_log ORDER BY id"):
            try:
                self._note_logged(msgspec.msgpack.decode(row, type=list[Charge]))
            except (msgspec.DecodeError, TypeError):
                is_damaged = True
        self.need_recount = is_damaged or (self.need_recount and not self._last_id)
        if is_damaged:
            log.warning("the log of usage is damaged, so all files are counted again")
            self._log_length = LONGEST_LOG

    def charge(
        self, folders: Folders, uid: int, size: int, files: int, linked: int, policies: int
    ) -> None:
        """Adds to the totals of exactly these folders. It must be called in a transaction."""
        self.uncommitted.append((folders, uid, size, files, linked, policies))
        self._store.write_later(self, self._undo)
        if self.on_charge:
            self.on_charge(folders, uid, size, files)

    def of(self, folder: int, uid: int | None = None) -> Amounts:
        """For one owner, or for all."""
        if uid is not None:
            return self.by_owner(folder).get(uid, Amounts())
        return Amounts(*map(sum, zip(*self.by_owner(folder).values(), strict=True)))

    def by_owner(self, folder: int, *, only_committed: bool = False) -> dict[int, Amounts]:
        sums = {uid: amounts for uid, *amounts in self._store.rows(_SELECT, folder)}
        for uid, amounts in self._log_by_folder().get(folder, {}).items():
            add_to(sums, uid, *amounts)
        for charge in () if only_committed else self.uncommitted:
            if folder in charge[0]:
                add_to(sums, *charge[1:])
        return {uid: Amounts(*amounts) for uid, amounts in sums.items() if any(amounts)}

    def folders_in_log(self) -> set[int]:
        return set(self._log_by_folder())

    def empty_log_if_idle(self) -> None:
        """Adds the log to the table, unless it has grown since the last call."""
        if self._log_length and self._log_length == self._length_seen and not self.uncommitted:
            with self._store.transaction():
                for sql, values in self._empty_log():
                    self._store.write(sql, *values)
        self._length_seen = self._log_length

    def take_statements(self) -> list[Statement]:
        charges = self.uncommitted[:] if len(self.uncommitted) < 4 else _merged(self.uncommitted)
        self.uncommitted.clear()
        if not charges:
            return []
        for follower in self.followers:
            follower(charges)
        self._note_logged(charges)
        if self._log_length >= LONGEST_LOG:
            return self._empty_log()
        self._last_id += 1
        return [("INSERT INTO usage_log VALUES (?, ?)", (self._last_id, _encode(charges)))]

    def _note_logged(self, charges: Iterable[Charge]) -> None:
        for folders, uid, size, files, linked, policies in charges:
            add_to(self._logged, (folders, uid), size, files, linked, policies)
            self._log_length += len(folders) or 1

    def _log_by_folder(self) -> dict[int, dict[int, list[int]]]:
        for (folders, uid), amounts in self._logged.items():
            for folder in folders:
                add_to(self._summed.setdefault(folder, {}), uid, *amounts)
        self._logged.clear()
        return self._summed

    def _empty_log(self) -> list[Statement]:
        summed = self._log_by_folder().items()
        rows = {(folder, uid): sums for folder, owners in summed for uid, sums in owners.items()}
        self._summed, self._log_length, self._last_id = {}, 0, 0
        statements: list[Statement] = [("DELETE FROM usage_log", ())]
        for key, amounts in rows.items():
            if any(amounts):
                statements.append((_ADD, (*key, *amounts)))
                if min(amounts) < 0:
                    statements.append((_DROP_IF_EMPTY, key))
        return statements


def _merged(charges: list[Charge]) -> list[Charge]:
    sums: dict[tuple[Folders, int], list[int]] = {}
    for folders, uid, size, files, linked, policies in charges:
        add_to(sums, (folders, uid), size, files, linked, policies)
    return [(*key, s[0], s[1], s[2], s[3]) for key, s in sums.items() if any(s)]
