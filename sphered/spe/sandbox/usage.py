"""What a sandbox's processes use in all. A limit on each one alone would not hold them."""

import contextlib
import os
import re
import stat
from collections.abc import Iterator
from pathlib import Path

COST_OF_ENTRY = 4096  # so that empty files are not free
DEEPEST = 200


def memory_in_use(proc: int, shared_allowance: int, limit: int) -> int:
    """Returns the memory that the job's processes use. `proc` is the sandbox's /proc.

    The exact sum is slow, so it is taken only if a quick overestimate exceeds `limit`.
    """

    def total(file: str, private: str, shared: str) -> int:
        sizes = [_sizes(proc, f"{pid}/{file}") for pid in _job_processes(proc)]
        in_common = sum(each.get(shared, 0) for each in sizes)
        return sum(each.get(private, 0) for each in sizes) + max(0, in_common - shared_allowance)

    rough = total("status", "RssAnon", "RssShmem")
    return rough if rough <= limit else total("smaps_rollup", "Pss_Anon", "Pss_Shmem")


def unnamed_files(proc: int) -> Iterator[os.stat_result]:
    """Deleted files and memory files, which take space for as long as they are open."""
    for pid in _job_processes(proc):
        with contextlib.suppress(OSError):
            for number in os.listdir(f"/proc/self/fd/{proc}/{pid}/fd"):
                with contextlib.suppress(OSError):
                    found = os.stat(f"{pid}/fd/{number}", dir_fd=proc)
                    if stat.S_ISREG(found.st_mode) and not found.st_nlink:
                        yield found


def space_in_use(folder: Path | str, limit: int, parent: int | None = None, depth: int = 0) -> int:
    """Follows no link, and stops counting at `limit`. A bottomless tree counts as full."""
    if depth > DEEPEST:
        return limit + 1
    try:
        descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW, dir_fd=parent)
    except OSError:
        return 0
    used = 0
    try:
        with contextlib.suppress(OSError), os.scandir(descriptor) as entries:
            for entry in entries:
                with contextlib.suppress(OSError):
                    used += max(entry.stat(follow_symlinks=False).st_blocks * 512, COST_OF_ENTRY)
                    if entry.is_dir(follow_symlinks=False):
                        used += space_in_use(entry.name, limit - used, descriptor, depth + 1)
                if used > limit:
                    break
    finally:
        os.close(descriptor)
    return used


def _job_processes(proc: int) -> list[str]:
    names = os.listdir(f"/proc/self/fd/{proc}")
    return [name for name in names if name.isdecimal() and name != "1"]


def _sizes(proc: int, path: str) -> dict[str, int]:
    try:
        with open(os.open(path, os.O_RDONLY, dir_fd=proc), errors="replace") as file:
            found = re.findall(r"^(\w+):\s+(\d+) kB$", file.read(), re.MULTILINE)
    except OSError:
        return {}
    return {name: int(kibibytes) << 10 for name, kibibytes in found}
