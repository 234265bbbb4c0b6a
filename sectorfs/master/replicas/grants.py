"""Grants, and what they tell about an extent that a slave holds and the catalog lacks.

Such an extent is garbage only if this database saw it released, or saw its grant closed. If the
database turns out to be behind the slaves, it forgets its earlier grants, so the extents that it
never knew go to quarantine. Earlier extents that it releases go there too until an admin accepts
the database, since the right database may still need them.

Only open grants have rows. Grants are numbered in series, so a closed one is known by its number.
"""

import enum
import logging
import os
from collections.abc import Sequence

from sectorfs.errors import Fenced
from sectorfs.master.meta.store.store import Store
from sectorfs.protocol.extents import EXTENT_ID_BYTES, GRANT_ID_BYTES

log = logging.getLogger(__name__)

TERM_ID_BYTES = 8
_COUNT_BYTES = 3  # of a grant's id, after its series' prefix
_PREFIX_BYTES = GRANT_ID_BYTES - _COUNT_BYTES
_LAST_COUNT = 256**_COUNT_BYTES - 1
_BEHIND = "behind_the_slaves"
_CLOSED = b""
_SERVING = -1
_ALLOWED_FOR = (1 << 63) - 1


class Unrecorded(enum.Enum):
    """What an extent is, if a slave holds it and the catalog lacks it."""

    PENDING = enum.auto()  # may yet be committed
    GARBAGE = enum.auto()
    UNKNOWN = enum.auto()


