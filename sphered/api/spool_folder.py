"""`.jobs` as a user's programs reach it. Names are relative to it, and errors are the system's."""

import abc
import contextlib
import os
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from sectorfs.errors import quoted
from sectorfs.protocol.namespace import RENAME_NOREPLACE
from sphered.model.paths import ORIGIN

SPOOL = ".jobs"
AT_FDCWD = -100


class FileStat(NamedTuple):
    uid: int
    inode: int
    mtime: int  # nanoseconds


class SpoolFolder(abc.ABC):
    """The file operations on `.jobs` that submitting and watching a job take."""

    def __init__(self, mount: Path | None) -> None:
        self.mount = mount  # where the cluster is mounted, or would be

    def shown(self, name: str) -> str:
        return quoted(str(Path(self.mount or "/", SPOOL, name)))

    def exists(self, name: str) -> bool:
        return self.stat(name) is not None

    def place_of(self, folder: Path) -> bytes:
        """A local folder's path from Sector's root, or its absolute path if it is not in Sector."""
        return bytes(folder.resolve())

    def write(self, name: str, content: bytes, origin: bytes = b"") -> None:
        """The file appears whole."""
        with self.drafted(os.path.dirname(name), content, origin) as draft:
            self.rename(draft, name)

    def own_uid(self) -> int:
        """Who the cluster takes this user for, which need not be their uid on this host."""
        with self.drafted("", b"") as draft:
            found = self.stat(draft)
            self.remove(draft)
        assert found
        return found.uid

    @contextlib.contextmanager
    def drafted(self, folder: str, content: bytes, origin: bytes = b"") -> Iterator[str]:
        """A hidden file, for the block to rename. `origin` is what `./` means in a spec."""
        draft = os.path.join(folder, f".draft-{os.urandom(8).hex()}")
        try:
            self._create(draft, content, {ORIGIN: origin} if origin else {})
            yield draft
        except BaseException:
            self.remove(draft)
            raise

    @abc.abstractmethod
    def files(self) -> list[str]: ...

    @abc.abstractmethod
    def stat(self, name: str) -> FileStat | None: ...

    @abc.abstractmethod
    def read(self, name: str) -> bytes: ...

    @abc.abstractmethod
    def xattrs(self, name: str) -> dict[bytes, bytes]:
        """Of one version of the file. Raises ESTALE if that goes meanwhile."""

    @abc.abstractmethod
    def rename(self, name: str, new_name: str, *, replace: bool = True) -> None: ...

    @abc.abstractmethod
    def remove(self, name: str) -> bool:
        """Says whether it was there."""

    @abc.abstractmethod
    def make_private_folder(self, name: str) -> None: ...

    @abc.abstractmethod
    def remove_folder(self, name: str) -> None:
        """With its files, as far as it can be."""

    @abc.abstractmethod
    def _create(self, name: str, content: bytes, xattrs: dict[bytes, bytes]) -> None: ...


class MountedSpool(SpoolFolder):
    """It takes no credentials: a user sees what the files let them."""

    def __init__(self, mount: Path) -> None:
        super().__init__(mount)
        self._path = mount / SPOOL

    def files(self) -> list[str]:
        with os.scandir(self._path) as entries:
            return [entry.name for entry in entries if entry.is_file(follow_symlinks=False)]

    def stat(self, name: str) -> FileStat | None:
        with contextlib.suppress(FileNotFoundError):
            found = (self._path / name).lstat()
            return FileStat(found.st_uid, found.st_ino, found.st_mtime_ns)
        return None

    def place_of(self, folder: Path) -> bytes:
        folder, root = folder.resolve(), self._path.parent.resolve()
        if folder in (root, root / SPOOL):
            return b""
        return bytes(folder.relative_to(root) if folder.is_relative_to(root) else folder)

    def read(self, name: str) -> bytes:
        return (self._path / name).read_bytes()

    def xattrs(self, name: str) -> dict[bytes, bytes]:
        with (self._path / name).open("rb") as file:
            held = file.fileno()
            return {os.fsencode(key): os.getxattr(held, key) for key in os.listxattr(held)}

    def rename(self, name: str, new_name: str, *, replace: bool = True) -> None:
        old, new = self._path / name, self._path / new_name
        if replace:
            old.replace(new)
            return
        import ctypes  # Python has no renameat2

        libc = ctypes.CDLL(None, use_errno=True)
        if libc.renameat2(AT_FDCWD, bytes(old), AT_FDCWD, bytes(new), RENAME_NOREPLACE):
            raise OSError(code := ctypes.get_errno(), os.strerror(code), str(new))

    def remove(self, name: str) -> bool:
        with contextlib.suppress(FileNotFoundError):
            (self._path / name).unlink()
            return True
        return False

    def make_private_folder(self, name: str) -> None:
        (self._path / name).mkdir(0o700)

    def remove_folder(self, name: str) -> None:
        shutil.rmtree(self._path / name, ignore_errors=True)

    def _create(self, name: str, content: bytes, xattrs: dict[bytes, bytes]) -> None:
        descriptor = os.open(self._path / name, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600)
        with open(descriptor, "wb") as file:
            for key, value in xattrs.items():
                os.setxattr(descriptor, key, value)
            file.write(content)


def is_mount(folder: Path) -> bool:
    return os.path.ismount(folder.resolve()) and os.path.isdir(folder / SPOOL)
