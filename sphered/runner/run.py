"""One task, from its inputs to its last push."""

import codecs
import itertools
import sys
from collections.abc import Callable
from typing import Any

from msgspec.structs import replace

from sectorfs.errors import quoted
from sectorfs.wire.framing import unpack
from sphered.model.protocol import (
    Command,
    Driver,
    MakeIndex,
    Regroup,
    Survey,
    Task,
    Udf,
)
from sphered.records.boundaries import survey
from sphered.records.formats import Format, FormatKind
from sphered.records.index import index_from
from sphered.records.keys import key_of
from sphered.records.packing import PACKINGS
from sphered.records.results import ResultTable, form_of
from sphered.records.shape import OutputShape
from sphered.records.stored import LARGEST_READ
from sphered.records.tables import MAX_HEADER
from sphered.records.text import HEAD, is_open_line
from sphered.runner import functions
from sphered.runner.command import run_command
from sphered.runner.folders import TaskFolders
from sphered.runner.inputs import Content, InMemoryContent, Joined
from sphered.runner.kept import result_files
from sphered.runner.objects import Objects
from sphered.runner.outbox import RecordWriter
from sphered.runner.place import gets_number
from sphered.runner.shell import require_syntax
from sphered.runner.shuffle import Combining, KeyedOutput, TableOutput, UnkeyedOutput, regrouped
from sphered.runner.sources import InputContext
from sphered.runner.task_io import Failed, Lane, TaskIO, TaskOutcome
from sphered.runner.variables import task_variables
from sphered.udf import Output, Segment
from sphered.udf.elements import write_what_is_given

MOST_FILES_NAMED = 5
ROWS_COMPARED = 100


# Calls a driver's function with its parameters, or only checks them. A driver is given the Python
# API, which lies above the runner, so the runner's caller supplies this.
EnterDriver = Callable[[Task, functions.Function, TaskIO, dict[str, Any]], None]


def _refuse_driver(*_: object) -> None:
    raise Failed("a driver needs an SPE host")


def run_task(
    task: Task,
    io: TaskIO,
    objects: Objects,
    folders: TaskFolders,
    enter_driver: EnterDriver = _refuse_driver,
) -> TaskOutcome:
    """Runs a task in this process. Whatever the program raises becomes the outcome's failure."""
    with_number = gets_number(task, folders.files)
    with folders.entered(), task_variables(task, with_number=with_number):
        try:
            run = _TaskRun(task, io, objects, folders, enter_driver)
            outcome = run.outcome()
            return replace(outcome, saw_place=with_number or run.has_shown_place)
        except (Exception, SystemExit) as error:
            return TaskOutcome(failure=functions.explain(error, folders.files))


