"""`sector://` for fsspec, through which pandas, PyArrow and Dask reach Sector with no mount."""

import contextlib
import datetime
import errno
import functools
import math
import os
import stat
import time
import uuid
from collections.abc import Awaitable, Callable
from pathlib import Path, PurePosixPath
from typing import Any, TypeVar

from fsspec import AbstractFileSystem
from fsspec.callbacks import DEFAULT_CALLBACK, Callback
from fsspec.implementations.local import LocalFileSystem
from fsspec.spec import AbstractBufferedFile

from sectorfs.base.config import ClientConfig
from sectorfs.base.locations import find_client_config
from sectorfs.client import patterns
from sectorfs.client.blocking import BlockingClient, shared_client
from sectorfs.client.files.file import File
from sectorfs.client.paths import NameInFolder, Paths, local_umask
from sectorfs.errors import SectorError
from sectorfs.protocol.files import Create, Open
from sectorfs.protocol.namespace import Attr, SetAttr
from sectorfs.protocol.sessions import Caller

Result = TypeVar("Result")

TYPES = {stat.S_IFREG: "file", stat.S_IFDIR: "directory"}


class SectorFileSystem(AbstractFileSystem):  # type: ignore[misc]
    """Sector as an fsspec file system.

    `config` is the cluster's client.toml; by default, the one that `sector` would use.

    Writing a file makes its missing folders. A name that exists is never taken for a pattern.
    """

    protocol = "sector"
    root_marker = "/"

    def __init__(self, config: str | os.PathLike[str] | None = None, **options: Any) -> None:
        super().__init__(**options)
        self._config = ClientConfig.load(find_client_config(Path(config) if config else None))

    @classmethod
    def _strip_protocol(cls, path: Any) -> Any:
        if isinstance(path, list):
            return [cls._strip_protocol(one) for one in path]
        return "/" + super()._strip_protocol(path).lstrip("/")

    def info(self, path: str, **_: Any) -> dict[str, Any]:
        path = self._strip_protocol(path)
        return self._describe(path, self._stat(path, follow=False))

    def lexists(self, path: str, **_: Any) -> bool:
        """Raises if it cannot tell, since a name that seemed missing would become a pattern."""
        try:
            self._stat(path, follow=False)
        except OSError as error:
            if error.errno not in (errno.ENOENT, errno.ENOTDIR, errno.ENAMETOOLONG):
                raise
            return False
        return True

    def ls(self, path: str, detail: bool = True, **_: Any) -> list[Any]:
        path = self._strip_protocol(path)
        paths = self._paths
        found = self._stat(path)

        async def children() -> list[tuple[str, Attr]]:
            entries = [entry async for entry in paths.entries(found.ino)]
            return [(os.path.join(path, os.fsdecode(one.name)), one.attr) for one in entries]

        listed = self._run(path, children) if stat.S_ISDIR(found.mode) else [(path, found)]
        listed.sort(key=lambda child: child[0])
        return [
            self._describe(name, attr, listed=True) if detail else name for name, attr in listed
        ]

    def modified(self, path: str) -> datetime.datetime:
        return datetime.datetime.fromtimestamp(self.info(path)["mtime"], datetime.UTC)

    def created(self, path: str) -> datetime.datetime:
        if not (btime := self._stat(self._strip_protocol(path)).btime):
            raise OSError(errno.ENODATA, "it was made before birth times were kept", path)
        return datetime.datetime.fromtimestamp(btime / 1e9, datetime.UTC)

    def mkdir(self, path: str, create_parents: bool = True, **_: Any) -> None:
        entry = self._entry(path, make_folders=create_parents)
        self._run(path, self._paths.make_folder, entry, 0o777, local_umask())

    def makedirs(self, path: str, exist_ok: bool = False) -> None:
        if not exist_ok:
            self.mkdir(path)
            return
        self._run(path, self._paths.make_folders, self._strip_protocol(path), 0o777, local_umask())

    def rmdir(self, path: str) -> None:
        self._run(path, functools.partial(self._paths.remove, folder=True), self._entry(path))

    def rm_file(self, path: str) -> None:
        self._run(path, self._paths.remove, self._entry(path))

    def rm(self, path: Any, recursive: bool = False, maxdepth: int | None = None) -> None:
        for top in reversed(self.expand_path(path)):
            self._remove(self.info(top), recursive, math.inf if maxdepth is None else maxdepth)

    def glob(self, path: Any, maxdepth: int | None = None, **options: Any) -> Any:
        return patterns.matches(self, os.fspath(path), maxdepth, **options)

    def expand_path(
        self, path: Any, recursive: bool = False, maxdepth: int | None = None, **_: Any
    ) -> list[str]:
        return patterns.expand(self, path, recursive, maxdepth)

    def copy(
        self,
        path1: Any,
        path2: Any,
        recursive: bool = False,
        maxdepth: int | None = None,
        on_error: str | None = None,
        **options: Any,
    ) -> None:
        pairs = patterns.pair(self, path1, self, path2, recursive, maxdepth)
        super().copy(*pairs, recursive, on_error=on_error, **options)

    def get(
        self,
        rpath: Any,
        lpath: Any,
        recursive: bool = False,
        callback: Callback = DEFAULT_CALLBACK,
        maxdepth: int | None = None,
        **options: Any,
    ) -> None:
        pairs = patterns.pair(self, rpath, LocalFileSystem(), lpath, recursive, maxdepth)
        super().get(*pairs, callback=callback, **options)

    def put(
        self,
        lpath: Any,
        rpath: Any,
        recursive: bool = False,
        callback: Callback = DEFAULT_CALLBACK,
        maxdepth: int | None = None,
        **options: Any,
    ) -> None:
        pairs = patterns.pair(LocalFileSystem(), lpath, self, rpath, recursive, maxdepth)
        super().put(*pairs, callback=callback, **options)

    def mv(
        self, path1: Any, path2: Any, recursive: bool = False, maxdepth: int | None = None, **_: Any
    ) -> None:
        if patterns.is_single(path1) and maxdepth is None and self.lexists(path1):
            path1, target = self._strip_protocol(path1), self._strip_protocol(path2)
            if target != path1 and (patterns.has_slash(path2) or self.isdir(target)):
                target = os.path.join(target, os.path.basename(path1))
            self.rename_exactly(path1, target)
            return
        sources, targets = patterns.pair(self, path1, self, path2, recursive, maxdepth)
        moved: set[PurePosixPath] = set()
        merged = []
        for source, target in zip(sources, targets, strict=True):
            if source == target or not moved.isdisjoint(PurePosixPath(source).parents):
                continue
            if stat.S_ISDIR(self._stat(source, follow=False).mode) and self.isdir(target):
                merged.append(source)
            else:
                self.rename_exactly(source, target)
                moved.add(PurePosixPath(source))
        for folder in reversed(merged):
            self.rmdir(folder)

    def rename_exactly(self, path: str, new_path: str) -> None:
        old, new = self._entry(path), self._entry(new_path, make_folders=True)
        self._run(path, self._paths.rename, old, new)

    def cp_file(self, path1: str, path2: str, **_: Any) -> None:
        """Shares the source's extents, so no data moves."""
        original = self._stat(path1)
        if stat.S_ISDIR(original.mode):
            self.makedirs(path2, exist_ok=True)
            return
        with contextlib.suppress(FileNotFoundError):
            if self._stat(path2).ino == original.ino:
                raise OSError(errno.EINVAL, "a file cannot be copied onto itself", path2)
        opening = self.opening(path2, "wb")

        async def clone() -> None:
            files = self._client.files
            async with (
                await files.open(Open(self._caller, original.ino)) as source,
                await files.open(opening) as target,
            ):
                done = 0
                while more := await target.clone(source, done, done, original.size - done):
                    done += more

        self._run(path2, clone)

    def touch(self, path: str, truncate: bool = True, **_: Any) -> None:
        self.open(path, "wb" if truncate else "ab").close()
        ino = self._stat(path).ino
        now = time.time_ns()
        request = SetAttr(self._caller, ino, atime=now, mtime=now, times_are_now=True)
        self._run(path, self._paths.client.call, request)

    def _open(self, path: str, mode: str = "rb", **options: Any) -> "SectorFile":
        options["block_size"] = options.get("block_size") or "default"
        return SectorFile(self, path, mode, **options)

    def opening(self, path: str, mode: str) -> Open | Create:
        """The request that opens a path in one of fsspec's modes."""
        if mode == "rb":
            return Open(self._caller, self._stat(path).ino)
        if mode != "xb":
            with contextlib.suppress(FileNotFoundError):  # through any symlink, as `open` does
                ino = self._stat(path).ino
                empties = mode == "wb"
                return Open(self._caller, ino, False, True, truncate=empties, append=not empties)
        entry = self._entry(path, make_folders=True)
        truncate, exclusive = mode == "wb", mode == "xb"
        return Create(
            self._caller, *entry, 0o666, truncate=truncate, exclusive=exclusive, umask=local_umask()
        )

    @property
    def _client(self) -> BlockingClient:
        return shared_client(self._config)

    @property
    def _paths(self) -> Paths:
        return self._client.paths

    @property
    def _caller(self) -> Caller:
        return self._paths.caller

    def _run(self, path: str, function: Callable[..., Awaitable[Result]], *values: Any) -> Result:
        """Raises OSError's own subclasses, such as FileNotFoundError, which callers rely on."""
        try:
            return self._client.run(function, *values)
        except SectorError as error:
            raise OSError(error.errno, str(error), path) from None

    def _stat(self, path: str, *, follow: bool = True) -> Attr:
        look = functools.partial(self._paths.stat, follow=follow)
        return self._run(path, look, self._strip_protocol(path))

    def _entry(self, path: str, *, make_folders: bool = False) -> NameInFolder:
        folder, name = os.path.split(self._strip_protocol(path))
        if make_folders:
            parent = self._run(path, self._paths.make_folders, folder, 0o777, local_umask())
        else:
            parent = self._stat(folder)
        return NameInFolder(parent.ino, os.fsencode(name or "."))

    def _describe(self, path: str, attr: Attr, *, listed: bool = False) -> dict[str, Any]:
        """A symlink is described as its target, but a listing does not lead a walk through one."""
        is_link = stat.S_ISLNK(attr.mode)
        if is_link:
            with contextlib.suppress(OSError):
                target = self._stat(path)
                attr = attr if listed and stat.S_ISDIR(target.mode) else target
        return {
            "name": path,
            "type": TYPES.get(stat.S_IFMT(attr.mode), "other"),
            "islink": is_link,
            "mtime": attr.mtime / 1e9,
            **{key: getattr(attr, key) for key in ("size", "mode", "uid", "gid", "ino", "version")},
        }

    def _remove(self, found: dict[str, Any], recursive: bool, depth: float) -> None:
        if found["islink"] or found["type"] != "directory":
            self.rm_file(found["name"])
            return
        for child in self.ls(found["name"]) if recursive and depth > 0 else ():
            self._remove(child, recursive, depth - 1)
        self.rmdir(found["name"])


