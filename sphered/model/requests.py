"""What a driver asks of sphered. Everything is done with the rights of the job's submitter.

A driver may be started again at any time, on another host. A request that it repeats is answered
from committed work, so a driver that asks the same things in turn loses no time. A request with
a `key` is known by that alone, whatever came before it.
"""

from sectorfs.wire.messages import Message, Request, Row
from sphered.model.spec import Stage

MAX_REPLY_BYTES = 4 << 20  # of data in one reply
MAX_PARTS_LISTED = 8192


class PartInfo(Row, frozen=True):
    """An input file, the output of one segment, or a bucket."""

    name: bytes  # an input file's path; otherwise the name that it would be published under
    size: int


class StreamInfo(Message, frozen=True):
    id: str
    size: int
    count: int
    parts: list[PartInfo]  # the first MAX_PARTS_LISTED; ListParts gives the others
    has_indexes: bool = False


class JobInfo(Message, frozen=True):
    name: bytes
    stage: Stage  # the driver's own: its params, and defaults for the stages that it starts
    input: StreamInfo | None
    output: str  # empty if the spec names none
    slots: int  # SPEs when the job began
    nodes: int
    patterns: list[str] = []  # the spec's `input`, as written


class DescribeJob(Request[JobInfo], frozen=True):
    pass


class OpenStream(Request[StreamInfo], frozen=True):
    """Pins files, folders or globs as `input` does. Raises ENOENT if one matches nothing."""

    paths: list[str]
    key: str = ""


class MakeStream(Request[StreamInfo], frozen=True):
    """A stream of small parts that the driver has in hand."""

    parts: list[bytes]
    key: str = ""


class ListParts(Request[list[PartInfo]], frozen=True):
    stream: str
    start: int


class ReadStream(Request[list[bytes]], frozen=True):
    stream: str
    ranges: list[tuple[int, int, int]]  # part, start and end; MAX_REPLY_BYTES in all


class StreamInput(Message, frozen=True):
    stream: str
    keep: str = ""  # names an in-memory object: hosts keep each part that they have read
    whole: bool = False  # every task gets all of the stream, not one part


class StartStage(Request[str], frozen=True):
    """Answers at once with the stage's id, which is also that of its output stream.

    The first input is cut into segments as `stage.records` says. With further inputs, or with
    `keep`, task i gets the whole of part i of each. A task runs where its first input lies.
    `stage.files` and the driver's own code are sent along.
    """

    stage: Stage
    inputs: list[StreamInput] = []
    tasks: int = 0  # with no input: this many empty segments, spread over the nodes
    only: list[int] | None = None  # the segments to run; the others give empty output
    like: str = ""  # a stream: bucket i goes to the node that has its part i
    final: bool = False  # will be published, so is written as durable as the job's output
    copies: int = 0  # otherwise: unsynced copies to write, if more than one
    key: str = ""


class SegmentValue(Row, frozen=True):
    segment: int
    value: bytes


class StageNews(Message, frozen=True):
    results: list[SegmentValue]  # one for each segment that was run, as they finished
    segments: int
    output: StreamInfo | None = None  # set once the stage is done and every result has been given


class WatchStage(Request[StageNews], frozen=True):
    """The results after the first `seen`. Raises the stage's failure.

    Waits until the stage ends, a second has passed or, if `eager`, there is a new result.
    """

    stage: str
    seen: int = 0
    eager: bool = False


class RunStage(Request[tuple[str, StageNews]], frozen=True):
    """StartStage and the first WatchStage in one round trip."""

    start: StartStage


class Publish(Request[None], frozen=True):
    """Publishes the parts of `streams`, in order.

    With no `path` they are the driver's result: once it has returned, they become the job's
    output or the next stage's input. They are then merged if either this or the spec says so.
    """

    streams: list[str]
    path: str = ""
    merge: bool = False
    overwrite: bool = False
    key: str = ""
    part_name: str = ""  # for the driver's result, the spec's own comes first


class Release(Request[None], frozen=True):
    """Gives up these streams' ids, stops the stages that are still making them, and frees their
    space. What a later stage needs after all is computed again."""

    streams: list[str]


class WriteFile(Request[None], frozen=True):
    """Makes or replaces a small file in one step."""

    path: str
    content: bytes


class ReadFile(Request[bytes], frozen=True):
    """A small file as it is now. It is not pinned, so a restarted driver may read another text."""

    path: str


Keyed = OpenStream | MakeStream | StartStage | Publish
