"""Telling a user why a segment failed."""

import re
import signal

from sectorfs.base.sizes import format_size
from sectorfs.errors import quoted
from sphered.model.protocol import Driver, Task
from sphered.model.variables import describe_values
from sphered.spe.worker.messages import Fork

LINES_OF_LOG = 20
CHARACTERS_OF_LOG = 4000
LINES_OF_LAST_WORDS = 8


def describe_failure(task: Task, reason: str, log: str = "", limits: Fork | None = None) -> str:
    tail = "\n".join(log[-CHARACTERS_OF_LOG:].rstrip().split("\n")[-LINES_OF_LOG:])
    has_segment = not (isinstance(task.program, Driver) or task.check_only)
    lines = [reason if not has_segment else f"{describe_segment(task)}: {reason}"]
    if tail:
        lines += ["Its standard error ends with:", tail]
    # An earlier complaint is not why it failed, and a limit that was enforced is named already.
    last_words = "\n".join([reason, *tail.split("\n")[-LINES_OF_LAST_WORDS:]])
    if (
        limits
        and not reason.startswith("it went over")
        and (hint := _limit_behind(last_words, limits))
    ):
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
        return f"segment {task.number}{describe_values(task.values)}"
    given = task.inputs[0]
    end = given.source.size if given.end is None else given.end
    return f"{quoted(given.source.name)}, bytes {given.start} to {end}"


def _limit_behind(text: str, limits: Fork) -> str:
    """A program that meets a limit knows only that a system call has failed."""
    hints = {
        r"MemoryError|bad_alloc|(?<!CUDA )out of memory|memory exhausted|cannot allocate": (
            f"The memory limit is {format_size(limits.memory)}: raise `memory` in the spec."
        ),
        r"SIGXFSZ|File too large|File size limit": (
            f"The limit on scratch space is {format_size(limits.scratch)}."
        ),
        r"(fork|thread)[^:]*:.*Resource temporarily unavailable|can't start new thread|"
        r"(?s:(fork|Popen|subprocess).*BlockingIOError)": (
            f"The limit on processes and threads is {limits.processes}."
        ),
    }
    return next((hint for sign, hint in hints.items() if re.search(sign, text, re.IGNORECASE)), "")
