"""What sphered and an SPE host say to each other. sphered dials; calls go both ways.

A host has no rights in the namespace: a task carries the tickets and the grant that it needs,
and the host calls back for more. Cancelling a RunTask, or losing its connection, kills the
attempt.
"""

import enum

from sectorfs.protocol.extents import Grant, Layout, NewExtent, Placement
from sectorfs.wire.messages import Message, Request, Row
from sphered.records.dialects import Dialect
from sphered.records.formats import NO_OPTIONS, TextOptions
from sphered.records.shape import OutputShape

PROGRESS_INTERVAL = 0.1
MAX_VALUE = 1 << 20  # bytes that one task may hand back
MAX_LOG = 64 << 10  # the end of a task's standard error
MAX_OUTDIR_FILES = 10_000
MAX_RESULT_SLICES = 100_000
KEPT_PREFIX, OUTDIR_PREFIX = b"kept/", b"outdir/"  # of a result's files, if its task has `keep`


def split_kept(name: bytes, has_keep: bool) -> tuple[bool, bytes]:
    """Whether `keep` matched a file of a result, and its name as the program knows it."""
    return (name.startswith(KEPT_PREFIX), name.partition(b"/")[2]) if has_keep else (False, name)


class InputSource(Message, frozen=True):
    """A file or a bucket that a task may read."""

    id: int  # sphered's own, for Locate
    name: bytes  # its path as users know it
    size: int
    layout: Layout | None = None  # any window of it: the host asks for the rest
    key: bytes = b""  # names the content, so equal keys mean equal bytes; needed for caching
    keep: bool = False  # what is read of it stays in the node's memory for later tasks


class Input(Message, frozen=True):
    """The records of a source that start between `start` and `end`, wherever they end."""

    source: InputSource
    start: int = 0
    end: int | None = None
    records: str = "file"
    index: InputSource | None = None  # for "index"
    state: int = 0  # at `start`, for the formats that need a survey: see records.plan
    end_state: int = 0  # at `end`: the next range's `state`
    header: bytes = b""  # of an earlier stage's CSV. A bucket is without it
    is_bucket: bool = False  # a command gets it sorted by key
    options: TextOptions = NO_OPTIONS
    dialect: Dialect | None = None  # of an earlier stage's CSV
    key: tuple[int, ...] = ()  # the columns, from 0, that a CSV bucket was shuffled by
    skip: int = 0  # for a file that is cut in step with another: lines to pass from `start`
    end_skip: int = 0  # and from `end`


class Attachment(Message, frozen=True):
    """A library, script or reference file, to stand read-only in the working directory."""

    name: bytes  # relative to that directory
    mode: int
    source: InputSource


class ViewImage(Message, frozen=True):
    """Files that a host fetches and caches as one. See model/view.py."""

    place: bytes  # from Sector's root
    manifest_size: int
    source: InputSource  # its key names every path, mode, time and byte in it


class TaskView(Message, frozen=True):
    """What a task sees of Sector, read-only, at each of these mount points."""

    mounts: list[bytes]
    images: list[ViewImage]  # the first is the root


class Command(Message, frozen=True, tag="Command"):
    text: str
    ok_exit: tuple[int, ...] = (0,)


class Udf(Message, frozen=True, tag="Udf"):
    """`function` is "package.module:name", or "PATH.py:name" or "PATH.so:name" of an attachment."""

    function: str
    params: bytes = b""  # a table, from wire.framing.pack


class Driver(Message, frozen=True, tag="Driver"):
    """Takes no slot, and has no time limit but the task's own."""

    function: str
    params: bytes = b""


class Survey(Message, frozen=True, tag="Survey"):
    """Gives, as its value, what records.plan.states_from needs to know of its input's range."""


class MakeIndex(Message, frozen=True, tag="MakeIndex"):
    """Its input is the `lengths` of a file's pieces, joined. Its output is that file's index."""


class Regroup(Message, frozen=True, tag="Regroup"):
    """Its input is several segments' pieces of some buckets. It writes each bucket's in one run."""

    buckets: list[int] = []
    sizes: bytes = b""  # of the pieces, as 64-bit numbers: for each segment, one for each bucket


Program = Command | Udf | Driver | Survey | MakeIndex | Regroup


class TaskLimits(Message, frozen=True):
    """For one segment. 0 is the host's default; more than the host's most fails the task."""

    memory: int = 0
    timeout: float = 0.0
    cpus: int = 1  # the slots that it takes


class Targets(Message, frozen=True):
    grant: Grant
    placements: list[Placement]  # each one gets extents of its own


