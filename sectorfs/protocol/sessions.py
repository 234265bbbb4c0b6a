"""A client's session with the master. It outlives connections and restarts of the master.

Handles, leases, locks, grants and claims belong to a session, and end with it.
"""

from sectorfs.wire.messages import Message, Reply, Request, Row

CACHE_SECONDS = 1.0  # how long a client may trust an answer, counted from when it asked
MAX_HANDLES = 1 << 18  # in one session
FIRST_LOGGED_HANDLE = 1 << 62  # a change log numbers its own; an Open takes its serial


class Caller(Row, frozen=True):
    """The user for whom a trusted host asks. An account's session is always that account."""

    uid: int
    gid: int
    groups: tuple[int, ...] = ()
    umask: int | None = None  # sent with what may submit a spec, for the job's output


class Mutation(Request[Reply], frozen=True, kw_only=True):
    """Applied once however often it is sent. The client fills these fields in."""

    serial: int = 0  # counts up within a session
    settled: int = 0  # every serial below this is done with, so its reply may be forgotten


class Handle(Row, frozen=True):
    """An open file, with the rights that were checked when it was opened."""

    number: int  # unique within the session
    ino: int
    readable: bool
    writable: bool
    uid: int
    signature: bytes  # the master's, so that the handle holds after its restart


class SessionInfo(Message, frozen=True):
    session: bytes
    cluster: str
    timeout: float  # seconds without a connection after which the session ends
    location: str  # of this client, as /site/rack
    account: Caller | None = None  # set if the session acts as one account


def client_id(session: bytes) -> str:
    """What users know a session by. The rest of its id stays secret, since that can resume it."""
    return session[:6].hex()


class ClientProcess(Message, frozen=True):
    """What a client says of itself. Unlike its certificate, it proves nothing."""

    host: str = ""
    user: str = ""
    uid: int = 0
    program: str = ""
    pid: int = 0
    version: str = ""


class OpenSession(Request[SessionInfo], frozen=True):
    """The first request on each connection. Raises Fenced if the session to resume has ended, or
    Evicted if an admin has ended it."""

    resume: bytes = b""
    caches: bool = False  # wants Invalidate
    mount_point: bytes = b""  # specs that it submits may name paths below this
    process: ClientProcess = ClientProcess()


class Reassert(Request[None], frozen=True):
    """After resuming, names the handles that are still open, in as many pages as it takes."""

    handles: list[Handle]
    last: bool = True


class EndSession(Request[None], frozen=True):
    pass


class Invalidate(Request[None], frozen=True):
    """To a client: another one changed what it holds open or has lately asked about.

    The change is acknowledged to its author only after this is answered, or after the answers
    that it outdates have run out.
    """

    inos: list[int]
    entries: list[tuple[int, bytes]] = []  # folder and name
    acls: list[int] = []  # those of `inos` whose ACLs or capability have changed
    moved: list[int] = []  # open files whose layout alone has changed. Nobody waits for these


class Service(Message, frozen=True):
    name: str  # from its certificate
    host: str  # where its connection comes from
    port: int
    slave: str  # the slave that it runs beside
    location: str
    failure_domain: str = ""  # of that slave, once it has joined


class Announce(Request[None], frozen=True):
    """Lists an SPE host for as long as this connection lasts."""

    port: int
    slave: str


class Services(Message, frozen=True):
    version: int
    spe_hosts: list[Service]


class WatchServices(Request[Services], frozen=True):
    """Answers once the list differs from `version`, or after some seconds."""

    version: int = -1
