"""Running one segment of a spec in this process, on the files of a mount."""

import contextlib
import errno
import os
import shutil
import stat
import sys
from collections.abc import AsyncIterator
from pathlib import Path
from typing import IO

import msgspec
import trio

from sectorfs.errors import SectorError, quoted
from sectorfs.protocol.namespace import ROOT_INO, Attr, Entry
from sectorfs.protocol.trees import TreeEntry
from sphered.cli.indexing import file_state, xattr_of
from sphered.jobs.input_indexes import with_index_checked
from sphered.jobs.matching import JobPaths, Match, SearchedPaths, match, match_all
from sphered.jobs.pairing import find_companions
from sphered.jobs.planning.program import ProgramPlanner
from sphered.jobs.planning.segments import StageInput, empty_segments
from sphered.jobs.planning.stage import StagePlanner, SurveyPlanner
from sphered.jobs.streams import StoredPart, StoredStream, attach_companions
from sphered.jobs.view_search import FoundView, find_view
from sphered.model.protocol import InputSource, Task
from sphered.model.spec import Spec
from sphered.records.formats import INDEX_SUFFIX
from sphered.runner.folders import TaskFolders
from sphered.runner.local import LocalTaskIO
from sphered.runner.objects import Objects
from sphered.runner.run import run_task
from sphered.runner.task_io import Failed, Lane, TaskOutcome
from sphered.runner.variables import enter_environment
from sphered.spe.failures import describe_failure


class Mounted(JobPaths):
    """Finds files by sphered's own rules, but through a mount, so it needs no credentials."""

    def __init__(self, mount: Path, origin: bytes) -> None:
        self.mount = mount
        self._origin = origin
        self.mounts = [bytes(mount)]
        self._paths = {ROOT_INO: bytes(mount)}

    async def stat(self, path: bytes | str, *, follow: bool = True, start: int = ROOT_INO) -> Attr:
        return self._attr(bytes(self.mount / os.fsdecode(path)), follow)

    async def entries(self, folder: int) -> AsyncIterator[Entry]:
        try:
            names = os.listdir(self._paths[folder])
        except OSError as error:
            raise SectorError(error.errno or errno.EIO) from error
        for name in names:
            yield Entry(name, 0, self._attr(os.path.join(self._paths[folder], name), False))

    async def list_entries(self, folders: list[int], name: bytes = b"") -> list[TreeEntry]:
        try:
            return [
                self._tree_entry(folder, each)
                for folder in folders
                for each in ([name] if name else sorted(os.listdir(self._paths[folder])))
                if not name or os.path.lexists(os.path.join(self._paths[folder], name))
            ]
        except OSError as error:
            raise SectorError(error.errno or errno.EIO) from error

    def _tree_entry(self, folder: int, name: bytes) -> TreeEntry:
        attr = self._attr(path := os.path.join(self._paths[folder], name), False)
        target = os.readlink(path) if stat.S_ISLNK(attr.mode) else b""
        rights = os.R_OK | os.X_OK if stat.S_ISDIR(attr.mode) else os.R_OK
        may = os.access(path, rights)
        return TreeEntry(folder, name, attr.ino, attr.mode, attr.size, attr.mtime, 0, target, may)

    async def read(
        self, ino: int, start: int = 0, end: int | None = None, *, what: str = ""
    ) -> bytes:
        try:
            with open(self._paths[ino], "rb") as file:
                file.seek(start)
                return file.read(-1 if end is None else end - start)
        except OSError as error:
            raise SectorError(error.errno or errno.EIO) from error

    async def xattr(self, file: Attr, name: bytes) -> bytes:
        return xattr_of(self._paths[file.ino], name)

    async def check_index(self, file: Match) -> Match:
        """As sphered does. That takes the files' versions, which stat does not give."""
        if not file.idx:
            return file
        attr, index = (
            msgspec.structs.replace(each, version=file_state(self._paths[each.ino]).version)
            for each in (file.attr, file.idx)
        )
        return await with_index_checked(self, file._replace(attr=attr, idx=index))

    def _attr(self, path: bytes, follow: bool) -> Attr:
        try:
            found = os.stat(path, follow_symlinks=follow)
        except OSError as error:
            raise SectorError(error.errno or errno.EIO) from error
        self._paths[found.st_ino] = path
        size, mtime = found.st_size, found.st_mtime_ns
        return Attr(found.st_ino, found.st_mode, 1, 0, 0, 0, size, 0, 0, mtime, 0, 0)


