"""`.jobs` as a user's programs reach it. Names are relative to it, and errors are the system's."""

import abc
import contextlib
import errno
import os
import shutil
from pathlib import Path

from sectorfs.config import ClientConfig, find_client_config
from sectorfs.errors import SectorError, quoted

SPOOL = ".jobs"


class SpoolFolder(abc.ABC):
    def __init__(self, mount: Path | None) -> None:
        self.mount = mount  # where the cluster is mounted, or would be

    def shown(self, name: str) -> str:
        return quoted(str(Path(self.mount or "/", SPOOL, name)))

    def exists(self, name: str) -> bool:
        return self.owner(name) is not None

    def write(self, name: str, content: bytes, mode: int = 0o666) -> None:
        """The file appears whole."""
        draft = os.path.join(os.path.dirname(name), f".draft-{os.urandom(8).hex()}")
        try:
            self._create(draft, content, mode)
            self.rename(draft, name)
        except BaseException:
            self.remove(draft)
            raise

    @abc.abstractmethod
    def files(self) -> list[str]: ...

    @abc.abstractmethod
    def owner(self, name: str) -> int | None: ...

    @abc.abstractmethod
    def read(self, name: str) -> bytes: ...

    @abc.abstractmethod
    def xattrs(self, name: str) -> dict[bytes, bytes]:
        """Of one version of the file. Raises ESTALE if that goes meanwhile."""

    @abc.abstractmethod
    def rename(self, name: str, new_name: str) -> None: ...

    @abc.abstractmethod
    def remove(self, name: str) -> None:
        """If it is there."""

    @abc.abstractmethod
    def make_private_folder(self, name: str) -> None: ...

    @abc.abstractmethod
    def remove_folder(self, name: str) -> None:
        """With its files, as far as it can be."""

    @abc.abstractmethod
    def _create(self, name: str, content: bytes, mode: int) -> None: ...


class MountedSpool(SpoolFolder):
    """It takes no credentials: a user sees what the files let them."""

    def __init__(self, mount: Path) -> None:
        super().__init__(mount)
        self._path = mount / SPOOL

    def files(self) -> list[str]:
        with os.scandir(self._path) as entries:
            return [entry.name for entry in entries if entry.is_file(follow_symlinks=False)]

    def owner(self, name: str) -> int | None:
        with contextlib.suppress(FileNotFoundError):
            return (self._path / name).lstat().st_uid
        return None

    def read(self, name: str) -> bytes:
        return (self._path / name).read_bytes()

    def xattrs(self, name: str) -> dict[bytes, bytes]:
        with (self._path / name).open("rb") as file:
            held = file.fileno()
            return {os.fsencode(key): os.getxattr(held, key) for key in os.listxattr(held)}

    def rename(self, name: str, new_name: str) -> None:
        (self._path / name).replace(self._path / new_name)

    def remove(self, name: str) -> None:
        (self._path / name).unlink(missing_ok=True)

    def make_private_folder(self, name: str) -> None:
        (self._path / name).mkdir(0o700)

    def remove_folder(self, name: str) -> None:
        shutil.rmtree(self._path / name, ignore_errors=True)

    def _create(self, name: str, content: bytes, mode: int) -> None:
        descriptor = os.open(self._path / name, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode)
        with open(descriptor, "wb") as file:
            file.write(content)


def is_mount(folder: Path) -> bool:
    return os.path.ismount(folder.resolve()) and os.path.isdir(folder / SPOOL)


def find_spool(config: Path | None, near: Path | None = None) -> SpoolFolder:
    """Of the mount that `near` or we are in, unless `config` is given; else the configured one."""
    places = [] if config else [path.absolute() for path in (near, Path()) if path]
    for folder in (above for place in places for above in (place, *place.parents)):
        if is_mount(folder):
            return MountedSpool(folder)
    return configured_spool(config)


def configured_spool(config: Path | None) -> SpoolFolder:
    """Through the config's mount if that is mounted, and otherwise with its credentials."""
    settings = ClientConfig.load(find_client_config(config))
    if settings.mount and is_mount(settings.mount):
        return MountedSpool(settings.mount)
    if settings.mount and not os.access(settings.credentials, os.X_OK):
        raise SectorError(
            errno.EACCES,
            f"nothing is mounted at {settings.mount}, and the config's credentials are not yours: "
            "ask an admin to mount it, or run `sector login`",
        )
    from sphered.spool.unmounted import UnmountedSpool

    return UnmountedSpool(settings)


def find_mount(config: Path | None, near: Path | None = None) -> Path:
    spool = find_spool(config, near)
    if not (spool.mount and isinstance(spool, MountedSpool)):
        raise SectorError(errno.ENOENT, "this needs a mount: run `sector mount` first")
    return spool.mount
