"""Space that is about to be free, or could be: that of removed files, and that of the trash."""

from collections.abc import Callable

from sectorfs.master.meta.store.store import Store
from sectorfs.master.meta.tree import Tree
from sectorfs.master.replicas.catalog import ReplicaPolicy
from sectorfs.master.replicas.placement import durable_count, wanted
from sectorfs.master.replicas.registry import Slave, SlaveRegistry
from sectorfs.protocol.cluster import TrashSize
from sectorfs.protocol.extents import MAX_EXTENT

ERASED_WITHIN_NANOSECONDS = 5 * 10**9  # a removed file that stays longer is held open
HEADROOM_SHARE = 10  # the trash leaves one part in so many of a slave's space free
MOST_HEADROOM = 4 << 30


class SpaceShortage:
    """Tells writers when to wait for space, and the trash how much of it to give up."""

    def __init__(self, store: Store, tree: Tree, registry: SlaveRegistry) -> None:
        self.trash: Callable[[], TrashSize] = lambda: TrashSize(0, 0)
        self.has_waiting_writer = False
        self._store = store
        self._tree = tree
        self._registry = registry

    def awaiting_deletions(self) -> list[Slave]:
        """Slaves that are short of room only until pending deletions end. A writer should wait."""
        tight = [s for s in self._registry.slaves.values() if s.willing and s.room < MAX_EXTENT]
        if not tight or self.trash().size:
            return tight
        just_removed = self._just_removed()
        return [
            slave for slave in tight if slave.room < just_removed + slave.backlog.deletion_bytes
        ]

    def bytes_short(self) -> int:
        """How many bytes of files the trash should give up now."""
        short = self._lacking() if self.trash().size else 0
        self.has_waiting_writer &= short > 0
        return max(0, short - self._just_removed()) if short else 0

    def _lacking(self) -> int:
        """Enough slaves for a file's copies must have their headroom, and so must all together."""
        registry, default = self._registry, ReplicaPolicy(0)
        everyone = registry.slaves.values()
        is_one_away = any(not (slave.up or slave.gone or slave.draining) for slave in everyone)
        lacks = sorted(self._lack_of(slave) for slave in everyone if slave.willing)
        if not lacks or (is_one_away and not self.has_waiting_writer):
            return 0
        copies = min(len(lacks), max(wanted(default, registry), durable_count(default, registry)))
        return max(0, lacks[copies - 1], sum(lacks) // copies)

    def _lack_of(self, slave: Slave) -> int:
        headroom = min(slave.vitals.total // HEADROOM_SHARE, MOST_HEADROOM)
        if self.has_waiting_writer:
            headroom = max(headroom, MAX_EXTENT)
        return headroom - slave.room - slave.backlog.deletion_bytes

    def _just_removed(self) -> int:
        return int(
            self._store.value(
                "SELECT COALESCE(SUM(allocated), 0) FROM inodes "
                "WHERE ino IN (SELECT ino FROM orphans) AND ctime > ?",
                self._tree.now() - ERASED_WITHIN_NANOSECONDS,
            )
        )
