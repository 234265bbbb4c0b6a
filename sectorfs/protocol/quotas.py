"""Usage and quotas. Those of folders are read and set as extended attributes.

A size is that of one copy, without holes. In a quota, 0 stands for no limit.
"""

import re
from fractions import Fraction

from sectorfs.base.sizes import format_size, parse_size
from sectorfs.protocol.sessions import Caller, Mutation
from sectorfs.wire.messages import Message, Request

USAGE_XATTR = b"user.sector.usage"
QUOTA_XATTR = b"user.sector.quota"
FILE_QUOTA_XATTR = b"user.sector.file_quota"
LARGEST_QUOTA = 1 << 60
_COUNT = re.compile(r"([0-9]{1,3}(?:[,_][0-9]{3}){1,3}|[0-9]{1,12}(?:\.[0-9]{1,6})?) *([KM]?)")

# The most that a mount may have accepted under its leases on folders, and not yet sent. The master
# keeps this much of a quota free for each mount that has a lease under it.
UNSENT_BYTES = 96 << 20
UNSENT_FILES = 5000


class FolderSpace(Message, frozen=True):
    """What `df` shows: the quota that has the least room or, with none, the slaves' disks."""

    total: int
    free: int
    available: int  # less than `free` if the cluster has less room than the quota
    files: int
    free_files: int
    quota_room: int | None = None  # in the tightest quota of bytes, be it that of the inode's owner


class GetFolderSpace(Request[FolderSpace], frozen=True):
    """For a folder, or the folder of a file. It does not wait for other clients' logs."""

    caller: Caller
    ino: int


class UserUsage(Message, frozen=True):
    """What one uid owns, and may own."""

    uid: int
    name: str  # of its account, if it has one
    size: int
    files: int
    quota: int
    file_quota: int
    open_size: int  # of removed files that are still open, which count against the quota too
    job_size: int  # in its jobs' working files
    trash_size: int

    def describe(self) -> str:
        facts = {
            "uid": self.uid,
            "account": self.name or "none",
            "bytes": self.size,
            "files": self.files,
            "quota": self.quota or "none",
            "file_quota": self.file_quota or "none",
            "removed_but_open": self.open_size,
            "jobs": self.job_size,
            "trash": self.trash_size,
        }
        return "".join(f"{key}: {value}\n" for key, value in facts.items())


class ListUsage(Request[list[UserUsage]], frozen=True):
    """For one uid, or for each that has files, a quota or an account. Only an admin sees others."""

    caller: Caller
    uid: int | None = None


class SetUserQuota(Mutation[UserUsage], frozen=True):
    """For admins. The uid needs no account. None leaves a limit as it is."""

    uid: int
    size: int | None = None
    files: int | None = None


def parse_quota(text: str) -> int:
    """Raises ValueError, with advice."""
    try:
        size = 0 if _is_none(text) else parse_size(text)
    except ValueError:
        size = -1
    if not 0 <= size <= LARGEST_QUOTA or (not size and re.search("[1-9]", text)):
        raise ValueError(
            f"{text[:80]!r} is not a quota: give bytes or a size such as 500G or 10T, of at most "
            f"{format_size(LARGEST_QUOTA)}, or none"
        )
    return size


def parse_file_quota(text: str) -> int:
    """Raises ValueError, with advice."""
    if _is_none(text):
        return 0
    if match := _COUNT.fullmatch(text.strip().upper()):
        count = Fraction(re.sub("[,_]", "", match[1])) * {"": 1, "K": 10**3, "M": 10**6}[match[2]]
        # Without a unit, a point may stand between thousands, as in 50.000.
        if count.denominator == 1 and (match[2] or "." not in match[1]):
            return int(count)
    raise ValueError(
        f"{text[:80]!r} is not a number of files: give one such as 50000, 50K or 1.5M, or none"
    )


def format_quota(size: int) -> str:
    """In the largest unit that divides it, so that it reads back as the same size."""
    power = next(power for power in range(5, -1, -1) if not size % 1024**power)
    return f"{size // 1024**power}{' KMGTP'[power]}".strip()


def _is_none(text: str) -> bool:
    return text.strip().lower() == "none"