class Task(Message, frozen=True):
    """All that the segment runner needs to know."""

    program: Program
    number: int = 0  # the segment's place in its stage
    inputs: list[Input] = []  # one; none for a generator or a driver; many for `records = "all"`
    folder: bytes | None = None  # for "all": the prefix that the inputs' names lose in the folder
    companions: list[Input] = []  # `with`, and the parts of side streams
    buckets: int = 0
    routes: list[int] = []  # for each bucket, its placement; all go to the first by default
    combiner: str = ""  # a UDF that is run on each bucket's records before they are pushed
    output_header: bool | None = False  # the output starts with a CSV header; None if not stated
    limits: TaskLimits = TaskLimits()
    check_only: bool = False  # parse or load its code and check its params, in no slot; run nothing
    part: int = 0  # the place of its input among the parts of their stream
    key: list[str | int] = []  # the output is CSV, and goes to buckets by these columns
    view: TaskView | None = None
    environment: bytes = b""  # the path of a venv or conda environment in the view
    env: dict[str, str] = {}  # variables that are the same for a whole stage
    values: dict[str, str] = {}  # this task's own variables, from a sweep
    keep: list[str] = []  # globs in the working directory, whose matches are results
    is_paired: bool = False  # its companions are those of `with`
    reuse: bool = False  # see runner/place.py, and Result.digests


class Printed(Row, frozen=True):
    """A stretch of an attempt's standard error."""

    text: str
    end: int  # how many characters it had printed by the end of `text`


class Result(Message, frozen=True):
    """What running a task came to. The host raises SectorError only for what another try may mend:
    ENODATA if an input cannot be read, ENOSPC, or any other for trouble with a host or slave."""

    failure: str = ""  # the program's or its input's own fault, in full, for the user
    log: str = ""
    log_end: int = 0  # as in Printed
    extents: list[NewExtent] = []  # the range tables refer to these, end to end
    data: bytes = b""  # a range table by bucket. A whole part is bucket 0
    lengths: bytes = b""  # likewise, of its records, for MakeIndex; none if the shape is unframed
    side_data: bytes = b""  # a range table by place in `side_files`
    side_files: list[tuple[bytes, int]] = []  # from $SPHERE_OUTDIR: a checked name, and a mode
    checksum: int = 0  # 64 bits, equal for equal output under the same routes
    digests: dict[int, bytes] = {}  # with Task.reuse, of the content of each bucket that has any
    saw_place: bool = True  # its program may have seen Task.number or Task.part
    shape: OutputShape = OutputShape()
    header: bytes = b""  # with `output_header`: a part starts with it, buckets are without it
    open_line: bool = False  # a part that is text, and lacks its last newline
    value: bytes = b""
    skipped: bool = False  # no record starts in its range, so nothing was run: it makes no part
    bytes_read: int = 0
    bytes_local: int = 0  # of those, the ones with a copy on one of this host's disks
    bytes_written: int = 0
    cpu_seconds: float = 0.0
    peak_memory: int = 0


class RunTask(Request[Result], frozen=True):
    """Waits for a free slot if there is none."""

    attempt: int  # unique on this connection
    job: str  # unique in the cluster; two jobs never share a process
    uid: int
    gid: int
    task: Task
    attachments: list[Attachment] = []  # the same for a whole stage
    targets: Targets | None = None  # if None, the host asks with Retarget when it needs them
    sync: bool = False  # the output must be on disk
    failure_domain: str = ""  # of the host's slaves, whose bytes count as local


class Preload(Message, frozen=True):
    """Small sources that are read in one go."""

    joined: InputSource
    sources: list[int]  # the ids of those that it consists of, in order


class BatchResult(Message, frozen=True):
    results: list[Result]  # of the first tasks, in order. Only the last can be a failure
    extents: list[NewExtent]  # the results have none of their own, and refer to these
    overran: bool = False  # the task after those proved slow, and was stopped


class RunBatch(Request[BatchResult], frozen=True):
    """Runs several tasks of one stage in one slot, one after another, each as it would run alone.

    The host ends the batch early after a failure, or once it has taken long. So no finished task
    waits long for its commit, and none waits long for its turn.
    """

    first: RunTask
    others: list[Task]  # they go by the first one's routes
    preload: Preload


class EndJob(Request[None], frozen=True):
    """Ends the job's idle processes and clears its scratch space."""

    job: str


class HostInfo(Message, frozen=True):
    slots: int
    refusal: str = ""  # why it can run nothing, and how to mend that
    only_uid: int | None = None  # set if it runs the jobs of one user alone
    read_cache: int = 0  # the most bytes that a task's view may hold


class DescribeHost(Request[HostInfo], frozen=True):
    pass


class AttemptProgress(Request[None], frozen=True):
    """To sphered, every PROGRESS_INTERVAL while it has attempts here, however busy they are."""

    WIRE_NAME = "Progress"

    attempts: dict[int, float]  # from 0 to 1
    printed: dict[int, Printed] = {}  # by attempt, since the last report


class Trouble(enum.IntEnum):
    NONE = 0
    EXPIRED = 1
    FAILED = 2  # no slave of the last answer would do


class Locate(Request[Layout], frozen=True):
    """To sphered: a layout that begins at `start`, and reaches `end` if that fits in a message.
    An error ends the attempt with that error."""

    attempt: int
    source: int
    start: int
    end: int
    trouble: Trouble = Trouble.NONE


class Retarget(Request[Targets], frozen=True):
    """To sphered: the same grant, freshly signed, and as many placements as before."""

    attempt: int
    trouble: Trouble = Trouble.NONE


class DriverCall(Request[bytes], frozen=True):
    """To sphered: a frame's body from a driver's socket, unread. The answer is the reply's body."""

    attempt: int
    body: bytes
