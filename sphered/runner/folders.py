"""A task's folders, and removing whatever its program leaves in them."""

import contextlib
import os
import shutil
import stat
import subprocess
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class TaskFolders:
    """The local folders in which tasks run, and the limits on their use."""

    scratch: Path
    files: Path  # the attachments
    memory: int = 0  # the limit, if there is one
    room: int = 0  # in the scratch space, likewise

    @property
    def private(self) -> Path:
        """Lasts for one task."""
        return self.scratch / ".task"

    @property
    def spare_file(self) -> Path:
        return self.scratch / ".spare"

    @property
    def work(self) -> Path:
        """The working directory."""
        return self.private / "work"

    def new_folder(self, name: str) -> Path:
        (self.private / name).mkdir()
        return self.private / name

    def files_left(self) -> Iterator[str]:
        """The files in the working directory that hold anything, but for Python's caches."""
        work = self.work
        for folder, folders, names in os.walk(work):
            folders[:] = [name for name in folders if name != "__pycache__"]
            for path in (Path(folder, name) for name in names):
                if stat.S_ISREG((found := path.lstat()).st_mode) and found.st_size:
                    yield str(path.relative_to(work))

    @contextlib.contextmanager
    def entered(self) -> Iterator[None]:
        """In a fresh working directory, with a link to each attachment."""
        remove_tree(self.private)
        self.private.mkdir()
        try:
            with contextlib.chdir(self.new_folder("work")):
                for name in os.listdir(self.files):
                    os.symlink(self.files / name, name)
                yield
        finally:
            remove_tree(self.private)


def remove_tree(path: Path) -> None:
    """Never follows a link."""
    try:
        if path.is_symlink() or not path.is_dir():
            path.unlink(missing_ok=True)
        else:
            shutil.rmtree(path)
    except (OSError, RecursionError):
        if os.geteuid():
            subprocess.run(["chmod", "-Rf", "u+rwx", path], stdin=subprocess.DEVNULL)
        subprocess.run(["rm", "-rf", path], stdin=subprocess.DEVNULL)