class GrantTable:
    """Opens and closes grants, keeps tombstones, and notices if the database is out of date."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._term = os.urandom(TERM_ID_BYTES)
        self._may_have_ownerless = True  # tombstones whose grant this database has forgotten
        self.is_behind = bool(store.setting(_BEHIND))
        with store.transaction():
            sql = "UPDATE terms SET last_commit = ? WHERE last_commit = ?"
            store.write(sql, store.committed, _SERVING)
            store.write("INSERT INTO terms VALUES (?, ?)", self._term, _SERVING)
            if store.setting("restored"):
                store.set_setting("restored", b"")
                self._forget_earlier()

    @property
    def watermark(self) -> bytes:
        """The term and the latest commit. Slaves store it, and show it when they register."""
        return self._term + self._store.committed.to_bytes(8)

    def check_watermark(self, watermark: bytes, slave: str) -> None:
        """Marks the database as behind if the slave has seen a commit that it lacks."""
        term, commit = watermark[:TERM_ID_BYTES], int.from_bytes(watermark[TERM_ID_BYTES:])
        if not watermark or term == self._term:
            return
        last = self._store.value("SELECT last_commit FROM terms WHERE id = ?", term)
        if last is not None and commit <= last:
            return
        with self._store.transaction():
            self._store.write("DELETE FROM terms WHERE id = ?", term)
            self._store.write("INSERT INTO terms VALUES (?, ?)", term, _ALLOWED_FOR)
            self.fall_behind(slave)

    def fall_behind(self, slave: str) -> None:
        log.warning(
            "%s has seen changes that this database lacks: it is new, restored or an old copy. "
            "No earlier data is deleted until `sector fsck --purge` accepts it",
            slave,
        )
        with self._store.transaction():
            self._forget_earlier()
            self._store.set_setting(_BEHIND, b"yes")
        self.is_behind = True

    def accept_database(self) -> None:
        self._store.set_setting(_BEHIND, b"")
        self.is_behind = False

    def is_protected(self, extent: bytes) -> bool:
        """Whether it must stay on the slaves, whatever this database says of it."""
        return self.is_behind and self._owner(extent[:GRANT_ID_BYTES]) is None

    def open(self, session: bytes) -> bytes:
        # Each term has its own series, since a copy of the database may count on by itself.
        sql = "SELECT prefix, issued FROM grant_series WHERE term = ? AND issued < ?"
        series = self._store.row(sql, self._term, _LAST_COUNT)
        prefix, issued = series or (os.urandom(_PREFIX_BYTES), 0)
        self._store.write(
            "INSERT INTO grant_series VALUES (?, ?, ?) "
            "ON CONFLICT (prefix) DO UPDATE SET issued = excluded.issued",
            prefix,
            issued + 1,
            self._term,
        )
        grant: bytes = prefix + (issued + 1).to_bytes(_COUNT_BYTES)
        self._store.write("INSERT INTO grants VALUES (?, ?, ?)", grant, session, self._term)
        return grant

    def check_open(self, grant: bytes, session: bytes | None) -> None:
        owner = self._owner(grant)
        if not owner or session not in (None, owner):
            raise Fenced("the grant to write is closed, or is another session's")

    def not_open(self, extents: Sequence[bytes]) -> list[bytes]:
        """Those of the extents whose grant is not open."""
        still_open = set(filter(self._owner, {extent[:GRANT_ID_BYTES] for extent in extents}))
        return [extent for extent in extents if extent[:GRANT_ID_BYTES] not in still_open]

    def of_session(self, session: bytes) -> list[bytes]:
        return self._store.column("SELECT id FROM grants WHERE session = ?", session)

    def close(self, grant: bytes, session: bytes) -> bool:
        """Returns whether the grant was open."""
        if self._owner(grant) != session:
            return False
        if self._was_issued(grant):
            self._store.write("DELETE FROM grants WHERE id = ?", grant)
        else:  # from before there were series
            self._store.write("UPDATE grants SET session = ? WHERE id = ?", _CLOSED, grant)
        last = grant.ljust(EXTENT_ID_BYTES, b"\xff")
        self._store.write("DELETE FROM tombstones WHERE extent BETWEEN ? AND ?", grant, last)
        return True

    def add_tombstone(self, extent: bytes) -> None:
        """Records a release. Otherwise the extent's receipts could commit it again once deleted."""
        if (owner := self._owner(extent[:GRANT_ID_BYTES])) != _CLOSED:
            self._store.write("INSERT INTO tombstones VALUES (?)", extent)
            self._may_have_ownerless |= owner is None

    def drop_ownerless_tombstones(self) -> None:
        """Drops the tombstones of forgotten grants. Call it once no slave has anything to delete.

        Nothing can be committed under a forgotten grant, so its tombstones serve only to tell
        garbage from unknown extents.
        """
        if self._may_have_ownerless and not self.is_behind:
            self._may_have_ownerless = False
            self._store.write(
                "DELETE FROM tombstones "
                f"WHERE substr(extent, 1, {GRANT_ID_BYTES}) NOT IN (SELECT id FROM grants)"
            )

    def has_tombstone(self, extent: bytes) -> bool:
        return bool(self._store.row("SELECT 1 FROM tombstones WHERE extent = ?", extent))

    def classify(self, extent: bytes) -> Unrecorded:
        if self.is_protected(extent):
            return Unrecorded.UNKNOWN
        owner = self._owner(extent[:GRANT_ID_BYTES])
        if owner == _CLOSED or self.has_tombstone(extent):
            return Unrecorded.GARBAGE
        return Unrecorded.PENDING if owner else Unrecorded.UNKNOWN

    def _owner(self, grant: bytes) -> bytes | None:
        owner: bytes | None = self._store.value("SELECT session FROM grants WHERE id = ?", grant)
        return _CLOSED if owner is None and self._was_issued(grant) else owner

    def _was_issued(self, grant: bytes) -> bool:
        sql = "SELECT issued FROM grant_series WHERE prefix = ?"
        issued = self._store.value(sql, grant[:_PREFIX_BYTES]) or 0
        return 0 < int.from_bytes(grant[_PREFIX_BYTES:]) <= issued

    def _forget_earlier(self) -> None:
        self._store.write("DELETE FROM grants WHERE term <> ?", self._term)
        self._store.write("DELETE FROM grant_series WHERE term <> ?", self._term)
        self._may_have_ownerless = True