class Trial:
    """Plans the first stage of a spec with sphered's own planners, and runs one of its segments."""

    def __init__(self, spec: Spec, mount: Path, origin: bytes, scratch: Path) -> None:
        self._spec = spec
        self._stage = spec.stages[0]
        self._namespace = Mounted(mount, origin)
        self._folders = TaskFolders(scratch, scratch / "files")
        self._folders.files.mkdir()
        self._files: dict[StoredPart, Path] = {}
        self._paths: list[Path] = []  # by source
        self.view: FoundView | None = None  # once a task is planned, if the stage has one
        self._output: IO[bytes] = sys.stdout.buffer
        self._io = LocalTaskIO(self._read, self._write)
        if self._stage.app:
            raise Failed("an `app` has no one segment to try: use `sphere run`")

    def task(self, number: int) -> tuple[Task, int]:
        """Segment `number`, and how many there are."""
        return trio.run(self._plan, number)

    def run(self, task: Task) -> TaskOutcome:
        enter_environment(task.environment, task.env)
        with contextlib.redirect_stdout(sys.stderr):
            outcome = run_task(task, self._io, Objects(self._io), self._folders)
        if outcome.failure:
            raise Failed(describe_failure(task, outcome.failure))
        return outcome

    async def _plan(self, number: int) -> tuple[Task, int]:
        shared = await self._prepare_program()
        if not self._spec.input:
            empty = empty_segments(self._stage)
            if number >= len(empty):
                raise Failed(f"there is no segment {number}: the stage has {len(empty)}")
            return empty[number].task(shared, number, self._source), len(empty)
        inputs = [StageInput(await self._find_input())]
        planner = StagePlanner(self._stage, inputs, slots=1)
        parts, size = planner.heads_wanted()
        for part in parts:
            with self._files[part].open("rb") as file:
                planner.see_head(part, file.read(size))
        segments = planner.plan().segments
        if self._stage.records == "all":
            number = 0
        if number >= len(segments):
            raise Failed(f"there is no segment {number}: the stage has {len(segments)}")
        segment = segments[number]
        # Only the ranges of its own file, up to its end, decide where its records start and end.
        deciding = segments if segment.in_step else segments[: number + 2]
        survey = SurveyPlanner(each for each in deciding if each.part is segment.part)
        tasks = (each.task(survey.task, 0, self._source) for each in survey.surveys)
        survey.apply(self.run(task).value for task in tasks)
        if segment.failure:
            raise Failed(segment.failure)
        return segment.task(shared, number, self._source), len(segments)

    async def _find_input(self) -> StoredStream:
        namespace, patterns, companions = self._namespace, self._spec.input, self._stage.companions
        files = await match_all(namespace, patterns, SearchedPaths())
        files += await find_companions(namespace, files, patterns, companions, SearchedPaths())
        parts = [self._part(await namespace.check_index(file)) for file in files]
        return StoredStream("", attach_companions(parts, len(companions)))

    async def _prepare_program(self) -> Task:
        planner = ProgramPlanner(self._stage, self._namespace.bare, {})
        for key, pattern in planner.files_wanted():
            files = await match(self._namespace, key, pattern, SearchedPaths(), everything=True)
            planner.attach(key, pattern, [self._part(file) for file in files])
        for name, part in planner.files.items():
            copy = self._folders.files / os.fsdecode(name)
            copy.parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(self._files[part], copy)
            copy.chmod(part.mode & 0o555 | 0o400)
        if self._stage.environment or self._stage.read:
            self.view = await find_view(self._namespace, self._stage)
        environment = self.view.environment if self.view else b""
        return msgspec.structs.replace(planner.task(), environment=environment)

    def _part(self, file: Match) -> StoredPart:
        """The part has no content in a job's folder, since it is read through the mount."""
        part = StoredPart(file.name, file.attr.size, list, file.relative, file.name, file.attr.mode)
        self._files[part] = self._namespace.mount / os.fsdecode(file.path)
        index = None
        if file.idx:
            index = StoredPart(file.name + INDEX_SUFFIX, file.idx.size, list)
            self._files[index] = self._namespace.mount / os.fsdecode(file.path + INDEX_SUFFIX)
        part.set_index(index, file.index_fault)
        return part

    def _source(self, part: StoredPart, start: int, end: int, keep: bool) -> InputSource:
        self._paths.append(self._files[part])
        return InputSource(len(self._paths) - 1, part.name, part.size)

    def _read(self, source: int, start: int, into: memoryview) -> None:
        with self._paths[source].open("rb") as file:
            file.seek(start)
            if file.readinto(into) < len(into):
                raise Failed(f"{quoted(str(self._paths[source]))} has been cut short meanwhile")

    def _write(self, lane: Lane, number: int, data: memoryview) -> None:
        if lane is Lane.DATA:
            try:
                self._output.write(data)
                self._output.flush()
            except BrokenPipeError:  # as after `| head`
                os.dup2(os.open(os.devnull, os.O_WRONLY), self._output.fileno())