class SectorFile(AbstractBufferedFile):  # type: ignore[misc]
    """An open file. In a transaction, it has a temporary name until the commit."""

    fs: SectorFileSystem
    closed: bool

    def __init__(self, fs: SectorFileSystem, path: str, mode: str, **options: Any) -> None:
        if mode not in ("rb", "wb", "ab", "xb"):
            raise ValueError(f"the mode {mode!r} is not supported: use rb, wb, ab or xb")
        self._written_as = path
        if mode != "rb" and not options.get("autocommit", True):
            if mode != "wb":
                raise ValueError(f"the mode {mode!r} is not supported in a transaction")
            self._written_as = os.path.join(os.path.dirname(path), f".{uuid.uuid4().hex}.draft")
        self._client = fs._client
        self._file: File = fs._run(
            path, self._client.files.open, fs.opening(self._written_as, mode)
        )
        options["size"] = self._file.attr.size  # not the one that a pickled file brings along
        super().__init__(fs, path, mode, **options)

    def _fetch_range(self, start: int, end: int) -> bytes:
        size = max(0, min(end, self.size) - start)
        return bytes(self.fs._run(self.path, self._file.read, start, size))

    def _upload_chunk(self, final: bool = False) -> bool:
        position = None if self.mode == "ab" else self.offset
        if data := self.buffer.getvalue():
            self.fs._run(self.path, self._file.write, position, data)
        if final:
            self.fs._run(self.path, self._file.flush)
        return True

    def close(self) -> None:
        if not self.closed:
            try:
                super().close()
            finally:
                self.closed = True
                if self.mode == "rb":  # often left to the collector, which must not block
                    self._client.close_soon(self._file)
                else:
                    self.fs._run(self.path, self._file.close)

    def commit(self) -> None:
        self.fs.rename_exactly(self._written_as, self.path)

    def discard(self) -> None:
        self.fs.rm_file(self._written_as)
