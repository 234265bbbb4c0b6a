"""Telling a user why a segment failed."""

import re
import signal

from sectorfs.errors import quoted
from sectorfs.sizes import format_size
from sphered.protocol import Driver, Task
from sphered.spe.worker.messages import Fork

LINES_OF_LOG = 20
CHARACTERS_OF_LOG = 4000


def describe_failure(task: Task, reason: str, log: str = "", limits: Fork | None = None) -> str:
    tail = "\n".join(log[-CHARACTERS_OF_LOG:].rstrip().split("\n")[-LINES_OF_LOG:])
    lines = [reason if isinstance(task.program, Driver) else f"{describe_segment(task)}: {reason}"]
    if tail:
        lines += ["Its standard error ends with:", tail]
    if limits and (hint := _limit_behind(reason + tail, limits)):
        lines.append(hint)
    return "\n".join(lines)


def describe_exit(status: int) -> str:
    if -status in set(signal.Signals):
        name = signal.Signals(-status).name
        return f"its process was killed by {name} ({signal.strsignal(-status)})"
    return f"its process ended with status {status} before it had finished"


def describe_segment(task: Task) -> str:
    if task.folder is not None:
        return f"all {len(task.inputs)} inputs"
    if not task.inputs:
        return f"segment {task.number}"
    given = task.inputs[0]
    end = given.source.size if given.end is None else given.end
    return f"{quoted(given.source.name)}, bytes {given.start} to {end}"


def _limit_behind(text: str, limits: Fork) -> str:
    """A program that meets a limit knows only that a system call has failed."""
    hints = {
        r"MemoryError|bad_alloc|out of memory|memory exhausted|cannot allocate": (
            f"The memory limit is {format_size(limits.memory)}: raise `memory` in the spec."
        ),
        r"SIGXFSZ|File too large|File size limit": (
            f"The limit on scratch space is {format_size(limits.scratch)}."
        ),
        r"Resource temporarily unavailable|can't start new thread": (
            f"The limit on processes and threads is {limits.processes}."
        ),
        "No such file or directory": (
            "A job does not see the mount: what `files` lists is in its working directory, by name."
        ),
    }
    return next((hint for sign, hint in hints.items() if re.search(sign, text, re.IGNORECASE)), "")
