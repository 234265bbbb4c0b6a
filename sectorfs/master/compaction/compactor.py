"""Keeps files that are written in small pieces quick to read, and gives their dead space back.

Every slave that is to hold a new extent builds it from the old slices, mostly from its own disk.
Only when all have synced it does it replace the slices that are still in place. So no byte ever
has fewer copies than before, and no writer waits.
"""

import contextlib
import errno
import functools
import logging
from collections import Counter
from collections.abc import Iterable, Sequence

import trio
from cachetools import LRUCache

from sectorfs.base.tasks import open_tasks
from sectorfs.errors import SectorError
from sectorfs.master.compaction import plan as plan
from sectorfs.master.compaction.plan import Rewrite
from sectorfs.master.fs.contents import FileContents
from sectorfs.master.meta.changes import ContentChanged, ExtentThinned
from sectorfs.master.meta.inode import OLD_VERSION
from sectorfs.master.meta.maps import ALL, FileMaps
from sectorfs.master.replicas.catalog import ReplicaPolicy
from sectorfs.master.replicas.pacing import Turns
from sectorfs.master.replicas.placement import durable_count, spread, wanted
from sectorfs.master.replicas.registry import Slave, hosts_of
from sectorfs.master.replicas.service import Replicas
from sectorfs.protocol.data import BuildExtent, Written
from sectorfs.protocol.extents import NewExtent, Slice
from sectorfs.protocol.namespace import WORK_INO

log = logging.getLogger(__name__)

SESSION = b"compaction"  # owns the grants
DELAY_SECONDS = 3.0  # from a write to the review, so that one rewrite serves many writes
RETRY_SECONDS = 15.0
REST_PER_SLICE = 0.0005  # a file with many slices is reviewed less often
GRANT_SECONDS = 60.0
BUILD_SECONDS = 120.0
PAGE = 2048  # slices
MAX_WAITING = 1 << 17  # files; the next sweep finds any more
FIRST_WRITTEN = 2  # the version of a new file after one commit
SMALL_FILE = 64 << 10
SWEEP_PAGE = 256
SWEEP_PAUSE = 0.2
SWEEP_SECONDS = 6 * 3600.0


