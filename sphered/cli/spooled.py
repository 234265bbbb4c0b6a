"""A job as its files in the spool show it."""

import errno
import os
from dataclasses import dataclass
from pathlib import Path

import msgspec

from sectorfs.errors import SectorError, quoted
from sectorfs.protocol.jobs import is_result_name, is_spec_name, job_name
from sphered.api.find_spool import find_spool
from sphered.api.spool_folder import SPOOL, MountedSpool, SpoolFolder, is_mount
from sphered.model.status import JobState, JobStatus

EARLIER_SUFFIX, CANCELLED_SUFFIX = ".before", ".cancelled"  # of hidden files


def name_of(file_name: str) -> str:
    return os.fsdecode(job_name(os.fsencode(file_name)))


def is_spec(file_name: str) -> bool:
    return is_spec_name(os.fsencode(file_name))


@dataclass(frozen=True)
class SpooledJob:
    """A job in `.jobs`, known by its name: its spec and its result files."""

    spool: SpoolFolder
    name: str
    spec: str | None  # the file's name

    @classmethod
    def all_in(cls, spool: SpoolFolder) -> dict[str, "SpooledJob"]:
        jobs: dict[str, SpooledJob] = {}
        for file in spool.files():
            name = name_of(file)
            if is_result_name(os.fsencode(file)):
                jobs.setdefault(name, cls(spool, name, None))
            elif is_spec(file):
                jobs[name] = cls(spool, name, file)
        return dict(sorted(jobs.items()))

    @classmethod
    def find(cls, given: str, config: Path | None) -> "SpooledJob":
        """`given` is a name, or the path of a spec or of a result file."""
        path = Path(given)
        root = path.parent.parent.absolute()
        in_spool = path.parent.name == SPOOL and is_mount(root)
        spool = MountedSpool(root) if in_spool else find_spool(config, path.parent)
        jobs = cls.all_in(spool)
        names = [name_of(path.name), path.name]
        for name in names if spool.exists(path.name) else reversed(names):
            if name in jobs:
                return jobs[name]
        raise SectorError(errno.ENOENT, f"there is no job {quoted(given)}: see `sphere list`")

    def file(self, suffix: str) -> str:
        return f"{self.name}.{suffix}"

    @property
    def earlier_status(self) -> str:
        """The file that keeps the status of an ended run when `sphere run` takes its name."""
        return f".{self.name}{EARLIER_SUFFIX}"

    def has(self, suffix: str) -> bool:
        return self.spool.exists(self.file(suffix))

    def read(self, suffix: str) -> bytes | None:
        try:
            return self.spool.read(self.file(suffix))
        except FileNotFoundError:
            return None
        except PermissionError:
            raise SectorError(errno.EACCES, f"the job {quoted(self.name)} is not yours") from None

    def ending(self) -> JobState | None:
        if self.has("done"):
            return JobState.DONE
        return JobState.FAILED if self.has("failed") else None

    def status(self) -> JobStatus:
        """Of another user's job, only as much as the names of its files tell."""
        ending = self.ending()
        try:
            status = msgspec.json.decode(self.spool.read(self.file("status")), type=JobStatus)
        except PermissionError:
            status = JobStatus(JobState.RUNNING)
        except (FileNotFoundError, msgspec.DecodeError):
            status = JobStatus()
        if ending and status.state is not JobState.CANCELLED:
            status.state = ending
            status.progress = 1.0 if ending is JobState.DONE else status.progress
        if status.standing and status.ended and not ending:  # its input has changed since
            status.state, status.error, status.progress = JobState.QUEUED, None, 0.0
        return status

    def is_standing(self) -> bool:
        """Whether it will run again when its input changes."""
        return bool(self.spec and self.status().standing)

    def owner(self) -> int | None:
        for file in (self.spec, *map(self.file, ("status", "done", "failed"))):
            if file and (found := self.spool.stat(file)):
                return found.uid
        return None
