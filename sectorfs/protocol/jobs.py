"""The master's part in the spool: it notices specs, lets one sphered claim each run, and fences
that run's result files. Only sphered may send these requests."""

import re

from sectorfs.protocol.files import Assemble
from sectorfs.protocol.sessions import Caller, Mutation
from sectorfs.wire.messages import Message, Request

# These texts on an output say how it was made. Only its owner may read the first.
JOB_XATTR = b"user.sphere.job"
SPEC_XATTR = b"user.sphere.spec"
INPUTS_XATTR = b"user.sphere.inputs"
SKIPPED_XATTR = b"user.sphere.skipped"
# A longer one is reached only by name. Programs copy what is listed, and fail on ext4 past 4 KiB.
LONGEST_LISTED_TEXT = 1024

RESULT_SUFFIXES = (b".status", b".log", b".skipped", b".done", b".failed")

_TEMPORARY = re.compile(
    rb"""
      [.\#].*                                       # hidden: rsync, vim's swap; emacs
    | .*(~|___jb_\w+___|\._COPYING_)
    | .*\.(?i:sw[a-p]|swx|kate-swp|te?mp|bak|bck|old|new|orig|rej|save|lock
            |part|partial|filepart|download|crdownload)([.-]?\d+)*
    | .*\.(?i:toml|json)\.[^.]+(?i:(?<!toml)(?<!json))  # a spec's name with mkstemp's suffix
    | sed\w{6} | XX\w{6} | tmp\w{8} | tmp\.\w{6,}   # sed -i, perl -i, tempfile, mktemp
    """,
    re.VERBOSE | re.DOTALL,
)


def is_result_name(file_name: bytes) -> bool:
    return file_name.endswith(RESULT_SUFFIXES) and not file_name.startswith(b".")


def is_spec_name(file_name: bytes) -> bool:
    return not is_result_name(file_name) and not _TEMPORARY.fullmatch(file_name)


def job_name(file_name: bytes) -> bytes:
    """A spec's NAME: its file's name less the extension."""
    return file_name.rpartition(b".")[0] or file_name


class SpecRun(Message, frozen=True):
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
    published: bool = False  # its output is in place, so it can no longer be cancelled
    mount_point: bytes = b""  # of the mount that it was submitted through
    first_round: int = 0  # for a later round of a standing job, the id of its first


class Runs(Message, frozen=True):
    version: int
    runs: list[SpecRun]  # all that have not ended, oldest first
    removals: int = 0  # changes when a user removes a spec or a result file


class WatchRuns(Request[Runs], frozen=True):
    """Answers once the list differs from `version`, or after some seconds."""

    version: int = -1


class ClaimRun(Mutation[SpecRun], frozen=True):
    """Raises EBUSY if another session holds the claim, and Fenced if the run has ended.

    The spec is as it was submitted for as long as the run lasts, so claim after reading it.
    """

    run: int


class WriteResult(Mutation[None], frozen=True):
    """Makes or replaces one of a run's result files. `.done` or `.failed` ends the run.

    A standing job gets neither of those if its input has changed meanwhile.

    Raises Fenced unless this session holds the claim on a run that has not ended, and
    ECANCELED for the `.done` of a run that is cancelled or refused.
    """

    run: int
    file: Assemble  # its parent is JOBS_INO, and its name the run's with a result suffix


class PublishOutput(Mutation[None], frozen=True):
    """Renames a job's output into place as its owner, fenced like WriteResult.

    A folder may take the place of an empty one. Anything else is replaced only with `overwrite`,
    and only if jobs made all of it. It is then removed. Raises ECANCELED like `.done`.
    """

    run: int
    parent: int
    name: bytes
    new_parent: int
    new_name: bytes
    overwrite: bool = False
    final: bool = True  # the job's result, not one of a driver's outputs on the way


class CheckOutput(Request[None], frozen=True):
    """Raises what PublishOutput would, so that a job fails before it has done its work."""

    run: int
    parent: int
    name: bytes
    overwrite: bool = False
    merged: bool = False  # it is known to be one file


class InheritGroup(Mutation[None], frozen=True):
    """Gives an unpublished output the group, setgid bit and ACLs that it would get in `folder`."""

    run: int
    output: int
    folder: int
