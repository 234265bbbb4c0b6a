"""Finding all that a stage's `environment` and `read` name, with the submitter's rights.

Symlinks stay as they are, so whatever they lead to in Sector is taken in too, at its own path.
"""

import errno
import os
import stat
from collections.abc import Sequence
from dataclasses import dataclass, field

from sectorfs.base.sizes import format_size
from sectorfs.errors import Fenced, SectorError, quoted
from sectorfs.protocol.namespace import JOBS_INO, ROOT_INO
from sectorfs.protocol.pipelines import WatchedNames, WatchKind
from sectorfs.protocol.trees import MAX_LISTED_FOLDERS, TreeEntry
from sphered.jobs.concurrency import map_at_once
from sphered.jobs.matching import MAX_FILES, JobPaths, glob_watches
from sphered.model.errors import JobFailure
from sphered.model.globs import ANY_DEPTH, WILDCARD, name_matches
from sphered.model.spec import Stage
from sphered.model.view import FOLDER, ImageEntry

MAX_SYMLINKS = 40  # in one path, as in Linux
LISTINGS_AT_ONCE = 4
USUAL_MOUNT = b"/sector"  # for a job that was submitted without one
_ROOT = TreeEntry(0, b"", ROOT_INO, FOLDER, 0, 0, 0, b"", True)


@dataclass
class FoundView:
    """What a stage is to see. Its paths are from Sector's root, and have no symlinks on the way."""

    mounts: list[bytes]  # where it is seen
    environment: bytes = b""  # as the program spells it
    entries: dict[bytes, ImageEntry] = field(default_factory=dict)
    tops: list[bytes] = field(default_factory=list)  # the files and folders that are in it whole
    folders: set[int] = field(default_factory=set)  # the inodes of all that were looked into


async def find_view(namespace: JobPaths, stage: Stage, room: int | None = None) -> FoundView:
    """`room` is the most that its files may hold."""
    search = _ViewSearch(namespace, room)
    named = [("environment", stage.environment)] if stage.environment else []
    for key, pattern in [*named, *(("read", pattern) for pattern in stage.read)]:
        try:
            await (search.add_pattern if key == "read" else search.add_environment)(pattern)
        except Fenced:
            raise
        except SectorError as error:
            raise JobFailure(f"{key} {pattern[:200]!r}: {error}", error.errno) from error
    return search.view


def _below(folder: bytes, name: bytes) -> bytes:
    return folder + b"/" + name if folder else name