class _TaskRun:
    """Connects one task's program to its inputs and its output."""

    def __init__(
        self,
        task: Task,
        io: TaskIO,
        objects: Objects,
        folders: TaskFolders,
        enter_driver: EnterDriver,
    ) -> None:
        self._enter_driver = enter_driver
        self._task = task
        self._io = io
        self._folders = folders
        self._context = InputContext(io, objects, folders.private, folders.memory)
        self._writer = RecordWriter(io)
        self._folder = folders.new_folder("out")
        self._out: Output | None = None
        self.has_shown_place = False  # to a UDF, which asked its segment for it
        packed = getattr(task.program, "params", b"")
        self._params: dict[str, Any] = unpack(packed, dict[str, Any]) if packed else {}

    def outcome(self) -> TaskOutcome:
        if self._task.check_only:
            self._check_code()
            return TaskOutcome()
        content = self._main_content()
        match self._task.program:
            case Survey():
                return TaskOutcome(value=survey(content.given, content.stored))
            case MakeIndex():
                lengths = (memoryview(chunk).cast("q") for chunk in content.chunks())
                for page in index_from(itertools.chain.from_iterable(lengths)):
                    self._writer.bulk(0, memoryview(page))
                return self._finish(self._writer.shape)
            case Regroup(buckets, sizes):
                for bucket, data in zip(
                    buckets, regrouped(content.buffer, sizes, len(buckets)), strict=True
                ):
                    self._writer.bulk(bucket, memoryview(data))
                return self._finish(self._writer.shape)
            case Driver(function):
                self._enter_driver(self._task, self._load(function), self._io, self._params)
                return TaskOutcome()
            case program if content.is_wanted:
                outcome = self._process(program, content)
                self._require_nothing_lost(outcome)
                return outcome
        return TaskOutcome(skipped=True)

    def _check_code(self) -> None:
        match self._task.program:
            case Command(text):
                require_syntax(text)
            case Udf(function):
                functions.check_params(function, self._folders.files, tuple(self._params))
            case Driver(function):
                self._enter_driver(self._task, self._load(function), self._io, self._params)
        if self._task.combiner:
            self._load(self._task.combiner)

    def _main_content(self) -> Content:
        task, context = self._task, self._context
        if task.folder is not None:
            return Joined(context, task.folder, [Content(context, given) for given in task.inputs])
        return (
            Content(context, task.inputs[0], is_main=True)
            if task.inputs
            else InMemoryContent(context, [])
        )

    def _process(self, program: Command | Udf, content: Content) -> TaskOutcome:
        task = self._task
        companions = [Content(self._context, given) for given in task.companions]
        for each in (content, *companions) if task.is_paired else ():
            each.count_records()
        combining = Combining(self._combine, task.limits.memory) if task.combiner else None
        if isinstance(program, Command):
            content.load()
        out = self._out = self._output(content, combining)
        _tell_of_header(content)
        if isinstance(program, Command):
            run_command(program, content, companions, out, self._folders, keeps=bool(task.keep))
        else:
            udf = self._load(program.function)
            functions.check_params(program.function, self._folders.files, tuple(self._params))
            others = [Segment(companion, task.number) for companion in companions]
            segment = Segment(content, task.number, others, task.part, is_paired=task.is_paired)
            write_what_is_given(udf(segment, out, **self._params), out)
            self.has_shown_place = any(each._has_shown_place for each in (segment, *others))
        _require_equal_counts(content, companions)
        out.finish()
        if combining:
            combining.flush()
        if isinstance(out, TableOutput):
            shape = replace(
                self._writer.shape, dialect=out.dialect, key=out.columns, key_form=out.key_form
            )
            return self._finish(shape, out.header, out.value)
        return self._finish(*self._shape_and_header(content), out.value)

    def _output(self, content: Content, combining: Combining | None) -> Output:
        task = self._task
        arguments = (combining or self._writer, task.buckets, self._folder, self._io.report)
        if task.key:
            is_by_name = any(isinstance(column, str) for column in task.key)
            first_rows = _first_rows(content) if is_by_name else []
            return KeyedOutput(task, content.table, *arguments, first_rows=first_rows)
        if task.buckets and content.table:
            return UnkeyedOutput(task, content.table, *arguments)
        out = Output(*arguments)
        out.keys_are_for_lines = content.format in (
            Format(FormatKind.LINES),
            Format(FormatKind.FILE),
        )
        return out

    def _shape_and_header(self, content: Content) -> tuple[OutputShape, bytes]:
        writer, stated = self._writer, self._task.output_header
        if self._task.buckets:
            return writer.shape, b""
        head = bytes(writer.head)
        shape = replace(writer.shape, form=form_of(head, writer.tail))
        is_headed = bool(content.header) if stated is None else stated
        if not (is_headed and head and content.table):
            return shape, b""
        if shape.form in PACKINGS:
            return replace(shape, doubtful_header=True), b""
        size = min(HEAD + 2 * len(content.header), MAX_HEADER)
        result = ResultTable(head[:size], len(head) < size, content.table, content.given.options)
        if len(result.top) == size:
            result = ResultTable(head, True, content.table, content.given.options)
        is_doubtful = not (stated or result.shows_header())
        return replace(shape, dialect=result.dialect, doubtful_header=is_doubtful), result.top

    def _require_nothing_lost(self, outcome: TaskOutcome) -> None:
        """Files in the working directory are scratch, unless they are all that a segment gives."""
        has_part = outcome.value or outcome.shape.records or outcome.shape.unframed
        if outcome.files or (has_part and not self._task.keep):
            return
        if left := list(itertools.islice(self._folders.files_left(), MOST_FILES_NAMED + 1)):
            names = ", ".join(sorted(map(quoted, left[:MOST_FILES_NAMED])))
            names += " and more" if len(left) > MOST_FILES_NAMED else ""
            if self._task.keep:
                raise Failed(
                    f"`keep` matches none of the files that it left in its working directory "
                    f"({names}): check the globs, and write scratch files to $TMPDIR"
                )
            raise Failed(
                f"it gave no output, but left {names} in its working directory, which is not kept: "
                "name results in `keep`, or write them to $SPHERE_OUTDIR or standard output, "
                "and write scratch files to $TMPDIR"
            )

    def _combine(self, bucket: int, records: list[bytes]) -> None:
        combiner = self._load(self._task.combiner)
        out = Output(self._writer, self._task.buckets, self._folder, self._io.report, bucket)
        key = self._out.key_of if isinstance(self._out, TableOutput) else key_of
        segment = Segment(InMemoryContent(self._context, records, key), bucket)
        params = functions.params_named_by(combiner, self._params)
        write_what_is_given(combiner(segment, out, **params), out)
        out.flush()

    def _load(self, name: str) -> functions.Function:
        return functions.load(name, self._folders.files)

    def _finish(self, shape: OutputShape, header: bytes = b"", value: bytes = b"") -> TaskOutcome:
        outbox, files = self._writer.outbox, []
        found = result_files(self._folder, self._task.keep, self._folders)
        for number, (name, path) in enumerate(found.items()):
            files.append((name, path.stat().st_mode & 0o777))
            with path.open("rb") as file:
                while data := file.read(LARGEST_READ):
                    outbox.add(Lane.FILE, number, memoryview(data))
        outbox.flush()
        return TaskOutcome(
            files=files,
            shape=shape,
            header=header,
            open_line=not self._task.buckets and is_open_line(self._writer.tail),
            value=value,
        )


def _require_equal_counts(content: Content, companions: list[Content]) -> None:
    """For paired files that could not be cut, and so have not been surveyed."""
    for other in companions:
        counts = content.records_read, other.records_read
        if None not in counts and counts[0] != counts[1]:
            raise Failed(
                f"it has {counts[0]:,} records and {quoted(other.name)} has {counts[1]:,}: "
                "check that both are complete"
            )


def _first_rows(content: Content) -> list[list[str]]:
    if not (table := content.table):
        return []
    return [table.dialect.cells_of(row) for row in itertools.islice(content.rows(), ROWS_COMPARED)]


def _tell_of_header(content: Content) -> None:
    """Logs any guess that was made about a table's header.

    Only the segment that has the file's first row does so, so that each file is mentioned once.
    """
    table = content.table
    if not table or content.extent.start > table.body + len(codecs.BOM_UTF8):
        return
    if table.dialect.row_names and not content.given.dialect:
        note = "the header is one cell short, so the first column is taken for the rows' names"
        print(note, file=sys.stderr, flush=True)
    if table.title:
        title = table.title[:200].decode(errors="replace")
        print(f"left out what stands above the header: {title!r}", file=sys.stderr, flush=True)
