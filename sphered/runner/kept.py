"""Finding the files that a task gives besides its part: $SPHERE_OUTDIR's, and `keep`'s."""

import glob
import os
import stat
from collections.abc import Iterable
from pathlib import Path

from sectorfs.errors import quoted
from sphered.model.globs import choices
from sphered.model.protocol import KEPT_PREFIX, MAX_OUTDIR_FILES, OUTDIR_PREFIX
from sphered.runner.folders import TaskFolders
from sphered.runner.task_io import Failed


def result_files(outdir: Path, keep: list[str], folders: TaskFolders) -> dict[bytes, Path]:
    """The files by the names that the task's outcome gives them, in order."""
    left = _files_below(outdir, outdir.iterdir(), "in $SPHERE_OUTDIR")
    if not keep:
        return left
    work, attached = folders.work, set(os.listdir(folders.files))
    patterns = (choice for pattern in keep for choice in choices(pattern))
    matches = {
        Path(m) for each in patterns for m in glob.iglob(each, root_dir=work, recursive=True)
    }
    tops = set(work.iterdir()) if Path() in matches else {work / path for path in matches}
    own = (path for path in tops if path.relative_to(work).parts[0] not in attached)
    kept = _files_below(work, own, "matched by `keep`")
    return {KEPT_PREFIX + name: path for name, path in kept.items()} | {
        OUTDIR_PREFIX + name: path for name, path in left.items()
    }


def _files_below(folder: Path, tops: Iterable[Path], where: str) -> dict[bytes, Path]:
    found: dict[bytes, Path] = {}
    pending, seen = list(tops), set()
    while pending:
        if (path := pending.pop()) in seen:
            continue
        seen.add(path)
        mode, name = path.lstat().st_mode, bytes(path.relative_to(folder))
        if stat.S_ISDIR(mode):
            pending += path.iterdir()
        elif stat.S_ISREG(mode):
            found[name] = path
        else:
            raise Failed(f"{quoted(name)} {where} is a link or a special file: leave a copy")
        if len(found) > MAX_OUTDIR_FILES:
            raise Failed(f"over {MAX_OUTDIR_FILES} files are {where}: archive them")
    return dict(sorted(found.items()))