class _ViewSearch:
    """Builds one view. It asks the master for each folder once, and for many in one request."""

    def __init__(self, namespace: JobPaths, room: int | None) -> None:
        self.view = FoundView(namespace.mounts or [USUAL_MOUNT])
        self._namespace = namespace
        self._room = room
        self._size = 0
        self._known = {b"": _ROOT}  # by path, whether in the view or not
        self._children: dict[bytes, list[bytes]] = {}  # the paths in each folder that was listed
        self._taken: set[bytes] = set()  # folders that are in the view whole
        self._links: list[bytes] = []  # in those, and yet to be followed

    async def add_environment(self, written: str) -> None:
        root, names = await self._namespace.split(written)
        if (top := await self._resolve(b"", names)) is None:
            raise JobFailure("there is no such folder in Sector", errno.ENOENT)
        if not self._is_folder(await self._resolve(top, [b"bin"])):
            raise JobFailure("it has no bin/: name the top folder of a venv or conda environment")
        await self._take([top])
        # A venv borrows the library of the Python that made it, which may be in Sector too.
        python = await self._resolve(top, [b"bin", b"python"])
        base, name = os.path.split(os.path.dirname(python or b""))
        if name == b"bin" and base != top:
            parts = [await self._resolve(base, [name]) for name in (b"bin", b"lib", b"lib64")]
            await self._take([path for path in parts if path])
        mount = root.rstrip(b"/") or self.view.mounts[0]
        self.view.environment = os.path.normpath(b"/".join([mount, *names]))

    async def add_pattern(self, written: str) -> None:
        names = (await self._namespace.split(written))[1]
        while names[-1:] == [ANY_DEPTH]:
            names.pop()
        found = [b""]
        for name in names:
            found = await self._step([path for path in found if self._is_folder(path)], name)
        if written.endswith(("/", "/**")):
            found = [path for path in found if self._is_folder(path)]
        if not found:
            raise JobFailure("it matches no file: check the path", errno.ENOENT)
        await self._take(found)

    async def _step(self, folders: list[bytes], pattern: bytes) -> list[bytes]:
        """What one name of a glob leads to from these folders."""
        if pattern == ANY_DEPTH:
            return await self._with_subfolders(folders)
        is_wild = bool(WILDCARD.search(pattern))
        if is_wild:
            inos = (self._known[path].ino for path in folders)
            await self._namespace.will_read(w for ino in inos for w in glob_watches(ino, pattern))
            await self._list(folders)
        found = []
        for folder in folders:
            names = [pattern]
            if is_wild and (b"*" in pattern or _below(folder, pattern) not in self._known):
                children = (self._known[path].name for path in self._children[folder])
                names = [name for name in children if name_matches(name, pattern)]
            for name in names:
                if (path := await self._resolve(folder, [name])) is not None:
                    found.append(path)
                elif _below(folder, name) in self._known:
                    link = quoted(_below(folder, name))
                    raise JobFailure(f"the symlink {link} leads to nothing in Sector")
        return list(dict.fromkeys(found))

    async def _with_subfolders(self, level: list[bytes]) -> list[bytes]:
        found = []
        while level:
            found += level
            await self._will_read(level, WatchKind.FOLDERS)
            await self._list(level)
            below = (path for folder in level for path in self._children[folder])
            level = [p for p in below if self._is_folder(p) and self._known[p].name[:1] != b"."]
        return found

    async def _resolve(self, here: bytes, names: Sequence[bytes]) -> bytes | None:
        """Where the names lead, if to anything in Sector. What they pass joins the view."""
        ahead, followed = list(names)[::-1], 0
        while ahead:
            name = ahead.pop()
            if not self._is_folder(here) or (name == b".." and not here):
                return None
            if name in (b"", b".", b".."):
                here = os.path.dirname(here) if name == b".." else here
                continue
            if not (entry := await self._look_up(here, name)):
                return None
            path = _below(here, name)
            if not stat.S_ISREG(entry.mode):
                self._add_with_folders(path)
            if not stat.S_ISLNK(entry.mode):
                here = path
                continue
            target, followed = entry.target, followed + 1
            if target.startswith(b"/"):
                mounts = (m for m in self.view.mounts if (target + b"/").startswith(m + b"/"))
                if not (mount := next(mounts, None)):
                    return None
                here, target = b"", target[len(mount) :]
            if followed > MAX_SYMLINKS:
                return None
            ahead += target.split(b"/")[::-1]
        return here

    async def _look_up(self, folder: bytes, name: bytes) -> TreeEntry | None:
        path = _below(folder, name)
        await self._will_read([folder], WatchKind.NAME, name)
        if path not in self._known and folder not in self._children:
            self.view.folders.add(ino := self._known[folder].ino)
            for entry in await self._namespace.list_entries([ino], name):
                self._known[path] = entry
        return self._known.get(path)

    async def _will_read(self, folders: list[bytes], kind: WatchKind, name: bytes = b"") -> None:
        inos = (self._known[path].ino for path in folders if path not in self._taken or not name)
        await self._namespace.will_read(WatchedNames(ino, kind, name) for ino in inos)

    async def _list(self, folders: list[bytes]) -> None:
        paths = {self._known[path].ino: path for path in folders if path not in self._children}
        for path in paths.values():
            self._require_readable(path)
            self._children[path] = []
        self.view.folders.update(inos := sorted(paths))

        async def list_some(first: int) -> None:
            batch = inos[first : first + MAX_LISTED_FOLDERS]
            for entry in await self._namespace.list_entries(batch):
                if entry.ino != JOBS_INO:
                    folder = paths[entry.folder]
                    self._known[path := _below(folder, entry.name)] = entry
                    self._children[folder].append(path)
            if len(self._known) > MAX_FILES:
                raise JobFailure(f"it has over {MAX_FILES:,} files and folders: name fewer")

        await map_at_once(list_some, range(0, len(inos), MAX_LISTED_FOLDERS), LISTINGS_AT_ONCE)

    async def _take(self, tops: list[bytes]) -> None:
        """Adds these files and folders whole, and then all that the symlinks in them lead to."""
        while tops:
            self.view.tops += tops
            for path in tops:
                self._add_with_folders(path)
            level = [path for path in tops if self._is_folder(path)]
            while level := [path for path in dict.fromkeys(level) if path not in self._taken]:
                self._taken.update(level)
                await self._will_read(level, WatchKind.ALL)
                await self._list(level)
                level = self._add_contents(level)
            links, self._links = self._links, []
            tops = list(dict.fromkeys([top for link in links for top in await self._follow(link)]))

    def _add_contents(self, folders: list[bytes]) -> list[bytes]:
        """Returns their subfolders."""
        subfolders = []
        for folder in folders:
            for path in self._children[folder]:
                kind = stat.S_IFMT(self._add(path).mode)
                if kind == stat.S_IFDIR:
                    subfolders.append(path)
                elif kind == stat.S_IFLNK:
                    self._links.append(path)
        return subfolders

    async def _follow(self, link: bytes) -> list[bytes]:
        """What the link leads to, if that is still missing. It dangles if the user may not read."""
        folder, name = os.path.split(link)
        try:
            path = await self._resolve(folder, [name])
        except SectorError as error:
            if error.errno != errno.EACCES:
                raise
            return []
        if path is None or not self._known[path].is_readable:
            return []
        return (
            [] if path in (self._taken if self._is_folder(path) else self.view.entries) else [path]
        )

    def _add_with_folders(self, path: bytes) -> None:
        while path and path not in self.view.entries:
            self._add(path)
            path = os.path.dirname(path)

    def _add(self, path: bytes) -> TreeEntry:
        """Leaves out a pipe, socket or device."""
        entry, entries = self._known[path], self.view.entries
        kind = stat.S_IFMT(entry.mode)
        if kind == stat.S_IFREG and path not in entries:
            if not entry.is_readable:
                self._require_readable(path)
            entries[path] = ImageEntry(
                path, entry.mode, entry.size, entry.mtime, entry.ino, entry.version
            )
            self._size += entry.size
            if self._room is not None and self._size > self._room:
                raise JobFailure(
                    f"with {quoted(path)}, the job's `environment` and `read` come to over "
                    f"{format_size(self._room)}, which is the most that any node holds for them. "
                    "Name fewer files, or raise `read_cache` in a host's settings"
                )
        elif kind == stat.S_IFDIR:
            entries[path] = ImageEntry(path, FOLDER)
        elif kind == stat.S_IFLNK:
            entries[path] = ImageEntry(path, entry.mode, target=entry.target)
        return entry

    def _require_readable(self, path: bytes) -> None:
        if not self._known[path].is_readable:
            raise JobFailure(f"the submitter may not read {quoted(path)}", errno.EACCES)

    def _is_folder(self, path: bytes | None) -> bool:
        return path is not None and stat.S_ISDIR(self._known[path].mode)
