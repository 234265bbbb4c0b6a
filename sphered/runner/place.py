"""Whether a task's program gets $SPHERE_TASK.

One more input file moves every later segment to another place in its stage. A result can be used at
its new place only if its program could not see the old one. So a job with `reuse` sets the variable
only for a program that may name it.
"""

import functools
import mmap
import os
from collections.abc import Iterator
from pathlib import Path

from sphered.model.protocol import Command, Task

NUMBER = "SPHERE_TASK"
LARGEST_SCRIPT = 1 << 20
MOST_FILES, MOST_BYTES = 20_000, 256 << 20  # to search. Beyond either, any of them may name it


def gets_number(task: Task, files: Path) -> bool:
    if not task.reuse or not (task.inputs or task.values):
        return True
    text = task.program.text if isinstance(task.program, Command) else ""
    if any(NUMBER in each for each in (text, *task.env.values(), *task.values.values())):
        return True
    mounts = task.view.mounts[:1] if task.view else []
    return _may_name_it((bytes(files), *mounts), task.environment)


@functools.cache  # a process serves one program, with one set of files
def _may_name_it(folders: tuple[bytes, ...], environment: bytes) -> bool:
    """Whether any file that the program can run may mention the variable.

    Of an environment, only the scripts in `bin` are searched.
    """
    skipped = os.stat(environment) if environment else None
    own = [path for top in folders for path in _files_in(top, skipped)]
    scripts = _files_in(os.path.join(environment, b"bin"), None) if environment else ()
    searched = [path for path in own if _is_small(path) or os.access(path, os.X_OK)]
    searched += filter(_is_small, scripts)
    if len(searched) > MOST_FILES or sum(map(os.path.getsize, searched)) > MOST_BYTES:
        return True
    return any(map(_names_it, searched))


def _files_in(top: bytes, skipped: os.stat_result | None) -> Iterator[bytes]:
    for folder, subfolders, names in os.walk(top):
        if skipped and os.path.samestat(os.stat(folder), skipped):
            subfolders.clear()
            continue
        yield from filter(os.path.isfile, (os.path.join(folder, name) for name in names))


def _is_small(path: bytes) -> bool:
    return os.path.getsize(path) <= LARGEST_SCRIPT


def _names_it(path: bytes) -> bool:
    if not os.path.getsize(path):
        return False
    with open(path, "rb") as file, mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) as content:
        return content.find(NUMBER.encode()) >= 0
