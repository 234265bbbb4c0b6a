"""Jobs as a mount shows them. It takes no credentials: a user sees what the files let them."""

import errno
import os
from dataclasses import dataclass
from pathlib import Path

import msgspec

from sectorfs.cli.common import load_client_config
from sectorfs.errors import SectorError, quoted
from sectorfs.protocol.jobs import is_result_name, is_spec_name, job_name
from sphered.spool.status import State, Status

SPOOL = ".jobs"


def find_spool(config: Path | None, near: Path | None = None) -> Path:
    """Of the mount that `--config` names, that `near` or we are in, or that is configured."""
    places = [] if config else [path.absolute() for path in (near, Path()) if path]
    for folder in (above for place in places for above in (place, *place.parents)):
        if os.path.ismount(folder) and os.path.isdir(folder / SPOOL):
            return folder / SPOOL
    mount = load_client_config(config).mount
    if not mount:
        raise SectorError(errno.ENOENT, "the config names no mount: run this from inside one")
    if not os.path.ismount(mount.resolve()) or not (mount / SPOOL).is_dir():
        raise SectorError(errno.ENOENT, f"nothing is mounted at {mount}: run `sector mount` first")
    return mount / SPOOL


def name_of(file_name: str) -> str:
    return os.fsdecode(job_name(os.fsencode(file_name)))


def is_spec(file_name: str) -> bool:
    return is_spec_name(os.fsencode(file_name))


@dataclass(frozen=True)
class SpooledJob:
    spool: Path
    name: str
    spec: Path | None

    @classmethod
    def all_in(cls, spool: Path) -> dict[str, "SpooledJob"]:
        jobs: dict[str, SpooledJob] = {}
        for entry in os.scandir(spool):
            name = name_of(entry.name)
            if is_result_name(os.fsencode(entry.name)):
                jobs.setdefault(name, cls(spool, name, None))
            elif is_spec(entry.name) and entry.is_file(follow_symlinks=False):
                jobs[name] = cls(spool, name, Path(entry.path))
        return dict(sorted(jobs.items()))

    @classmethod
    def find(cls, given: str, config: Path | None) -> "SpooledJob":
        """`given` is a name, or the path of a spec or of a result file."""
        path = Path(given)
        in_spool = path.parent.name == SPOOL
        spool = path.parent if in_spool else find_spool(config, path.parent)
        jobs = cls.all_in(spool)
        names = [name_of(path.name), path.name]
        for name in names if (spool / path.name).exists() else reversed(names):
            if name in jobs:
                return jobs[name]
        raise SectorError(errno.ENOENT, f"there is no job {quoted(given)}: see `sphere list`")

    def file(self, suffix: str) -> Path:
        return self.spool / f"{self.name}.{suffix}"

    def read(self, suffix: str) -> bytes | None:
        try:
            return self.file(suffix).read_bytes()
        except FileNotFoundError:
            return None
        except PermissionError:
            raise SectorError(errno.EACCES, f"the job {quoted(self.name)} is not yours") from None

    def ending(self) -> State | None:
        if self.file("done").exists():
            return State.DONE
        return State.FAILED if self.file("failed").exists() else None

    def status(self) -> Status:
        """Of another user's job, only as much as the names of its files tell."""
        ending = self.ending()
        try:
            status = msgspec.json.decode(self.file("status").read_bytes(), type=Status)
        except PermissionError:
            status = Status(State.RUNNING)
        except (FileNotFoundError, msgspec.DecodeError):
            status = Status()
        if ending and status.state is not State.CANCELLED:
            status.state = ending
            status.progress = 1.0 if ending is State.DONE else status.progress
        return status

    def owner(self) -> int | None:
        for path in (self.spec, *map(self.file, ("status", "done", "failed"))):
            try:
                if path:
                    return path.lstat().st_uid
            except FileNotFoundError:
                continue
        return None
