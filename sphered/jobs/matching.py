"""Finding the files that a spec's paths, folders and globs name, with the submitter's rights."""

import contextlib
import errno
import os
import stat
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from sectorfs.client.paths import Paths
from sectorfs.client.session.client import Client
from sectorfs.errors import Fenced, SectorError, quoted
from sectorfs.protocol.namespace import Attr, GetAttr
from sectorfs.protocol.pipelines import WatchedNames, WatchKind
from sectorfs.protocol.sessions import Caller
from sectorfs.protocol.trees import ListEntries, TreeEntry
from sphered.jobs.concurrency import map_at_once
from sphered.jobs.markers import is_marker
from sphered.model.errors import JobFailure
from sphered.model.globs import ANY_DEPTH, WILDCARD, choices, name_matches
from sphered.model.paths import ORIGIN, common_folder, is_dotted
from sphered.model.retries import JOB_RETRIES
from sphered.records.formats import INDEX_SUFFIX

MAX_FILES = 250_000
MAX_PATH = 4096


class JobPaths(Paths):
    """Sector's tree as a spec spells it: through a mount, or from the root."""

    def __init__(
        self, client: Client, caller: Caller, mount_points: Sequence[bytes], spec: int
    ) -> None:
        self._spec = spec
        self._origin: bytes | None = None
        self.mounts = sorted({point.rstrip(b"/") for point in mount_points}, key=len, reverse=True)
        super().__init__(client, caller, tuple(self.mounts), retry=JOB_RETRIES)

    # These five do nothing but for a standing job, which has a `WatchedPaths`.

    @property
    def unwatched(self) -> "JobPaths":
        """For paths that are not among what the job reads."""
        return self

    async def will_read(self, names: Iterable[WatchedNames]) -> None:
        """To be called before a folder is listed. A path that is looked up needs no call."""

    async def will_write(self, folder: int, name: bytes) -> None:
        pass

    async def unsettled(self, versions: Iterable[tuple[int, int]]) -> set[int]:
        """Those of the inodes that are being written, or no longer have the given versions."""
        return set()

    async def require_settled(self, files: Iterable[tuple[bytes, int, int]]) -> None:
        """Returns only if none is unsettled. Each is a name, an inode and a version."""

    async def split(self, written: str) -> tuple[bytes, list[bytes]]:
        """How the path spells the root, and its names from there on."""
        path = written.encode()
        if len(path) > MAX_PATH:
            raise JobFailure(f"the path {written[:80]!r}... is longer than {MAX_PATH} bytes")
        names = _names_in(path)
        if is_dotted(written):
            return b"", await self._from_origin(written, names)
        if not path.startswith(b"/"):
            return b"", names
        for mount in self.mounts:
            leading = mount.split(b"/")[1:]
            if names[: len(leading)] == leading:
                return mount + b"/", names[len(leading) :]
        if names and not await self.find(names[0]):
            mounted = f" (mounted at {quoted(self.mounts[0])})" if self.mounts else ""
            raise JobFailure(
                f"{quoted(path)} is outside Sector{mounted}: "
                "write a path in the mount, or one relative to its root",
                errno.ENOENT,
            )
        return b"/", names

    async def _from_origin(self, written: str, names: list[bytes]) -> list[bytes]:
        if self._origin is None:
            spec = await self.client.call(GetAttr(self.caller, self._spec))
            self._origin = await self.xattr(spec, ORIGIN)
        above = self._origin.split(b"/") if self._origin else []
        ups = _leading_ups(names)
        if self._origin.startswith(b"/") or ups > len(above):
            raise JobFailure(
                f"{written[:200]!r} is relative to {quoted(self._origin or b'/')}, "
                "and so is outside Sector: write a path in the mount, or one relative to its root "
                "with no dot in front",
                errno.ENOENT,
            )
        return above[: len(above) - ups] + names[ups:]

    def bare(self, path: bytes) -> bytes:
        """The path from the root, however it is spelled."""
        mount = next((mount for mount in self.mounts if path.startswith(mount + b"/")), b"")
        return os.path.normpath(path[len(mount) :].lstrip(b"/"))

    async def list_entries(self, folders: list[int], name: bytes = b"") -> list[TreeEntry]:
        """All that is in these folders, or only what has that name."""
        entries: list[TreeEntry] = []
        while True:
            after = (entries[-1].folder, entries[-1].name) if entries else (0, b"")
            page = await self.client.call(ListEntries(self.caller, folders, name, after))
            entries += page.entries
            if not page.more or len(entries) > MAX_FILES:  # which its caller refuses
                return entries
            folders = [folder for folder in folders if folder >= entries[-1].folder]

    async def xattr(self, file: Attr, name: bytes) -> bytes:
        """Empty if the file has none of that name."""
        try:
            return await self.get_xattr(file.ino, name)
        except SectorError as error:
            if error.errno != errno.ENODATA:
                raise
        return b""


