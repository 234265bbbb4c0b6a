"""A slave's extents. Every method blocks, and is safe in any thread.

An extent is listed only once it is whole, and if it was to be synced, on the disk. It leaves
only by `delete`. A damaged one is kept and reported, since its other blocks may be the last.
"""

import contextlib
import errno
import functools
import logging
import os
import threading
from collections import deque
from collections.abc import Iterator
from pathlib import Path

from sectorfs.base.atomic import sync_folder
from sectorfs.errors import SectorError
from sectorfs.protocol.blocks import Damaged, ExtentFile, as_damage
from sectorfs.protocol.cluster import MAX_EXTENT_IDS, SMALL_EXTENT
from sectorfs.slave.volume import records
from sectorfs.slave.volume.blobs import BlobStore
from sectorfs.slave.volume.disk import Disk
from sectorfs.slave.volume.incoming import IncomingFile
from sectorfs.slave.volume.index import Index
from sectorfs.slave.volume.records import CatalogEntry

log = logging.getLogger(__name__)

MAX_OPEN_FILES = 256


class ExtentStore:
    """Writes, reads, verifies and deletes the extents in one folder, and holds its blobs."""

    def __init__(self, folder: Path, salt: int, capacity: int | None = None) -> None:
        self._salt = salt
        self._incoming = folder / "incoming"
        self.blobs = BlobStore(folder)
        self._make_folders()
        for unfinished in (*self._incoming.iterdir(), *self.blobs.folder.glob(".*")):
            with contextlib.suppress(OSError):
                unfinished.unlink()
        self._tidying = threading.Lock()
        self._open_files: dict[bytes, tuple[CatalogEntry, ExtentFile]] = {}
        self.index = Index(folder, salt)
        self.index.on_replaced = self.close_files
        self.disk = Disk(folder, capacity, lambda: self.index.used)
        self.disk.renew_spare()
        self.corrupt_count = 0  # copies found damaged
        self.lost: deque[bytes] = deque(maxlen=16 * MAX_EXTENT_IDS)  # for the master to hear of

    def write(self, extent: bytes, content: memoryview, *, sync: bool) -> CatalogEntry:
        if len(content) > SMALL_EXTENT:
            with self.writing(extent, len(content), sync=sync) as incoming:
                incoming.add(content)
            return incoming.entry
        entry, record = records.encode_record(extent, content, self._salt)
        with self.disk.room_for(entry.length):
            if self.index.get(extent):
                self._confirm(entry, sync)
            elif not self.index.add_to_pack(entry, record, sync):
                raise _lost_race()
        return entry

    @contextlib.contextmanager
    def writing(
        self, extent: bytes, length: int, *, sync: bool, cache: bool = True, evict: bool = False
    ) -> Iterator[IncomingFile]:
        """The caller fills the file in the `with` block, and it then becomes the extent."""
        with (
            self.disk.room_for(length),
            IncomingFile(
                extent, length, self._incoming, sync=sync, direct=sync and not cache, evict=evict
            ) as incoming,
        ):
            yield incoming
            if self.index.get(extent):
                self._confirm(incoming.entry, sync)
            else:
                self._keep_files([incoming], sync, overwrite=False)

    def keep_copies(self, copies: list[tuple[CatalogEntry, memoryview]]) -> None:
        """Stores and syncs copies that the master ordered, replacing any with the same ids."""
        with contextlib.ExitStack() as stack:
            files, small = [], {}
            for entry, content in copies:
                stack.enter_context(self.disk.room_for(entry.length))
                if entry.length > SMALL_EXTENT:
                    incoming = IncomingFile(entry.id, entry.length, self._incoming, sync=True)
                    files.append(stack.enter_context(incoming))
                    incoming.add(content)
                    found = incoming.entry
                else:
                    found, small[entry] = records.encode_record(entry.id, content, self._salt)
                if found != entry:
                    raise SectorError(errno.EIO, "the source differs from what the master knows")
            self._keep_files(files, sync=True, overwrite=True)
            if small:
                with self.index.appended(b"".join(small.values())) as (pack, offset):
                    for entry in small:
                        self._publish(
                            entry._replace(pack=pack, offset=offset), None, overwrite=True
                        )
                        offset += entry.size

    def put_blob(self, name: str, content: bytes) -> None:
        with self.disk.writing():
            self._make_folders()  # if they were removed by hand, the master sends its backup again
            self.blobs.put(name, content)

    def open(self, extent: bytes) -> tuple[CatalogEntry, ExtentFile]:
        """Raises ENOENT or Damaged, and reports either.

        A large extent stays open until `close_files`, since it tends to be read in many pieces.
        """
        open_files = self._open_files  # if it is dropped meanwhile, so is what we add to it
        if found := open_files.get(extent):
            return found
        entry, descriptor = self._open(extent)
        try:
            sums = records.read_sums(functools.partial(os.pread, descriptor), entry, self._salt)
        except SectorError as error:
            os.close(descriptor)
            if isinstance(error, Damaged):
                self.mark_corrupt(entry, error)
            raise
        found = entry, ExtentFile(descriptor, entry.start, entry.length, sums)
        if not entry.pack and len(open_files) < MAX_OPEN_FILES:
            open_files[extent] = found
        return found

    def close_files(self) -> None:
        """Makes the next `open` of each extent look at the disk again."""
        self._open_files = {}

    def check(self, extent: bytes, *, verify: bool, sync: bool = False) -> CatalogEntry | None:
        """None if it is missing. With `verify`, `bad` is as the disk has it now."""
        try:
            entry, descriptor = self._open(extent, report=False)
        except Damaged:
            return CatalogEntry(extent, 0, 0, bad=True)
        except SectorError as error:
            if error.errno != errno.ENOENT:
                raise
            return None
        try:
            if sync:
                os.fsync(descriptor)
                sync_folder(Path(self.index.path_of(entry)).parent)
            if not verify:
                return entry
            records.verify(descriptor, entry, self._salt)
            if entry.bad:  # the damage was in the page cache, or has been undone
                os.posix_fadvise(descriptor, 0, 0, os.POSIX_FADV_DONTNEED)
                self.index.replace(entry, entry._replace(bad=False))
                self._report([extent])
            return entry._replace(bad=False)
        except Damaged as damage:
            self.mark_corrupt(entry, damage)
            return entry._replace(bad=True)
        finally:
            os.close(descriptor)

    def mark_corrupt(self, entry: CatalogEntry, damage: Damaged) -> None:
        """Records that a copy failed a read, and tells the master. The copy is kept."""
        if (now := self.index.get(entry.id)) and now.pack != entry.pack:
            raise SectorError(errno.EAGAIN, "the copy moved to another pack while it was read")
        if not entry.bad and self.index.replace(entry, entry._replace(bad=True)):
            self.corrupt_count += 1
            log.warning("extent %s in %s: %s", entry.id.hex(), self.index.path_of(entry), damage)
        self._report([entry.id])

    def list_after(self, extent: bytes, prefix: bytes, limit: int) -> list[bytes]:
        with self.index.locked() as catalog:
            return catalog.after(extent, prefix, limit)

    def delete(self, extents: list[bytes]) -> None:
        self.disk.use_spare_if_full()
        folders = set()
        for extent in extents:
            while entry := self.index.get(extent):
                if not entry.pack:
                    path = Path(self.index.path_of(entry))
                    path.unlink(missing_ok=True)
                    folders.add(path.parent)
                if self.index.replace(entry, None):
                    break
        for folder in folders:
            sync_folder(folder)
        self.index.commit()

    def tidy(self) -> None:
        """Commits the catalog, and rewrites a few packs that are mostly dead."""
        total, free = self.disk.space()
        with self._tidying, self.disk.writing():
            wasteful = self.index.wasteful_packs(0.5 if free > total // 10 else 0.1)
            for pack in wasteful[:16]:
                self._empty_pack(pack)
            if not wasteful:
                self.disk.renew_spare()

    def remake_folders(self) -> None:
        """Makes again those of the store's folders that somebody has removed."""
        with self.disk.writing():
            self._make_folders()
            self.index.remake_folders()

    def _make_folders(self) -> None:
        for folder in (self._incoming, self.blobs.folder):
            if not folder.is_dir():
                folder.mkdir(exist_ok=True)
                sync_folder(folder.parent)

    def _empty_pack(self, pack: int) -> None:
        """Moves its records from the last to the first, in steps that the disk has room for."""
        with self.index.locked() as catalog:
            entries = sorted(catalog.entries_in(pack), key=lambda entry: entry.offset)
        while entries:
            self.disk.use_spare_if_full()
            step = [entries.pop()]
            room = self.disk.raw_free() // 4 - step[0].size
            while entries and (room := room - entries[-1].size) > 0:
                step.append(entries.pop())
            self._move(step[::-1])
            if entries:
                self.index.shorten_pack(pack, entries[-1].offset + entries[-1].size)
        self._report(self.index.remove_pack(pack))

    def _move(self, entries: list[CatalogEntry]) -> None:
        with self.index.appended(b"".join(map(self._raw_record, entries))) as (new_pack, offset):
            for entry in entries:
                with self.index.locked():  # it may have been deleted or marked corrupt meanwhile
                    if (now := self.index.get(entry.id)) and now.pack == entry.pack:
                        self.index.replace(now, now._replace(pack=new_pack, offset=offset))
                offset += entry.size

    def _raw_record(self, entry: CatalogEntry) -> bytes:
        record = b""
        try:
            with open(self.index.path_of(entry), "rb", buffering=0) as file:
                record = os.pread(file.fileno(), entry.size, entry.offset)
        except OSError as error:
            if error.errno not in (errno.EIO, errno.ENOENT):
                raise
        if len(record) < entry.size:
            self.mark_corrupt(entry, Damaged("its record cannot be read"))
        return record.ljust(entry.size, b"\0")

    def _confirm(self, entry: CatalogEntry, sync: bool) -> None:
        """Accepts a repeated write if the stored copy matches.

        It never replaces that copy, since a writer could make checksums collide.
        """
        held = self.check(entry.id, verify=True, sync=sync)
        if held is None or held.bad or held[:3] != entry[:3]:
            raise SectorError(errno.EEXIST, "it holds other content under that id")

    def _keep_files(self, files: list[IncomingFile], sync: bool, overwrite: bool) -> None:
        folders = set()
        for incoming in files:
            incoming.finish(self._salt)
            self._publish(incoming.entry, incoming.path, overwrite)
            folders.add(Path(self.index.path_of(incoming.entry)).parent)
        for folder in folders if sync else ():
            sync_folder(folder)

    def _publish(self, entry: CatalogEntry, incoming: str | None, overwrite: bool) -> None:
        with self.index.locked():
            held = self.index.get(entry.id)
            if held and not overwrite:
                raise _lost_race()
            if incoming:
                os.rename(incoming, self.index.path_of(entry))
            elif held and not held.pack:
                Path(self.index.path_of(held)).unlink(missing_ok=True)
            self.index.replace(held, entry)

    def _open(self, extent: bytes, report: bool = True) -> tuple[CatalogEntry, int]:
        while entry := self.index.get(extent):
            try:
                return entry, os.open(self.index.path_of(entry), os.O_RDONLY)
            except FileNotFoundError:
                with self.index.locked():  # it may only have moved to another pack
                    if not os.path.exists(self.index.path_of(entry)):
                        self._drop_missing(entry)
            except OSError as error:
                if isinstance(damage := as_damage(error, "opening it"), Damaged):
                    self.mark_corrupt(entry, damage)
                raise damage from error
        if report:
            self._report([extent])
        raise SectorError(errno.ENOENT, "it holds no copy")

    def _drop_missing(self, entry: CatalogEntry) -> None:
        if self.index.replace(entry, None):
            log.warning("%s is missing", self.index.path_of(entry))
            self._report([entry.id, *(self.index.remove_pack(entry.pack) if entry.pack else ())])

    def _report(self, extents: list[bytes]) -> None:
        if extents:
            self.lost.extend(extents)
            self.disk.on_trouble()


def _lost_race() -> SectorError:
    return SectorError(errno.EAGAIN, "another write of that extent came first")
