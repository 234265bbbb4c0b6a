"""Which record is where: the catalog, the packs, and the upkeep that keeps the two in step."""

import contextlib
import errno
import logging
import os
import sqlite3
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator
from pathlib import Path

from sectorfs.base.atomic import sync_folder
from sectorfs.protocol.extents import EXTENT_ID_BYTES
from sectorfs.slave.volume.catalog import CatalogDatabase
from sectorfs.slave.volume.packs import OpenPack
from sectorfs.slave.volume.records import OWN_FILE, CatalogEntry, find_records, read_header

log = logging.getLogger(__name__)

_SUBFOLDERS = "0123456789abcdef"  # folders of large extents, by the id's last digit
_GARBLED = (sqlite3.Error, ValueError, TypeError)  # what damaged pages can make a query raise
_LEAST_WASTE = 512 << 10  # that is worth sealing a pack early for


class Index:
    """Finds, adds and removes records, and rebuilds the catalog if it is damaged.

    It is safe in any thread. A failure of the catalog is raised as an OSError.
    """

    def __init__(self, folder: Path, salt: int) -> None:
        self._folder = folder
        self._salt = salt
        self._lock = threading.RLock()
        self._open: list[OpenPack] = []
        self._live: Counter[int] = Counter()  # bytes, by pack
        self._sizes: dict[int, int] = {}  # of the packs' files
        self._last_pack = 0
        self._failure: Exception | None = None
        self.used = 0  # bytes, dead ones in packs included
        self.on_replaced: Callable[[], None] = lambda: None  # an entry has changed or gone
        self._make_folders()
        self._recover(damaged=False)

    def remake_folders(self) -> None:
        """If a folder was removed, the next `recover_if_failed` lists the records afresh."""
        if self._make_folders():
            with self._lock:
                self._failure = OSError(errno.ENOENT, "a folder of extents was removed")

    def path_of(self, entry: CatalogEntry) -> str:
        if entry.pack:
            return f"{self._folder}/packs/{entry.pack:010}"
        name = entry.id.hex()
        return f"{self._folder}/extents/{name[-1]}/{name}"

    @contextlib.contextmanager
    def locked(self) -> Iterator[CatalogDatabase]:
        with self._lock:
            try:
                yield self._sound_catalog()
            except _GARBLED as error:
                raise self._failed(error) from error

    def get(self, extent: bytes) -> CatalogEntry | None:
        with self._lock:  # `locked` costs more than the query, and every request comes here
            try:
                return self._sound_catalog().get(extent)
            except _GARBLED as error:
                raise self._failed(error) from error

    def replace(self, old: CatalogEntry | None, new: CatalogEntry | None) -> bool:
        """Does nothing, and returns False, unless `old` is what the catalog has."""
        either = old or new
        assert either
        with self.locked() as catalog:
            if catalog.get(either.id) != old:
                return False
            if new:
                catalog.put(new)
            else:
                catalog.remove(either.id)
            for entry, sign in ((old, -1), (new, 1)):
                if entry:
                    self._live[entry.pack] += sign * entry.size
                    self.used += 0 if entry.pack else sign * entry.size
            if old:
                self.on_replaced()
            return True

    def add_to_pack(self, entry: CatalogEntry, record: bytes, sync: bool) -> bool:
        """Stores and lists a new extent. Returns False if another has taken its id meanwhile."""
        pack, offset = self._append(record)
        try:
            if sync:
                pack.sync(offset)
            with self._lock:
                added = self._sound_catalog().add(CatalogEntry(*entry[:3], pack.number, offset))
                self._live[pack.number] += len(record) * added
                return added
        except _GARBLED as error:
            raise self._failed(error) from error
        finally:
            with self._lock:
                pack.unlisted.remove(offset)

    @contextlib.contextmanager
    def appended(self, records: bytes) -> Iterator[tuple[int, int]]:
        """Appends and syncs `records`, and gives their pack and offset.

        The caller must enter them in the catalog within the `with` block.
        """
        pack, offset = self._append(records)
        try:
            pack.sync(offset)
            yield pack.number, offset
        finally:
            with self._lock:
                pack.unlisted.remove(offset)

    def commit(self) -> None:
        with self.locked() as catalog:
            finished = [pack for pack in self._open if pack.sealed and not pack.unlisted]
            if finished or catalog.changed:
                for pack in self._open:
                    catalog.set_indexed(pack.number, pack.indexed)
                catalog.commit()
            for pack in finished:
                self._open.remove(pack)
                pack.close()

    def wasteful_packs(self, share: float) -> list[int]:
        """Those of which more than `share` is dead, the emptiest first."""
        with self._lock:
            for pack in self._open:
                dead = pack.end - self._live[pack.number]
                pack.sealed |= dead > max(_LEAST_WASTE, share * pack.end) and not pack.unlisted
            self.commit()
            closed = self._sizes.keys() - {pack.number for pack in self._open}
            wasteful = [n for n in closed if self._live[n] <= (1 - share) * self._sizes[n]]
            return sorted(wasteful, key=self._live.__getitem__)

    def remove_pack(self, pack: int) -> list[bytes]:
        """Returns the extents that were still in it."""
        with self.locked() as catalog:
            lost = catalog.ids_in(pack)
            for each in self._open:
                each.sealed |= each.number == pack
            catalog.remove_pack(pack)
            self.commit()
            self._pack_path(pack).unlink(missing_ok=True)
            self.used -= self._sizes.pop(pack, 0)
            del self._live[pack]
            return lost

    def shorten_pack(self, pack: int, size: int) -> None:
        """Frees the end of a closed pack, whose records have moved."""
        with self.locked() as catalog:
            self.commit()
            if size < self._sizes.get(pack, 0):
                os.truncate(self._pack_path(pack), size)
                catalog.set_indexed(pack, size)
                self.used -= self._sizes[pack] - size
                self._sizes[pack] = size

    def recover_if_failed(self) -> bool:
        """Returns whether the catalog had failed, and has now been recovered."""
        with self._lock:
            if not self._failure or any(pack.unlisted for pack in self._open):
                return False
            log.warning("the catalog in %s failed: %s", self._folder, self._failure)
            self._catalog.close()
            while self._open:
                self._open.pop().close()
            self._recover(damaged=not _is_disks_fault(self._failure))
            self._failure = None
            return True

    def close(self) -> None:
        with self._lock:
            for pack in self._open:
                pack.sealed = True
            with contextlib.suppress(OSError):
                self.commit()
            self._catalog.close()

    def _make_folders(self) -> bool:
        """Returns whether any was missing."""
        names = ["packs", "extents", *(f"extents/{digit}" for digit in _SUBFOLDERS)]
        missing = [self._folder / name for name in names if not (self._folder / name).is_dir()]
        for path in missing:
            path.mkdir()
            sync_folder(path.parent)
        return bool(missing)

    def _sound_catalog(self) -> CatalogDatabase:
        if self._failure:
            raise self._failure.with_traceback(None)
        return self._catalog

    def _failed(self, error: Exception) -> OSError:
        self._failure = error
        full = getattr(error, "sqlite_errorname", "") == "SQLITE_FULL"
        return OSError(errno.ENOSPC if full else errno.EIO, f"the catalog failed: {error}")

    def _append(self, records: bytes) -> tuple[OpenPack, int]:
        with self._lock:
            if not self._open or self._open[-1].sealed:
                # By the clock, so that no catalog, however stale, has seen the number.
                self._last_pack = max(self._last_pack + 1, int(time.time()))
                self._open.append(OpenPack(self._pack_path(self._last_pack), self._last_pack))
            pack = self._open[-1]
            offset = pack.append(records)
            self.used += pack.size - self._sizes.get(pack.number, 0)
            self._sizes[pack.number] = pack.size
            return pack, offset

    def _pack_path(self, pack: int) -> Path:
        return Path(self.path_of(CatalogEntry(b"", 0, 0, pack)))

    def _recover(self, *, damaged: bool) -> None:
        path = self._folder / "catalog.db"
        try:
            if damaged:
                for file in self._folder.glob("catalog.db*"):
                    file.unlink()
            self._load(path)
        except (*_GARBLED, OSError) as error:
            log.warning("cannot load %s, so it is rebuilt: %s", path, error)
            if damaged or _is_disks_fault(error):
                self._load(":memory:")  # a disk that takes no writes can still be read from
            else:
                self._recover(damaged=True)

    def _load(self, path: Path | str) -> None:
        self._catalog = CatalogDatabase(path)
        try:
            self._recover_packs()
            self._recover_files()
            self._catalog.commit()
            self._live = Counter(self._catalog.live_bytes())
            self.used = self._live[OWN_FILE] + sum(self._sizes.values())
        except BaseException:
            self._catalog.close()
            raise

    def _recover_packs(self) -> None:
        indexed = self._catalog.indexed_bytes()
        with os.scandir(self._folder / "packs") as files:
            self._sizes = {int(f.name): f.stat().st_size for f in files if f.name.isdecimal()}
        self._last_pack = max([self._last_pack, *indexed, *self._sizes])
        for pack in indexed.keys() - self._sizes.keys():
            self._catalog.remove_pack(pack)
        for pack, size in sorted(self._sizes.items()):
            if size > (start := indexed.get(pack, 0)):
                with self._pack_path(pack).open("rb") as file:
                    os.fsync(file.fileno())  # the process that wrote it may have died too soon
                    file.seek(start)
                    for entry in find_records(file.read(), pack, start, self._salt):
                        held = self._catalog.get(entry.id)
                        if not held or held[:3] == entry[:3]:
                            self._catalog.put(entry)
                self._catalog.set_indexed(pack, size)

    def _recover_files(self) -> None:
        unseen = set(self._catalog.ids_in(OWN_FILE))
        for digit in _SUBFOLDERS:
            folder = self._folder / "extents" / digit
            sync_folder(folder)
            for extent in filter(None, map(_extent_named, os.listdir(folder))):
                if extent in unseen:
                    unseen.remove(extent)
                else:
                    self._catalog.put(self._describe_file(extent))
        for extent in unseen:
            self._catalog.remove(extent)

    def _describe_file(self, extent: bytes) -> CatalogEntry:
        unreadable = CatalogEntry(extent, 0, 0, bad=True)
        with contextlib.suppress(OSError), open(self.path_of(unreadable), "rb") as file:
            header = read_header(file.fileno(), self._salt)
            if header and header.id == extent:
                return header
        return unreadable


def _is_disks_fault(error: Exception) -> bool:
    """As opposed to damage in the catalog."""
    causes = ("SQLITE_FULL", "SQLITE_IOERR", "SQLITE_READONLY", "SQLITE_CANTOPEN")
    return isinstance(error, OSError) or getattr(error, "sqlite_errorname", "").startswith(causes)


def _extent_named(name: str) -> bytes | None:
    try:
        return bytes.fromhex(name) if len(name) == 2 * EXTENT_ID_BYTES else None
    except ValueError:
        return None
