"""Telling the master which files the mount's programs have open."""

import contextlib
import functools
from collections.abc import Callable, Iterable

from sectorfs.client.changes.logged_file import LoggedFile
from sectorfs.client.files.file import File
from sectorfs.client.files.files import Files
from sectorfs.errors import SectorError
from sectorfs.mount.kernel.callers import process_of
from sectorfs.protocol.clients import FileUse

SEND_SECONDS = 1.0  # well within the time for which the master waits

Openings = Callable[[], Iterable[tuple[File | LoggedFile, int]]]  # each with its thread


async def list_open(files: Files, openings: Openings, ino: int) -> list[FileUse]:
    """The opens of one inode or, with 0, of all. It goes by the kernel's handles. The master has
    none for a file that is open under a lease, and has some that no program has taken."""
    is_logged = (isinstance(file, LoggedFile) and not file.file for file, _ in openings())
    if not ino and any(is_logged) and files.before_commit_all:
        # The master can show no path for a file whose name is still in the log.
        with contextlib.suppress(SectorError):
            await files.before_commit_all(SEND_SECONDS)
    process = functools.cache(lambda thread: process_of(thread) or thread)
    uses = (
        FileUse(file.ino, file.writable, file.opener.uid, process(thread))
        for file, thread in openings()
        if ino in (0, file.ino)
    )
    return list(dict.fromkeys(uses))
