"""Putting a spec into the spool under a name that no running job has.

Several submitters may want one name at once. A name without a spec goes to the one whose exclusive
rename succeeds, and an ended job's name to the one who removes its `.done` or `.failed`.
"""

import contextlib
import errno
import itertools
import os
from collections.abc import Iterator

from sectorfs.errors import SectorError, quoted
from sphered.api.spool_folder import SpoolFolder
from sphered.cli.awaited import AwaitedRun
from sphered.cli.spooled import SpooledJob, name_of

MOST_RACES = 1000  # for names that were free when the spool was listed
LONGEST_STEM = 200  # bytes of a name that gets a number


def submit(
    spool: SpoolFolder, file_name: str, content: bytes, origin: bytes, *, replace: bool
) -> AwaitedRun:
    jobs = SpooledJob.all_in(spool)
    wanted = SpooledJob(spool, name_of(file_name), file_name)
    with spool.drafted("", content, origin) as draft:
        spec = spool.stat(draft)
        assert spec
        holder = jobs.get(wanted.name)
        if replace:
            _replace(draft, wanted, holder)
            return AwaitedRun(wanted, spec, content)
        if _take(draft, wanted, holder, spec.uid):
            return AwaitedRun(wanted, spec, content)
        # Whoever cannot have the name gets the same other one each time, which `reuse` goes by.
        if holder and holder.owner() not in (None, spec.uid):
            for job in itertools.islice(_numbered(spool, file_name), len(jobs)):
                if job.name in jobs and _take(draft, job, jobs[job.name], spec.uid):
                    return AwaitedRun(job, spec, content)
        free = (job for job in _numbered(spool, file_name) if job.name not in jobs)
        for job in itertools.islice(free, MOST_RACES):
            if _take(draft, job, None, spec.uid):
                return AwaitedRun(job, spec, content)
        raise SectorError(errno.EEXIST, f"no name like {quoted(wanted.name)} is free: use --name")


def _replace(draft: str, job: SpooledJob, holder: SpooledJob | None) -> None:
    assert job.spec
    if holder and holder.spec not in (None, job.spec):
        other = job.spool.shown(holder.spec or "")
        raise SectorError(errno.EEXIST, f"{other} has the same name: remove it, or use --name")
    try:
        job.spool.rename(draft, job.spec)
    except PermissionError:
        if not holder:
            raise
        message = f"{quoted(job.name)} is another user's: leave out --replace, or use --name"
        raise SectorError(errno.EACCES, message) from None


def _take(draft: str, job: SpooledJob, holder: SpooledJob | None, uid: int) -> bool:
    """Says whether the draft is now the job's spec."""
    spool = job.spool
    assert job.spec
    if holder and (holder.spec not in (None, job.spec) or holder.owner() not in (None, uid)):
        return False
    if holder and holder.spec:
        if holder.is_standing():
            return False
        if not (spool.remove(job.file("done")) or spool.remove(job.file("failed"))):
            return False
        with contextlib.suppress(OSError):  # whoever waits for that run may not have seen it end
            spool.rename(job.file("status"), job.earlier_status)
        spool.rename(draft, job.spec)
        return True
    try:
        spool.rename(draft, job.spec, replace=False)
    except FileExistsError:
        return False
    except PermissionError:
        if job.owner() in (None, uid):
            raise
        return False
    return True


def _numbered(spool: SpoolFolder, file_name: str) -> Iterator[SpooledJob]:
    name = name_of(file_name)
    stem = os.fsencode(name)[:LONGEST_STEM].decode(errors="ignore")
    for number in itertools.count(2):
        yield SpooledJob(spool, f"{stem}-{number}", f"{stem}-{number}{file_name[len(name) :]}")
