"""One task, from its inputs to its last push."""

import itertools
import stat
from pathlib import Path
from typing import Any

from sectorfs.errors import quoted
from sectorfs.wire.framing import unpack
from sphered.protocol import MAX_OUTDIR_FILES, Command, Driver, MakeIndex, Survey, Task, Udf
from sphered.records.boundaries import survey
from sphered.records.formats import Format, Kind
from sphered.records.index import index_from
from sphered.records.stored import LARGEST_READ, is_open_line
from sphered.records.tables import table_starting
from sphered.spe.runner import functions
from sphered.spe.runner.command import run_command
from sphered.spe.runner.inputs import Content, Held, Joined, Reading
from sphered.spe.runner.objects import Objects
from sphered.spe.runner.outbox import Writer
from sphered.spe.runner.port import Failed, Lane, Outcome, Port
from sphered.spe.runner.shuffle import Combining, HeadedOutput
from sphered.spe.runner.workspace import Workspace
from sphered.udf import Output, Segment
from sphered.udf.elements import write_what_is_given


def run_task(task: Task, port: Port, objects: Objects, space: Workspace) -> Outcome:
    with space.entered():
        try:
            return _Run(task, port, objects, space).outcome()
        except (Exception, SystemExit) as error:
            return Outcome(failure=functions.explain(error, space.files))


class _Run:
    def __init__(self, task: Task, port: Port, objects: Objects, space: Workspace) -> None:
        self._task = task
        self._port = port
        self._space = space
        self._reading = Reading(port, objects, space.private, space.memory)
        self._writer = Writer(port)
        self._folder = space.new_folder("out")
        packed = getattr(task.program, "params", b"")
        self._params: dict[str, Any] = unpack(packed, dict[str, Any]) if packed else {}

    def outcome(self) -> Outcome:
        content = self._main_content()
        match self._task.program:
            case Survey():
                start, end = content.given.start, content.given.end or content.stored.size
                return Outcome(value=survey(content.format, content.stored, start, end))
            case MakeIndex():
                lengths = (memoryview(chunk).cast("q") for chunk in content.chunks())
                for page in index_from(itertools.chain.from_iterable(lengths)):
                    self._writer.bulk(0, memoryview(page))
                return self._finish()
            case Driver(function):
                from sphered.api.driver import run_driver

                run_driver(self._load(function), self._port.call, self._params)
                return Outcome()
            case program if content.span:
                return self._process(program, content)
        return Outcome(skipped=True)

    def _main_content(self) -> Content:
        task, reading = self._task, self._reading
        if task.folder is not None:
            return Joined(reading, task.folder, [Content(reading, given) for given in task.inputs])
        return Content(reading, task.inputs[0], is_main=True) if task.inputs else Held(reading, [])

    def _process(self, program: Command | Udf, content: Content) -> Outcome:
        task = self._task
        companions = [Content(self._reading, given) for given in task.companions]
        combining = Combining(self._combine, task.limits.memory) if task.combiner else None
        is_headed = bool(content.header) if task.output_header is None else task.output_header
        kind = HeadedOutput if is_headed and task.buckets else Output
        out = kind(combining or self._writer, task.buckets, self._folder, self._port.report)
        out.keys_are_for_lines = content.format in (Format(Kind.LINES), Format(Kind.FILE))
        if isinstance(out, HeadedOutput) and task.output_header is None:
            out.only_head = content.header
        if isinstance(program, Command):
            run_command(program, content, companions, out, self._space)
        else:
            udf = self._load(program.function)
            functions.check_params(program.function, udf, self._params)
            others = [Segment(companion, task.number) for companion in companions]
            segment = Segment(content, task.number, others, task.part)
            write_what_is_given(udf(segment, out, **self._params), out)
        out.flush()
        if combining:
            combining.flush()
        head = out.head if isinstance(out, HeadedOutput) else self._writer.head
        return self._finish(table_starting(bytes(head)).header if is_headed else b"", out.value)

    def _combine(self, bucket: int, records: list[bytes]) -> None:
        combiner = self._load(self._task.combiner)
        out = Output(self._writer, self._task.buckets, self._folder, self._port.report, bucket)
        segment = Segment(Held(self._reading, records), bucket)
        params = functions.params_named_by(combiner, self._params)
        write_what_is_given(combiner(segment, out, **params), out)
        out.flush()

    def _load(self, name: str) -> functions.Function:
        return functions.load(name, self._space.files)

    def _finish(self, header: bytes = b"", value: bytes = b"") -> Outcome:
        outbox, files = self._writer.outbox, []
        for number, path in enumerate(_files_in(self._folder)):
            files.append((bytes(path.relative_to(self._folder)), path.stat().st_mode & 0o777))
            with path.open("rb") as file:
                while data := file.read(LARGEST_READ):
                    outbox.add(Lane.FILE, number, memoryview(data))
        outbox.flush(last=True)
        return Outcome(
            files=files,
            shape=self._writer.shape,
            header=header,
            open_line=not self._task.buckets and is_open_line(self._writer.tail),
            value=value,
        )


def _files_in(folder: Path) -> list[Path]:
    found, pending = [], [folder]
    while pending:
        for path in pending.pop().iterdir():
            mode = path.lstat().st_mode
            if stat.S_ISDIR(mode):
                pending.append(path)
            elif stat.S_ISREG(mode):
                found.append(path)
            else:
                name = quoted(str(path.relative_to(folder)))
                raise Failed(f"{name} in $SPHERE_OUTDIR is a link or a special file: leave a copy")
            if len(found) > MAX_OUTDIR_FILES:
                raise Failed(f"over {MAX_OUTDIR_FILES} files are in $SPHERE_OUTDIR: archive them")
    return sorted(found)
