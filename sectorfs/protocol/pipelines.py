"""Jobs that wait for other jobs, and standing jobs, which run again when their input changes.

Each time that a standing job runs is a round, which is a run like any other. A round tells the
master of every name before it looks at that name, so no change can fall between the two. Only the
sphered that holds a run's claim may send these requests.
"""

import enum

from sectorfs.protocol.sessions import Mutation
from sectorfs.wire.messages import Request, Row

MAX_AFTER = 1000  # jobs that one job may wait for
MAX_WATCHED = 300_000  # patterns, for one standing job


class WatchKind(enum.IntEnum):
    NAME = 0  # exactly the pattern
    GLOB = 1  # what fnmatch matches, but a dot-file only if the pattern starts with a dot
    FOLDERS = 2  # folders and symlinks, but no dot-files
    ALL = 3


class WatchedNames(Row, frozen=True):
    """Some of the names in one folder, whether they exist or not."""

    folder: int
    kind: WatchKind
    pattern: bytes = b""


class MakeStanding(Mutation[None], frozen=True):
    """Has the run's job stand until its spec is changed or removed."""

    run: int


class WatchNames(Request[None], frozen=True):
    """Adds to what a round reads and writes. The round's first replaces the last round's.

    If the job's output would lead to another round of it, the run is refused and stands no longer.
    """

    run: int
    inputs: list[WatchedNames] = []
    outputs: list[tuple[int, bytes]] = []  # folder and name


class FindUnsettled(Request[list[int]], frozen=True):
    """The inodes of those files that are open for writing, or no longer have that version.

    Another round follows once one of them has been closed.
    """

    run: int
    files: list[tuple[int, int]]  # inode and version


class PostponeRound(Mutation[None], frozen=True):
    """Ends a round with no result, after FindUnsettled has found a file that it must read."""

    run: int


class AwaitJobs(Request[list[bytes]], frozen=True):
    """Answers with those of the jobs that are not done, once that differs from `pending` or after
    some seconds. Raises if one has failed or does not exist, or if it waits for this run."""

    run: int
    names: list[bytes]
    pending: list[bytes] = []
