"""Running one segment of a spec in this process, on the files of a mount."""

import contextlib
import errno
import os
import shutil
import sys
from collections.abc import AsyncIterator
from pathlib import Path
from typing import IO

import msgspec
import trio

from sectorfs.errors import SectorError, quoted
from sectorfs.protocol.namespace import ROOT_INO, Attr, Entry
from sectorfs.wire.framing import pack
from sphered.cli.indexing import file_state, xattr_of
from sphered.jobs.input_indexes import with_index_checked
from sphered.jobs.matching import JobPaths, Match, SearchedPaths, common_folder, match, match_all
from sphered.jobs.pairing import pair
from sphered.model.protocol import Command, Input, InputSource, Survey, Task, Udf
from sphered.model.spec import Spec
from sphered.records import plan
from sphered.records.formats import INDEX_SUFFIX, Format, FormatKind
from sphered.records.text import HEAD, why_not_plain
from sphered.runner.folders import TaskFolders
from sphered.runner.functions import is_code_file
from sphered.runner.local import LocalTaskIO
from sphered.runner.objects import Objects
from sphered.runner.run import run_task
from sphered.runner.task_io import Failed, Lane, TaskOutcome
from sphered.scheduler.sizes import even_share
from sphered.spe.failures import describe_failure


class Mounted(JobPaths):
    """Finds files by sphered's own rules, but through a mount, so it needs no credentials."""

    def __init__(self, mount: Path, origin: bytes) -> None:
        self.mount = mount
        self._origin = origin
        self.mounts = [bytes(mount)]
        self._paths: dict[int, bytes] = {}

    async def stat(self, path: bytes | str, *, follow: bool = True, start: int = ROOT_INO) -> Attr:
        return self._attr(bytes(self.mount / os.fsdecode(path)), follow)

    async def entries(self, folder: int) -> AsyncIterator[Entry]:
        try:
            names = os.listdir(self._paths[folder])
        except OSError as error:
            raise SectorError(error.errno or errno.EIO) from error
        for name in names:
            yield Entry(name, 0, self._attr(os.path.join(self._paths[folder], name), False))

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
    """The first stage of a spec."""

    def __init__(self, spec: Spec, mount: Path, origin: bytes, scratch: Path) -> None:
        self._spec = spec
        self._stage = spec.stages[0]
        self._options = self._stage.text_options
        self._namespace = Mounted(mount, origin)
        self._space = TaskFolders(scratch, scratch / "files")
        self._space.files.mkdir()
        self._paths: list[Path] = []  # by source
        self._output: IO[bytes] = sys.stdout.buffer
        self._io = LocalTaskIO(self._read, self._write)
        if self._stage.app:
            raise Failed("an `app` has no one segment to try: use `sphere run`")

    def task(self, number: int) -> tuple[Task, int]:
        """Segment `number`, and how many there are."""
        return trio.run(self._plan, number)

    def run(self, task: Task) -> TaskOutcome:
        with contextlib.redirect_stdout(sys.stderr):
            outcome = run_task(task, self._io, Objects(self._io), self._space)
        if outcome.failure:
            raise Failed(describe_failure(task, outcome.failure))
        return outcome

    async def _plan(self, number: int) -> tuple[Task, int]:
        stage = self._stage
        files = await match_all(self._namespace, self._spec.input, SearchedPaths())
        files = [await self._namespace.check_index(file) for file in files]
        for pattern in stage.files:
            await self._attach("files", pattern)
        task = Task(
            Command(stage.command, tuple(stage.ok_exit))
            if stage.command
            else Udf(await self._shipped("udf", stage.udf), pack(stage.params)),
            number,
            buckets=stage.buckets,
            combiner=stage.combiner and await self._shipped("combiner", stage.combiner),
            output_header=stage.output_header,
            key=stage.key,
        )
        if stage.records == "all":
            inputs = [
                Input(self._source(file), records="all", options=self._options) for file in files
            ]
            folder = common_folder([file.name.removesuffix(file.relative) for file in files])
            return msgspec.structs.replace(task, number=0, inputs=inputs, folder=folder), 1
        if not (stage.records or stage.encoding):
            whole = [
                file
                for file in files
                if file.attr.size and self._format(file).kind is FormatKind.FILE
            ]
            plan.require_one_form((file.name, self._head(file)) for file in whole)
        size = stage.segment_size or even_share(sum(file.attr.size for file in files), 1)
        segments = [(file, place) for file in files for place in range(len(self._cut(file, size)))]
        if number >= len(segments):
            raise Failed(f"there is no segment {number}: the stage has {len(segments)}")
        file, place = segments[number]
        companions = []
        if stage.companions:
            paired = await pair(
                self._namespace, files, self._spec.input, stage.companions, SearchedPaths()
            )
            companions = [paired[files.index(file)]]
        inputs = [self._input(file, self._cut(file, size)[: place + 1])]
        others = [Input(self._source(companion), options=self._options) for companion in companions]
        return msgspec.structs.replace(task, inputs=inputs, companions=others), len(segments)

    def _format(self, file: Match) -> Format:
        indexed = (file.idx or file.index_fault) and not self._stage.companions
        return Format.parse(self._stage.records or ("index" if indexed else "file"))

    def _cut(self, file: Match, size: int) -> list[tuple[int, int]]:
        format = self._format(file)
        is_large_text = format.is_text and file.attr.size > size
        if is_large_text and why_not_plain(file.name, self._head(file), self._options):
            size = file.attr.size
        return plan.cut(format, file.name, file.attr.size, size)

    def _head(self, file: Match) -> bytes:
        with (self._namespace.mount / os.fsdecode(file.path)).open("rb") as opened:
            return opened.read(HEAD)

    def _input(self, file: Match, ranges: list[tuple[int, int]]) -> Input:
        """The last of a file's first `ranges`."""
        format, source, index = self._format(file), self._source(file), None
        if format.kind is FormatKind.INDEX and file.index_fault:
            raise Failed(file.index_fault)
        if format.kind is FormatKind.INDEX and file.idx:
            path, name = file.path + INDEX_SUFFIX, file.name + INDEX_SUFFIX
            index = self._source(file._replace(path=path, name=name, attr=file.idx))
        given = Input(source, *ranges[-1], str(format), index, options=self._options)
        if not plan.needs_survey(format) or ranges == [(0, source.size)]:
            return given
        inputs = (msgspec.structs.replace(given, start=start, end=end) for start, end in ranges)
        surveys = (self.run(Task(Survey(), inputs=[each])).value for each in inputs)
        *_, state, end_state = plan.states_from(format, surveys)
        return msgspec.structs.replace(given, state=state, end_state=end_state)

    def _source(self, file: Match) -> InputSource:
        self._paths.append(self._namespace.mount / os.fsdecode(file.path))
        return InputSource(len(self._paths) - 1, file.name, file.attr.size)

    async def _shipped(self, key: str, function: str) -> str:
        path, _, name = function.rpartition(":")
        is_attached = not os.path.isabs(path) and (self._space.files / path).exists()
        if is_attached or not is_code_file(path):
            return function
        return f"{os.fsdecode((await self._attach(key, path))[0].relative)}:{name}"

    async def _attach(self, key: str, pattern: str) -> list[Match]:
        files = await match(self._namespace, key, pattern, SearchedPaths(), everything=True)
        for file in files:
            copy = self._space.files / os.fsdecode(file.relative)
            if not copy.exists():
                copy.parent.mkdir(parents=True, exist_ok=True)
                shutil.copyfile(self._namespace.mount / os.fsdecode(file.path), copy)
                copy.chmod(file.attr.mode & 0o555 | 0o400)
        return files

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
