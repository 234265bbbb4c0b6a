"""Where an output is to appear, and whether it may."""

import errno
import os
import stat
from dataclasses import dataclass

from sectorfs.errors import Fenced, SectorError, quoted
from sectorfs.protocol.jobs import CheckOutput
from sectorfs.protocol.namespace import (
    JOBS_INO,
    JOBS_NAME,
    MAX_NAME,
    RESERVED_NAMES,
    Attr,
    ListFolder,
)
from sphered.jobs.context import Context
from sphered.jobs.matching import SearchedPaths
from sphered.model.errors import JobFailure


@dataclass(frozen=True)
class Destination:
    """The place that an output's path names, and what stands there now."""

    job: Context
    written: str
    names: list[bytes]  # from the root
    overwrite: bool
    folder: Attr  # the deepest one on its path that exists
    depth: int  # of that folder
    there: Attr | None  # what has the output's name already
    fills: bool  # that is an empty folder

    @classmethod
    async def find(cls, job: Context, written: str, *, overwrite: bool) -> "Destination":
        try:
            names = (await job.namespace.unwatched.split(written))[1]
            if not names or names[-1] == b"..":
                raise JobFailure("name a new file or folder")
            if any(len(name) > MAX_NAME for name in names):
                raise JobFailure(f"a name in it is longer than {MAX_NAME} bytes")
            if b"*" in names[-1]:
                raise JobFailure("it cannot be a glob: name the folder that is to hold the parts")
            depth = len(names) - 1
            while not (folder := await job.namespace.unwatched.find(b"/".join(names[:depth]))):
                depth -= 1
            if not stat.S_ISDIR(folder.mode):
                raise JobFailure(f"{quoted(names[depth - 1])} is not a folder")
            if b".." in names[depth:]:
                raise JobFailure("'..' cannot follow a folder that does not exist")
            if folder.ino == JOBS_INO or names[0] in (JOBS_NAME, *RESERVED_NAMES):
                raise JobFailure("that folder is Sector's own: choose another place")
            there, fills = None, False
            if depth == len(names) - 1:
                there = await job.namespace.unwatched.find(
                    names[-1], follow=False, start=folder.ino
                )
            if there and stat.S_ISDIR(there.mode):
                fills = await _is_empty(job, there)
            if there and job.reuses and not overwrite:
                overwrite = await _is_own(job, there)
            if depth == len(names) - 1:
                await job.namespace.will_write(folder.ino, names[-1])
        except SectorError as error:
            raise _about(written, error) from error
        return cls(job, written, names, overwrite, folder, depth, there, fills)

    @property
    def home(self) -> Attr:
        """The folder whose policy the output follows."""
        return self.there if self.there and self.fills else self.folder

    def group_source(self, *, merged: bool) -> Attr:
        """The folder whose setgid bit and default ACL count. A replaced one hands its own on."""
        if self.there and stat.S_ISDIR(self.there.mode) and not merged:
            return self.there
        return self.folder

    @property
    def parent(self) -> bytes:
        return b"/".join(self.names[:-1])

    @property
    def name(self) -> bytes:
        return self.names[-1]

    async def check(self, suffix: bytes = b"", *, merged: bool = False) -> None:
        """Refuses now what publishing would, before any work is done."""
        is_last = self.depth == len(self.names) - 1
        if suffix and not is_last:
            return None
        name = self.names[self.depth] + suffix
        request = CheckOutput(
            self.job.run, self.folder.ino, name, self.overwrite and is_last, merged or bool(suffix)
        )
        try:
            await self.job.workspace.client.call(request)
        except SectorError as error:
            if not is_last:  # another job may have made the missing parent meanwhile
                now = await self.find(self.job, self.written, overwrite=self.overwrite)
                if now.depth > self.depth:
                    return await now.check(merged=merged)
            raise self.refusal(error, suffix) from error

    async def keep_clear_of(self, reach: SearchedPaths) -> None:
        namespace, name = self.job.namespace.unwatched, self.names[self.depth]
        overlaps = reach.would_match(self.folder.ino, name)
        there = await self._find(name)
        unread = [there] if there else []
        while unread and not overlaps:
            attr = unread.pop()
            overlaps = attr.ino in reach.inos
            if stat.S_ISDIR(attr.mode) and self.overwrite and self.there and not overlaps:
                unread += [entry.attr async for entry in namespace.entries(attr.ino)]
        if overlaps:
            raise JobFailure(f"output {self.written!r} overlaps the input: choose another place")

    async def allowed_modes(self, group: int) -> int:
        """The bits that a new output of `group` may have, so as not to open up an old one."""
        is_last = self.depth == len(self.names) - 1
        if self.fills or not (self.overwrite and is_last and (old := await self._find(self.name))):
            return 0o777
        others_read = old.mode & stat.S_IROTH
        group_reads = old.mode & stat.S_IRGRP and (others_read or old.gid == group)
        return 0o700 | (0o070 if group_reads else 0) | (0o007 if others_read else 0)

    async def _find(self, name: bytes) -> Attr | None:
        try:
            return await self.job.namespace.unwatched.find(
                name, follow=False, start=self.folder.ino
            )
        except SectorError as error:
            raise self.refusal(error) from error

    def refusal(self, error: SectorError, suffix: bytes = b"") -> SectorError:
        return _about(self.written + os.fsdecode(suffix), error)


async def _is_own(job: Context, output: Attr) -> bool:
    """Whether an earlier run of this very job has made it."""
    try:
        for name, value in job.provenance.signature.items():
            if await job.namespace.xattr(output, name) != value:
                return False
    except SectorError as error:
        if error.errno not in (errno.EACCES, errno.ESTALE):
            raise
        return False
    return True


async def _is_empty(job: Context, folder: Attr) -> bool:
    request = ListFolder(job.namespace.unwatched.caller, folder.ino, limit=1, unasked=True)
    try:
        return not (await job.namespace.unwatched.client.call(request)).entries
    except SectorError as error:
        if error.errno not in (errno.EACCES, errno.ESTALE):
            raise
    return False


def _about(written: str, error: SectorError) -> SectorError:
    if isinstance(error, Fenced) or error.errno == errno.ECANCELED:
        return error
    return JobFailure(f"output {written[:200]!r}: {error}", error.errno)