def glob_watches(folder: int, pattern: bytes) -> list[WatchedNames]:
    """All the names that `name_matches` lets through."""
    globs = (os.fsencode(choice) for choice in choices(os.fsdecode(pattern)))
    return [
        WatchedNames(folder, WatchKind.NAME, pattern),
        *(WatchedNames(folder, WatchKind.GLOB, glob) for glob in globs),
    ]


def _names_in(path: bytes) -> list[bytes]:
    return [name for name in path.split(b"/") if name not in (b"", b".")]


def _leading_ups(names: list[bytes]) -> int:
    return next((at for at, name in enumerate(names) if name != b".."), len(names))


class Match(NamedTuple):
    path: bytes  # from the root
    name: bytes  # as the spec would spell it
    relative: bytes  # below the pattern's fixed prefix
    attr: Attr
    idx: Attr | None  # of FILE.idx
    index_fault: str = ""  # why the index that it has cannot be used


@dataclass
class SearchedPaths:
    """What patterns have looked at, so that an output can be kept out of it."""

    inos: set[int] = field(default_factory=set)
    wanted_in: defaultdict[int, set[bytes]] = field(default_factory=lambda: defaultdict(set))
    passed_over: set[bytes] = field(default_factory=set)  # the paths of other programs' markers

    def would_match(self, folder: int, name: bytes) -> bool:
        return any(name_matches(name, pattern) for pattern in self.wanted_in.get(folder, ()))


class _Folder(NamedTuple):
    ino: int
    path: bytes  # from the root, with a slash after each name
    rest: tuple[bytes, ...]  # the pattern for what is below it


def _asks_for(name: bytes, pattern: bytes) -> bool:
    """Whether a pattern that matches a marker is meant for it, as `_*` is and `*` is not."""
    return any(
        choice == name or choice[:1] == name[:1] == b"_"
        for choice in map(os.fsencode, choices(os.fsdecode(pattern)))
    )


async def match(
    namespace: JobPaths, key: str, pattern: str, reach: SearchedPaths, *, everything: bool = False
) -> list[Match]:
    """The files that a pattern names, in sorted order. `key` is the spec's key, for errors.

    With `everything`, a folder keeps its own name, its dot-files, markers and index files.
    """
    try:
        found = await _Search(namespace, reach, everything).run(pattern)
    except Fenced:
        raise
    except SectorError as error:
        raise JobFailure(f"{key} {pattern[:200]!r}: {error}", error.errno) from error
    if not found:
        advice = "check the path"
        with contextlib.suppress(JobFailure):
            is_bare = not (pattern.startswith("/") or is_dotted(pattern))
            if is_bare and await match(namespace, key, f"./{pattern}", SearchedPaths()):
                advice = (
                    f"it starts at Sector's root. For the spec's folder, write {'./' + pattern!r}"
                )
        raise JobFailure(f"{key} {pattern!r} matches no file: {advice}", errno.ENOENT)
    return sorted(found, key=lambda each: each.path)


async def match_all(namespace: JobPaths, patterns: list[str], reach: SearchedPaths) -> list[Match]:
    """The files of several patterns, each once, in sorted order, with distinct relative names."""
    found: dict[tuple[bytes, int], Match] = {}
    lists = await map_at_once(lambda each: match(namespace, "input", each, reach), patterns)
    for each in (each for matches in lists for each in matches):
        found.setdefault((each.path, each.attr.ino), each)
    if len(found) > MAX_FILES:
        raise JobFailure(f"the input has over {MAX_FILES:,} files: split the job")
    matches = [found[key] for key in sorted(found)]
    if len({each.name.startswith(b"/") for each in matches}) > 1:  # so that they share a prefix
        matches = [each._replace(name=each.path) for each in matches]
    if len({each.relative for each in matches}) == len(matches):
        return matches
    shared = len(common_folder([each.path for each in matches]))
    return [each._replace(relative=each.path[shared:]) for each in matches]


