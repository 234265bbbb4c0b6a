"""Which standing jobs read and write which names. No I/O happens here."""

import fnmatch
import os
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

from sectorfs.master.jobs.cycles import cycle_through
from sectorfs.master.meta.history.numbers import is_snapshots_folder
from sectorfs.protocol.pipelines import WatchedNames, WatchKind


@dataclass(slots=True)
class _FolderWatch:
    """What one job watches in one folder."""

    names: set[bytes] = field(default_factory=set)
    globs: set[str] = field(default_factory=set)
    has_folders: bool = False
    has_all: bool = False
    outputs: set[bytes] = field(default_factory=set)  # watched only for their removal

    def add(self, watched: WatchedNames) -> None:
        match watched.kind:
            case WatchKind.NAME:
                self.names.add(watched.pattern)
            case WatchKind.GLOB:
                self.globs.add(os.fsdecode(watched.pattern))
            case WatchKind.FOLDERS:
                self.has_folders = True
            case WatchKind.ALL:
                self.has_all = True

    def covers(self, name: bytes, *, is_file: bool) -> bool:
        if self.has_all or name in self.names:
            return True
        text, is_hidden = os.fsdecode(name), name.startswith(b".")
        if self.has_folders and not (is_file or is_hidden):
            return True
        globs = (glob for glob in self.globs if glob.startswith(".") or not is_hidden)
        return any(fnmatch.fnmatchcase(text, glob) for glob in globs)


class WatchIndex:
    """Finds the jobs that watch a name, at a cost that other folders' watches do not add to."""

    def __init__(self) -> None:
        self.inputs: dict[bytes, set[WatchedNames]] = {}  # by job name, like `outputs`
        self.outputs: dict[bytes, set[tuple[int, bytes]]] = {}
        self.snapshots_folders: set[int] = set()  # each `.snapshots` that is watched
        self._by_folder: dict[int, dict[bytes, _FolderWatch]] = {}

    def add(
        self, job: bytes, inputs: Iterable[WatchedNames], outputs: Iterable[tuple[int, bytes]]
    ) -> None:
        written = self.outputs.setdefault(job, set())
        for folder, name in outputs:
            written.add((folder, name))
            self._watch_of(job, folder).outputs.add(name)
        known = self.inputs.setdefault(job, set())
        for watched in inputs:
            known.add(watched)
            self._watch_of(job, watched.folder).add(watched)
            if is_snapshots_folder(watched.folder):
                self.snapshots_folders.add(watched.folder)

    def remove(self, job: bytes) -> None:
        written = {folder for folder, _ in self.outputs.pop(job, ())}
        for folder in written | {watched.folder for watched in self.inputs.pop(job, ())}:
            del self._by_folder[folder][job]
            if not self._by_folder[folder]:
                del self._by_folder[folder]
                self.snapshots_folders.discard(folder)

    def is_watched(self, folder: int) -> bool:
        return folder in self._by_folder

    def jobs_in(self, folder: int) -> Iterable[bytes]:
        """Those that watch any name in the folder."""
        return self._by_folder.get(folder, ())

    def watchers(self, folder: int, name: bytes, *, is_file: bool) -> list[bytes]:
        watches = self._by_folder.get(folder, {})
        return [job for job, watch in watches.items() if watch.covers(name, is_file=is_file)]

    def writers(self, folder: int, name: bytes) -> list[bytes]:
        watches = self._by_folder.get(folder, {})
        return [job for job, watch in watches.items() if name in watch.outputs]

    def cycle(self, job: bytes) -> list[bytes]:
        """Jobs, from this one on, of which each writes what the next reads. Empty if none do."""
        return cycle_through(job, self._readers_of)

    def _watch_of(self, job: bytes, folder: int) -> _FolderWatch:
        return self._by_folder.setdefault(folder, {}).setdefault(job, _FolderWatch())

    def _readers_of(self, job: bytes) -> Iterator[bytes]:
        for folder, name in self.outputs.get(job, ()):
            yield from self.watchers(folder, name, is_file=False)
