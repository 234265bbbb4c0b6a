"""Between the master and its slaves, and between the master and those who watch or steer them.

A slave keeps one connection to the master. It sends Register and then Heartbeats, and answers
the master's orders on the same connection. It is up for as long as the connection lasts. Before
it registers again, every order from the earlier connection must have ended.
"""

import enum

from sectorfs.protocol.extents import SlaveInfo, Ticket
from sectorfs.protocol.sessions import Caller
from sectorfs.wire.messages import Message, Request, Row
from sectorfs.wire.tuning import Sysctl

HEARTBEAT_SECONDS = 1.0
MAX_EXTENT_IDS = 4096  # in one list of one message
SMALL_EXTENT = 256 << 10


def reserve(total: int) -> int:
    """The last bytes of a slave's space. Only extents up to SMALL_EXTENT may use them, so that
    a full cluster can still report on jobs and back up its metadata."""
    return min(total // 25, 256 << 20)


class Vitals(Message, frozen=True):
    """A slave's space, load and faults."""

    total: int  # bytes
    free: int  # the reserve included
    load: int = 0  # transfers in progress
    fault: str = ""  # why its disk takes no writes
    disk: str = ""  # names the file system that `total` is of, if other slaves may share it
    draining: bool = False  # it refuses clients' writes, as HeartbeatReply asked
    untuned: tuple[Sysctl, ...] = ()  # what its host lacks for long links


class Registered(Message, frozen=True):
    slave: SlaveInfo  # its id holds for this connection; receipts name it
    key: bytes  # for tickets.Signer


class Register(Request[Registered], frozen=True):
    """Introduces a slave, under the name in its certificate. Orders may precede the reply.

    Raises ESTALE if the master knows another store under that name, or has just forgotten the
    slave. The slave must then exit with that message.
    """

    store: bytes  # random, made with the store and kept in it
    port: int
    vitals: Vitals
    host: str = ""  # where it is reached; by default, where this connection comes from
    socket: str = ""
    watermark: bytes = b""  # the latest HeartbeatReply.watermark
    failure_domain: str = ""  # names its host; by default, its address does
    disk: str = ""  # tells the slaves of one certificate apart, as `protocol.disks` says


class HeartbeatReply(Message, frozen=True):
    slave: SlaveInfo  # its location follows the topology file
    # How far the master's database has come. The slave keeps it across restarts, so that a
    # master on an older database finds that out, and deletes nothing that came later.
    watermark: bytes
    draining: bool = False  # it is to refuse clients' writes, as they may hold an old Placement


class Heartbeat(Request[HeartbeatReply], frozen=True):
    """Sent every HEARTBEAT_SECONDS, and at once on a loss or when the disk fills.

    The lists are hints, which the master checks, so one that goes astray does no harm.
    """

    vitals: Vitals
    new: list[bytes] = []  # written by clients since the last heartbeat
    lost: list[bytes] = []  # found to be bad, or asked for and missing


class Inventory(Message, frozen=True):
    """One page of the ids of a slave's extents."""

    extents: list[bytes]  # in order, bad copies included
    more: bool
    lengths: list[int] = []  # one for each, if asked for


class ListExtents(Request[Inventory], frozen=True):
    """To a slave: the first `limit` extents above `after` whose ids start with `prefix`."""

    after: bytes = b""
    prefix: bytes = b""
    limit: int = MAX_EXTENT_IDS
    with_lengths: bool = False


class CheckResult(Message, frozen=True):
    missing: list[bytes] = []
    bad: list[bytes] = []  # kept until deleted or replaced; only their sound blocks are served
    unlike: list[bytes] = []  # those of `bad` that were stored with other content, or may have been


class CheckExtents(Request[CheckResult], frozen=True):
    """To a slave: which of these are not on its disk, or are known to be bad. With `verify` it
    first reads each one and checks every block."""

    extents: list[bytes]
    verify: bool = False
    checksums: list[int] = []  # one for each; a copy that was stored with another counts as bad


class DeleteExtents(Request[Vitals], frozen=True):
    """To a slave: the only way in which an extent is ever deleted. A missing one is no error."""

    extents: list[bytes]


class CopyOrder(Row, frozen=True):
    """One extent for a slave to fetch from others."""

    extent: bytes
    length: int
    checksum: int
    sources: tuple[int, ...]  # to try in this order
    ticket: Ticket


class Copied(Message, frozen=True):
    vitals: Vitals
    failures: dict[bytes, str] = {}  # why, by extent; all the others are synced to its disk


class CopyExtents(Request[Copied], frozen=True):
    """To a slave: fetch these, verify and sync them. A good copy that it has already counts; a
    bad one is replaced."""

    orders: list[CopyOrder]
    slaves: list[SlaveInfo]


class Health(enum.StrEnum):
    """The state of an extent's copies, from best to worst."""

    HEALTHY = "healthy"
    MISPLACED = "misplaced"
    UNDER_REPLICATED = "under-replicated"
    LOST = "lost"


class SlaveStatus(Message, frozen=True):
    """One slave, as `sector status` shows it."""

    info: SlaveInfo
    state: str  # up, full, failing, draining, drained, down or revoked
    vitals: Vitals  # the last known
    extents: int
    stored: int  # bytes of those extents
    quarantined: int  # extents that it holds and the master's database does not know

    def describe(self) -> str:
        """The content of its file in `.cluster/slaves`."""
        facts = {
            "state": self.state,
            "location": self.info.location,
            "address": f"{self.info.host}:{self.info.port}",
            "failure_domain": self.info.failure_domain,
            "total": self.vitals.total,
            "free": self.vitals.free,
            "stored": self.stored,
            "extents": self.extents,
            "load": self.vitals.load,
            "fault": self.vitals.fault or "none",
        }
        return "".join(f"{name}: {value}\n" for name, value in facts.items())


class ListSlaves(Request[list[SlaveStatus]], frozen=True):
    pass


class Replica(Message, frozen=True):
    """A slave that holds some of a file."""

    slave: SlaveInfo
    percent: int  # of the file's data; 100 only if it holds all


class ListReplicas(Request[list[Replica]], frozen=True):
    """The live slaves with data of a file that the caller may read. To read one copy, open the
    file as usual and keep only that slave in each slice's `slaves`."""

    caller: Caller
    ino: int


class TroubledFile(Row, frozen=True):
    ino: int
    path: bytes  # from the root, with no leading slash


class TroubledFiles(Message, frozen=True):
    files: list[TroubledFile]  # one may come again on a later page
    cursor: bytes  # empty on the last page


class ListTroubled(Request[TroubledFiles], frozen=True):
    """The files in this state of health that the caller could find and read."""

    caller: Caller
    health: Health
    cursor: bytes = b""


class Amount(Message, frozen=True):
    extents: int
    size: int  # bytes, of one copy


class TrashSize(Message, frozen=True):
    files: int
    size: int  # of one copy. Other files may share some of these bytes


class ClusterStatus(Message, frozen=True):
    slaves: list[SlaveStatus]
    health: dict[Health, Amount]
    copying: int  # extents on their way
    deleting: int  # copies that wait to be deleted
    warnings: list[str]
    trash: TrashSize = TrashSize(0, 0)


class GetStatus(Request[ClusterStatus], frozen=True):
    pass


class Outage(Message, frozen=True):
    """The data that would be lost or at risk without these slaves."""

    slaves: list[str]
    lost: Amount  # would have no live copy
    single: Amount  # would be down to one
    lost_files: list[bytes]  # some of them, for an admin
    single_files: list[bytes]


class ForeseeOutage(Request[Outage], frozen=True):
    """What would follow if these sites, racks, hosts or slaves went down now."""

    without: list[str]


class Quarantine(Message, frozen=True):
    """The copies on one slave that the master's database does not know."""

    slave: str
    copies: int
    size: int  # bytes
    examples: list[str]  # the ids of the first few, in hexadecimal
    digest: str  # of all their ids


class AdminProgress(Message, frozen=True):
    """How far a drain or an admin task has come, and what it has found."""

    done: int
    total: int  # bytes, or for an fsck, items
    finished: bool
    problems: list[str] = []  # the first ones; any means failure
    notes: list[str] = []
    quarantine: list[Quarantine] = []  # as an fsck or a purge found it
    needs_consent: bool = False  # a purge has deleted nothing for want of it


class Drain(Request[None], frozen=True):
    """Takes a slave out of writing and moves its copies away. For admins, like all below.

    Here and in the next two, `slave` may be a host's name or address, which stands for all of
    its slaves.
    """

    slave: str
    cancel: bool = False


class WatchDrain(Request[AdminProgress], frozen=True):
    """`total` is what is left to move. Finished with no problems means safe to remove."""

    slave: str


class Forget(Request[None], frozen=True):
    """Takes a drained or dead slave off the list. Refuses to give up a last copy unless forced."""

    slave: str
    force: bool = False


class ExpectedSize(Message, frozen=True):
    """What the cluster is meant to have."""

    slaves: int
    hosts: int
    one_host_accepted: bool = False


class Shrink(Request[ExpectedSize], frozen=True):
    """Accepts the slaves that are listed and not draining as all that there are meant to be."""


class ForgetStandbys(Request[list[str]], frozen=True):
    """Stops waiting for PostgreSQL's standbys that are not connected. Returns their names."""


class AdminTaskKind(enum.StrEnum):
    SCRUB = "scrub"
    FSCK = "fsck"
    PURGE = "purge"  # an fsck that deletes what is in quarantine
    FORCED_PURGE = "forced purge"  # even if that is most of what the slaves hold
    REBALANCE = "rebalance"


class StartAdminTask(Request[bytes], frozen=True):
    """Returns an id for WatchAdminTask.

    A purge deletes only if it finds just what the admin has `agreed` to, or is told not to ask.
    """

    WIRE_NAME = "StartChore"

    kind: AdminTaskKind
    agreed: list[Quarantine] | None = None
    without_asking: bool = False


class WatchAdminTask(Request[AdminProgress], frozen=True):
    """Answers when the task has finished, or after a moment."""

    WIRE_NAME = "WatchChore"

    id: bytes
