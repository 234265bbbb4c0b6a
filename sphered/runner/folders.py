"""A task's folders, and removing whatever its program leaves in them."""

import contextlib
import os
import shutil
import stat
import subprocess
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

_REUSED = ("work", "out", "input")  # the folders that are emptied between tasks, and not removed
_SCRIPT = "command"
_FOLDER_MODE = 0o755


@dataclass(frozen=True)
class TaskFolders:
    """The local folders in which tasks run, and the limits on their use."""

    scratch: Path
    files: Path  # the attachments
    memory: int = 0  # the limit, if there is one
    room: int = 0  # in the scratch space, likewise

    @cached_property
    def private(self) -> Path:
        """What a task leaves here is removed when it ends."""
        return self.scratch / ".task"

    @property
    def spare_file(self) -> Path:
        return self.scratch / ".spare"

    @cached_property
    def work(self) -> Path:
        """The working directory."""
        return self.private / "work"

    def new_folder(self, name: str) -> Path:
        """An empty one."""
        if name not in _REUSED:
            (self.private / name).mkdir()
        return self.private / name

    def script(self, text: bytes) -> Path:
        """A file with this text. The last task's serves again if it is unchanged."""
        path = self.private / _SCRIPT
        with contextlib.suppress(OSError):
            if path.lstat().st_size == len(text) and path.read_bytes() == text:
                return path
        remove_tree(path)
        path.write_bytes(text)
        return path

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
        """Runs the block in a working directory that holds only a link to each attachment."""
        links = {name: f"{self.files}/{name}" for name in os.listdir(self.files)}
        self._clear(links)  # a process that outlived the last task may have written there
        try:
            with contextlib.chdir(self.work):
                for name in links.keys() - os.listdir():
                    os.symlink(links[name], name)
                yield
        finally:
            self._clear(links)

    def _clear(self, links: dict[str, str]) -> None:
        """Empties the folders, since making them anew takes longer than a tiny task does."""
        private = str(self.private)
        for entry in _entries_of_folder(private):
            is_script = entry.name == _SCRIPT and entry.is_file(follow_symlinks=False)
            if not (is_script or entry.name in _REUSED):
                remove_tree(Path(entry))
        for name in _REUSED:
            for entry in _entries_of_folder(f"{private}/{name}"):
                is_link = name == "work" and entry.is_symlink()
                if not (is_link and os.readlink(entry) == links.get(entry.name)):
                    remove_tree(Path(entry))


def _entries_of_folder(path: str) -> list[os.DirEntry[str]]:
    """Makes the folder anew if it is missing, or a program has replaced it or changed its mode."""
    with contextlib.suppress(FileNotFoundError):
        if os.lstat(path).st_mode == stat.S_IFDIR | _FOLDER_MODE:
            return list(os.scandir(path))
        remove_tree(Path(path))
    os.mkdir(path)
    os.chmod(path, _FOLDER_MODE)
    return []


def remove_tree(path: Path) -> None:
    """Removes a file or a tree, whatever its modes and depth. It never follows a symlink."""
    try:
        if path.is_symlink() or not path.is_dir():
            path.unlink(missing_ok=True)
        else:
            shutil.rmtree(path)
    except (OSError, RecursionError):
        if os.geteuid():
            subprocess.run(["chmod", "-Rf", "u+rwx", path], stdin=subprocess.DEVNULL)
        subprocess.run(["rm", "-rf", path], stdin=subprocess.DEVNULL)