class _Search:
    """One walk of the tree for the files that a pattern names."""

    def __init__(self, namespace: JobPaths, reach: SearchedPaths, everything: bool) -> None:
        self._namespace = namespace
        self._reach = reach
        self._everything = everything
        self._files: dict[bytes, tuple[Attr, Attr | None]] = {}
        self._seen: set[tuple[int, tuple[bytes, ...]]] = set()
        self._folders: list[_Folder] = []
        self._linked: list[_Folder] = []

    async def run(self, pattern: str) -> list[Match]:
        root, names = await self._namespace.split(pattern)
        # The names that `./` stands for are not wildcards, whatever they hold.
        written = _names_in(pattern.encode())
        first = len(names) - len(written) + _leading_ups(written) if is_dotted(pattern) else 0
        wild = (at for at in range(first, len(names)) if WILDCARD.search(names[at]))
        fixed = next(wild, len(names))
        if fixed < len(names) and await self._is_literal(b"/".join(names)):
            fixed = len(names)
        if b".." in names[fixed:]:
            raise JobFailure("'..' cannot follow a wildcard")
        path, rest = b"/".join(names[:fixed]), tuple(names[fixed:])
        if rest and pattern.endswith("/"):  # as in a shell, it matches folders only
            rest += (ANY_DEPTH,)
        top = await self._namespace.find(path)
        prefix = path + b"/" if path else b""
        if top and stat.S_ISDIR(top.mode):
            await self._walk(_Folder(top.ino, prefix, rest or (ANY_DEPTH,)))
            if self._everything and not rest and names[-1:] != [b".."]:
                prefix = common_folder([path])
        elif top and not rest:
            if not stat.S_ISREG(top.mode):
                raise JobFailure("it is neither a regular file nor a folder")
            prefix = common_folder([path])
            self._add(path, top, await self._index_of(path))
        return [
            Match(os.path.normpath(path), root + path, path[len(prefix) :], attr, index)
            for path, (attr, index) in self._files.items()
        ]

    async def _is_literal(self, path: bytes) -> bool:
        """A name with brackets or stars in it is taken as it stands, if there is such a file."""
        return b"*" not in path and bool(await self._namespace.find(path))

    async def _walk(self, top: _Folder) -> None:
        # Folders behind symlinks come last, so each folder is read once, under its real name.
        self._folders = [top]
        while self._folders or self._linked:
            level, self._folders = self._folders, []
            if not level:
                level, self._linked = self._linked, []
            fresh = []
            for folder in sorted(level, key=lambda folder: folder.path):
                if (folder.ino, folder.rest) not in self._seen:
                    self._seen.add((folder.ino, folder.rest))
                    fresh.append(folder)
            await map_at_once(self._read, fresh)

    async def _read(self, folder: _Folder) -> None:
        self._reach.inos.add(folder.ino)
        rest = folder.rest
        deep = rest[0] == ANY_DEPTH
        while len(rest) > 1 and rest[0] == ANY_DEPTH:
            rest = rest[1:]
        wanted, below = rest[0], rest[1:]
        takes_all = wanted == ANY_DEPTH and self._everything
        if not below:
            self._reach.wanted_in[folder.ino].add(wanted)
        watches = glob_watches(folder.ino, wanted) + glob_watches(folder.ino, wanted + INDEX_SUFFIX)
        if deep:
            watches.append(
                WatchedNames(folder.ino, WatchKind.ALL if takes_all else WatchKind.FOLDERS)
            )
        await self._namespace.will_read(watches)
        try:
            entries = {each.name: each.attr async for each in self._namespace.entries(folder.ino)}
        except SectorError as error:
            error.strerror = f"cannot list {quoted(folder.path or b'/')}: {error}"
            raise

        async def consider(name: bytes) -> None:
            attr, path = entries[name], folder.path + name
            matches = takes_all or name_matches(name, wanted)
            descends = deep and not name.startswith(b".")
            if (matches or descends) and not self._everything and is_marker(name, entries):
                matches, descends = matches and _asks_for(name, wanted), False
                if not matches:
                    self._reach.passed_over.add(path)
            queue = self._folders
            if stat.S_ISLNK(attr.mode) and (matches or descends):
                needed = matches and not below and not is_index(name)
                attr, queue = await self._follow(path, attr, needed=needed), self._linked
            if stat.S_ISDIR(attr.mode):
                if matches:
                    queue.append(_Folder(attr.ino, path + b"/", below or (ANY_DEPTH,)))
                if descends and (below or not matches):
                    queue.append(_Folder(attr.ino, path + b"/", folder.rest))
            elif matches and not below and stat.S_ISREG(attr.mode) and not is_index(name):
                index = entries.get(name + INDEX_SUFFIX)
                if index and stat.S_ISLNK(index.mode):
                    index = await self._index_of(path)
                self._add(path, attr, index)

        def is_index(name: bytes) -> bool:
            if self._everything or wanted.endswith(INDEX_SUFFIX):
                return False
            return name.endswith(INDEX_SUFFIX) and name.removesuffix(INDEX_SUFFIX) in entries

        await map_at_once(consider, list(entries))

    async def _index_of(self, path: bytes) -> Attr | None:
        try:
            return await self._namespace.find(path + INDEX_SUFFIX)
        except SectorError as error:
            if error.errno not in (errno.EXDEV, errno.ELOOP, errno.ENOTDIR):  # a broken symlink
                raise
        return None

    async def _follow(self, path: bytes, link: Attr, *, needed: bool) -> Attr:
        try:
            return await self._namespace.stat(path)
        except SectorError as error:
            if error.errno not in (errno.ENOENT, errno.EXDEV, errno.ELOOP, errno.ENOTDIR):
                raise
            if needed:
                advice = (
                    ". Name a venv in `environment`, or the folder in `read`" * self._everything
                )
                raise JobFailure(
                    f"a symlink leads to nothing in Sector: {error}{advice}"
                ) from error
            return link

    def _add(self, path: bytes, attr: Attr, index: Attr | None) -> None:
        if len(self._files) >= MAX_FILES:
            raise JobFailure(f"it matches over {MAX_FILES:,} files: split the job")
        self._reach.inos.add(attr.ino)
        is_wanted = index and stat.S_ISREG(index.mode) and not self._everything
        self._files[path] = attr, index if is_wanted else None
