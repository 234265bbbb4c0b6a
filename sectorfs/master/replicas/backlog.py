"""What the master has yet to ask of one connected slave.

None of it is stored, since an inventory (a full listing of the slave's extents) finds all of it
again, and each connection starts with one. So a queue that is full drops the new item, and asks for
an inventory instead.
"""

from collections.abc import Iterable
from dataclasses import dataclass, field

from sectorfs.protocol.extents import MAX_EXTENT

MAX_QUEUED = 1 << 17
GUESSED_LENGTH = MAX_EXTENT // 4


@dataclass(slots=True)
class SlaveBacklog:
    """The queues of deletions, checks and listings for one slave."""

    deletions: dict[bytes, int] = field(default_factory=dict)  # lengths, by extent
    deletion_bytes: int = 0
    suspects: set[bytes] = field(default_factory=set)  # the slave and the catalog may disagree
    # Corrupt copies stay until they are replaced. True means that their other blocks are usable.
    corrupt: dict[bytes, bool] = field(default_factory=dict)
    closed_grants: set[bytes] = field(default_factory=set)
    needs_inventory: bool = True
    in_inventory: bool = False  # one has begun, and none has finished since
    awaits_commits: bool = True  # it may hold uncommitted writes, so a drain must wait

    @property
    def is_clean(self) -> bool:
        """Whether the slave holds nothing that is known to be garbage."""
        return not (self.needs_inventory or self.in_inventory or self.deletions)

    def queue_deletion(self, extent: bytes, length: int = GUESSED_LENGTH) -> None:
        if len(self.deletions) >= MAX_QUEUED:
            self.needs_inventory = True
        elif extent not in self.deletions:
            self.deletions[extent] = length
            self.deletion_bytes += length

    def dequeue_deletions(self, extents: Iterable[bytes]) -> None:
        self.deletion_bytes -= sum(self.deletions.pop(extent) for extent in extents)

    def suspect(self, extents: Iterable[bytes]) -> None:
        """Queues a check of whether the slave really holds these extents."""
        self._add(self.suspects, extents)

    def queue_closed_grant(self, grant: bytes) -> None:
        """Queues a listing of the grant's extents, to delete those that were not committed."""
        self._add(self.closed_grants, [grant])

    def _add(self, queue: set[bytes], items: Iterable[bytes]) -> None:
        if len(queue) >= MAX_QUEUED:
            self.needs_inventory = True
        else:
            queue.update(items)