class Compactor:
    """Reviews files a little after they change, and has slaves build their new extents."""

    def __init__(self, replicas: Replicas, maps: FileMaps, contents: FileContents) -> None:
        self._replicas = replicas
        self._state = replicas.state
        self._store = replicas.state.store
        self._maps = maps
        self._contents = contents
        self._waiting: dict[int, float] = {}  # when each file is due
        self._thinned: set[bytes] = set()
        # Extents whose slices have been listed since they last lost one, each with the file whose
        # review is to empty it, or 0. A bundle has hundreds of files, and one listing serves all.
        self._listed: LRUCache[bytes, int] = LRUCache(MAX_WAITING)
        self._grant: tuple[bytes, float] | None = None  # its id, and when it is to close
        self._turns = Turns()
        self._obstacle = ""  # the last that was logged
        self._store.changes.subscribe_after((ContentChanged, ExtentThinned), self._note_changes)

    async def run(self) -> None:
        self._close_grant()
        async with open_tasks() as nursery:
            nursery.start_soon(self._sweep)
            while True:
                await trio.sleep(DELAY_SECONDS / 3)
                while self._thinned:
                    for ino in self._state.catalog.files_of(self._thinned.pop(), limit=1):
                        self._note_file(ino)
                    await self._turns.give_way()
                now = trio.current_time()
                for ino in [ino for ino, due in self._waiting.items() if due <= now]:
                    try:
                        await self._review(ino)
                    except Exception:  # a master is worth more than a tidy file
                        log.exception("the compaction of inode %d met a bug", ino)
                    await self._turns.give_way()
                if self._grant and (self._grant[1] < now or not self._waiting):
                    self._close_grant()

    def _note_file(self, ino: int, delay: float = DELAY_SECONDS) -> None:
        if ino not in self._waiting and len(self._waiting) < MAX_WAITING:
            self._waiting[ino] = trio.current_time() + delay

    def _note_changes(self, changes: list[ContentChanged | ExtentThinned]) -> None:
        for change in changes:
            if isinstance(change, ContentChanged):
                # A small file's first commit leaves little to merge, and nothing dead.
                if change.inode.version != FIRST_WRITTEN or change.inode.size > SMALL_FILE:
                    self._note_file(change.inode.ino)
            else:
                self._listed.pop(change.extent, None)
                if len(self._thinned) < MAX_WAITING:
                    self._thinned.add(change.extent)

    async def _sweep(self) -> None:
        """Finds what was waiting when an earlier master stopped."""
        sql = (
            "SELECT s.ino, s.length, e.length, e.id FROM slices s "
            "JOIN extents e ON e.id = s.extent WHERE s.ino > ? ORDER BY s.ino LIMIT ?"
        )
        await trio.sleep(DELAY_SECONDS)
        while True:
            after = 0
            while rows := self._store.rows(sql, after, SWEEP_PAGE):
                after = rows[-1][0]
                counts = Counter(ino for ino, *_ in rows)
                # The review of one of a bundle's files covers the others.
                partly_used = {id: ino for ino, length, whole, id in rows if length < whole}
                fragmented = [ino for ino, count in counts.items() if count >= plan.LEAST_SLICES]
                for ino in (*partly_used.values(), *fragmented, after):
                    self._note_file(ino)
                await trio.sleep(SWEEP_PAUSE)
            await trio.sleep(SWEEP_SECONDS)

    async def _review(self, ino: int) -> None:
        del self._waiting[ino]
        start, seen, changed = 0, 0, False
        try:
            while start < ALL:
                pieces = self._maps.read(ino, start, ALL, PAGE)
                for rewrite in await self._plan(ino, pieces):
                    await self._rewrite(rewrite)
                    changed = True
                start, seen = pieces[-1].end if len(pieces) == PAGE else ALL, seen + len(pieces)
        except SectorError as error:
            if error.errno not in (errno.EBUSY, errno.ESTALE) and str(error) != self._obstacle:
                log.info("compaction waits: %s", error)
                self._obstacle = str(error)
            self._waiting[ino] = trio.current_time() + RETRY_SECONDS
            return
        if changed or ino in self._waiting:
            self._waiting[ino] = trio.current_time() + DELAY_SECONDS + seen * REST_PER_SLICE

    async def _plan(self, ino: int, pieces: list[Slice]) -> list[Rewrite]:
        if len(pieces) == 1 and self._listed.get(pieces[0].extent, ino) != ino:
            return []
        used: Counter[bytes] = Counter()
        for piece in pieces:
            used[piece.extent] += piece.length
        lengths = {id: found.length for id, found in self._state.catalog.find_all([*used]).items()}
        wasteful = [id for id, length in lengths.items() if plan.is_wasteful(used[id], length)]
        if len(lengths) < len(used) or not (wasteful or len(pieces) >= plan.LEAST_SLICES):
            return []
        inode = self._state.tree.get(ino)
        if inode.scratch:
            return []
        # Merging an old version would give it a copy of the bytes that it shares with the others.
        if inode.parent != OLD_VERSION and (rewrites := plan.merges(ino, pieces, lengths)):
            return rewrites
        found = []
        for extent in wasteful:
            if self._listed.get(extent, ino) == ino:
                slices = self._slices_of(extent)
                is_kept = not plan.is_worth_emptying(lengths[extent], slices)
                self._listed[extent] = 0 if is_kept else ino
                found.append((lengths[extent], slices))
                await self._turns.give_way()
        await self._turns.give_way()
        return plan.evacuations(found)

    def _slices_of(self, extent: bytes) -> list[tuple[int, Slice]]:
        """The extent's slices, or none if a job pins it, since moving them would free nothing."""
        rows = self._store.rows(
            "SELECT s.ino, s.position, s.length, s.extent_offset, i.scratch FROM slices s "
            "JOIN inodes i ON i.ino = s.ino WHERE s.extent = ?",
            extent,
        )
        if any(row[4] for row in rows):
            return []
        return [(ino, Slice(at, length, extent, offset)) for ino, at, length, offset, _ in rows]

    async def _rewrite(self, rewrite: Rewrite) -> None:
        files = {move.ino for move in rewrite.moves}
        if any(self._state.tree.is_below(ino, WORK_INO) for ino in files):
            raise SectorError(errno.EBUSY, "a job is still using it")
        if any(self._state.grants.is_protected(piece.extent) for piece in rewrite.sources):
            raise SectorError(errno.EAGAIN, "the database is behind the slaves")
        targets = self._targets(rewrite, files)
        adopted = False
        try:
            extent = await self._build(rewrite, targets)
            for move in rewrite.moves:
                adopted |= self._swap(move, extent)
                await self._turns.give_way()
        finally:
            if not adopted:
                with contextlib.suppress(SectorError):
                    self._close_grant()  # which deletes what was built

    def _targets(self, rewrite: Rewrite, files: Iterable[int]) -> list[Slave]:
        """Chooses the slaves that build the new extent, by preference those that hold its sources.

        They must be at least as many, and as widely spread, as the holders of any source.
        """
        state, registry = self._state, self._state.registry
        policy = functools.reduce(ReplicaPolicy.joined, map(state.policies.of_content, files))
        sources = state.catalog.find_all([piece.extent for piece in rewrite.sources])
        held: Counter[int] = Counter()
        for piece in rewrite.sources:
            if piece.extent not in sources:
                raise SectorError(errno.ESTALE, "it has changed")
            held.update(dict.fromkeys(sources[piece.extent].cohort.holders, piece.length))
        candidates = [slave for slave in registry.writable if slave.room >= rewrite.length]
        candidates.sort(key=lambda slave: (-held[slave.id], -slave.room))
        count = wanted(policy, registry)
        targets = spread(candidates, count, policy.sites)
        new = _spread_of(targets, policy, count)
        for cohort in {extent.cohort for extent in sources.values()}:
            holders = [slave for slave in registry.among(cohort.holders) if not slave.gone]
            if not any(slave.up for slave in holders):
                raise SectorError(errno.EAGAIN, "some of the data has no live copy")
            if any(map(int.__lt__, new, _spread_of(holders, policy, count))):
                raise SectorError(errno.EAGAIN, "copies would be fewer or less spread")
        if len(targets) < durable_count(policy, registry):
            raise SectorError(errno.EAGAIN, "too few slaves have room")
        return targets

    async def _build(self, rewrite: Rewrite, targets: Sequence[Slave]) -> NewExtent:
        if self._grant is None:
            opened = self._replicas.open_grant(SESSION)
            self._grant = (opened.id, trio.current_time() + GRANT_SECONDS)
            await self._store.synced()
        grant = self._replicas.renew_grant(SESSION, self._grant[0])
        extent = grant.new_extent_id()
        built: list[Written] = []

        async def build_on(slave: Slave) -> None:
            layout = self._replicas.locate(rewrite.sources, 0, rewrite.length, slave.info.host)
            connection = self._replicas.slave_connection(slave.id)
            built.append(await connection.call(BuildExtent(extent, layout)))

        with trio.move_on_after(BUILD_SECONDS):
            async with open_tasks() as nursery:
                for slave in targets:
                    nursery.start_soon(build_on, slave)
        if len(built) < len(targets) or len({copy.checksum for copy in built}) > 1:
            raise SectorError(errno.EIO, "the slaves did not all build the same extent")
        receipts = [copy.receipt for copy in built]
        return NewExtent(extent, rewrite.length, built[0].checksum, True, receipts)

    def _swap(self, move: plan.SliceMove, extent: NewExtent) -> bool:
        current = self._maps.read(move.ino, move.pieces[0].position, move.pieces[-1].end)
        swapped = False
        for old, offset in plan.still_in_place(move, current):
            new = Slice(old[0].position, old[-1].end - old[0].position, extent.id, offset)
            swapped |= self._contents.swap_slices(move.ino, old, [new], [extent])
        return swapped

    def _close_grant(self) -> None:
        self._grant = None
        with self._store.transaction():
            self._replicas.close_grants(SESSION)


def _spread_of(slaves: Sequence[Slave], policy: ReplicaPolicy, most: int) -> list[int]:
    sites = {slave.location.site for slave in slaves}
    racks = {slave.location for slave in slaves}
    counts = (slaves, hosts_of(slaves), racks, sites, sites & {*policy.sites})
    return [min(len(each), most) for each in counts]
