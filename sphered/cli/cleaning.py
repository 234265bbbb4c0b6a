"""Removing the files of ended jobs from the spool."""

import os

from sectorfs.protocol.jobs import RESULT_SUFFIXES
from sphered.api.spool_folder import SpoolFolder
from sphered.cli.spooled import CANCELLED_SUFFIX, EARLIER_SUFFIX, SpooledJob, name_of


def clean(spool: SpoolFolder, only: list[str] | None, *, dry_run: bool) -> list[str]:
    """Removes what the user's ended jobs have in the spool, and returns their names.

    sphered then drops the results that they have kept.
    """
    uid, jobs = spool.own_uid(), SpooledJob.all_in(spool)
    hidden: dict[str, list[str]] = {}  # by job
    for file in spool.files():
        if file.startswith(".") and file.endswith((EARLIER_SUFFIX, CANCELLED_SUFFIX)):
            stem = file[1:].rpartition(".")[0]
            name = stem if file.endswith(EARLIER_SUFFIX) else name_of(stem)
            hidden.setdefault(name, []).append(file)
    cleaned = []
    for name in sorted(jobs.keys() | hidden.keys() if only is None else only):
        files = hidden.get(name, [])
        if job := jobs.get(name):
            # With no spec and no ending, it has yet to hear that it is cancelled.
            if not job.ending() or job.is_standing() or job.owner() != uid:
                continue
            results = (name + os.fsdecode(suffix) for suffix in RESULT_SUFFIXES)
            files = [*filter(None, [job.spec]), *results, *files]
        own = [file for file in files if (found := spool.stat(file)) and found.uid == uid]
        cleaned += [name] if own else []
        for file in () if dry_run else own:
            spool.remove(file)
    return cleaned
