"""The master's part in the spool: it notices specs, lets one sphered claim each run, and fences
that run's result files. Only sphered may send these requests."""

from sectorfs.protocol.files import Assemble
from sectorfs.protocol.sessions import Caller, Mutation
from sectorfs.wire.messages import Message, Request

RESULT_SUFFIXES = (b".status", b".log", b".skipped", b".done", b".failed")


class Run(Message, frozen=True):
    """One submission of a spec. Writing the spec again ends it and starts another."""

    id: int  # never reused
    file_name: bytes
    name: bytes  # the file's name less its extension
    spec: int  # inode
    owner: Caller
    submitted: int  # nanoseconds
    claimed: bool = False  # by some session
    refusal: str = ""  # why it must fail without running
    cancelled: bool = False  # its spec was removed: stop, and say so in NAME.failed


class Runs(Message, frozen=True):
    version: int
    runs: list[Run]  # all that have not ended, oldest first


class WatchRuns(Request[Runs], frozen=True):
    """Answers once the list differs from `version`, or after some seconds."""

    version: int = -1


class ClaimRun(Mutation[Run], frozen=True):
    """Raises EBUSY if another session holds the claim, and Fenced if the run has ended."""

    run: int


class WriteResult(Mutation[None], frozen=True):
    """Makes or replaces one of a run's result files. `.done` or `.failed` ends the run.

    Raises Fenced unless this session holds the claim on a run that has not ended.
    """

    run: int
    file: Assemble  # its parent is JOBS_INO, and its name the run's with a result suffix


class PublishOutput(Mutation[None], frozen=True):
    """Renames a job's output into place as its owner, fenced like WriteResult.

    What is there already is replaced only with `overwrite`, and only if a job published it. It
    then takes the new output's place in the job's folder.
    """

    run: int
    parent: int
    name: bytes
    new_parent: int
    new_name: bytes
    overwrite: bool = False


class CheckOutput(Request[None], frozen=True):
    """Raises what PublishOutput would, so that a job fails before it has done its work."""

    run: int
    parent: int
    name: bytes
    overwrite: bool = False
