"""What a job asks for. A spec file holds the same stages that a driver submits.

A spec's keys are the fields of `Stage` and `Spec`. docs/tour-of-a-job.md says how to add one.
"""

import errno
import re
from typing import Any

import msgspec

from sectorfs.errors import SectorError
from sectorfs.protocol.extents import MAX_REPLICATION
from sectorfs.protocol.namespace import MAX_NAME
from sectorfs.protocol.pipelines import MAX_AFTER
from sphered.model.part_names import PartName
from sphered.model.variables import check_variables, count_combinations
from sphered.records.formats import TEXT_KEYS, Format, FormatKind, TextOptions

MAX_STAGES = 100
MAX_TASKS = 250_000  # in one stage
MAX_BUCKETS = 4096
MAX_COMPANIONS = 16
MAX_PATTERNS = 1000  # in `read`, and in `keep`
MAX_CPUS = 1024
MAX_RETRIES = 100
MAX_SIZE = 1 << 50

_FUNCTION = re.compile(r".+:[^\W\d][\w.]*", re.DOTALL)


class SpecError(SectorError):
    """A job asks for something that cannot be done. The message says what to change."""

    def __init__(self, message: str) -> None:
        super().__init__(errno.EINVAL, message)


class Stage(msgspec.Struct, frozen=True, omit_defaults=True, forbid_unknown_fields=True):
    """One pass of a command or UDF over a stream, or a driver that submits such passes."""

    command: str = ""
    udf: str = ""
    app: str = ""
    params: dict[str, Any] = {}
    name: str = ""  # for the status and the log
    records: str = ""  # by default "index" for a file that has one, else "file"
    segment_size: int = 0  # by default the input is shared evenly among the SPEs
    buckets: int = 0
    combiner: str = ""  # a UDF that shrinks each bucket of an attempt before it is pushed
    companions: list[str] = msgspec.field(default_factory=list, name="with")
    output_header: bool | None = None  # csv results start with one, unless they are shuffled
    max_failures: int = 0
    files: list[str] = []
    ok_exit: list[int] = msgspec.field(default_factory=lambda: [0])
    timeout: float = 0.0  # seconds for a segment; by default the SPE host's limit
    memory: int = 0  # bytes for a segment; by default the SPE host's limit
    cpus: int = 1
    speculate: bool = True
    key: list[str | int] = []  # the columns of its CSV result that rows are shuffled by
    # How its input was saved: see TextOptions.
    encoding: str = ""
    separator: str = ""
    quoting: str | bool = ""
    skip_lines: int | None = None
    header_rows: int | None = None
    # What it sees of Sector, at the paths that those files have in the mount.
    environment: str = ""
    read: list[str] = []
    env: dict[str, str] = {}
    # In place of an input: that many empty segments, or one for each combination of these values.
    tasks: int = 0
    sweep: dict[str, list[str]] = {}
    keep: list[str] = []  # globs in the working directory, whose matches are published
    retries: int = 0  # further tries for a segment whose program fails

    @property
    def text_options(self) -> TextOptions:
        try:
            return TextOptions.parse(*(getattr(self, key) for key in TEXT_KEYS))
        except ValueError as error:
            raise SpecError(str(error)) from None

    @property
    def mixes_inputs(self) -> bool:
        """Whether a part of its output may hold what came from several of its input's."""
        return bool(self.buckets) or self.records == "all"

    def check(self) -> None:
        programs = [key for key in ("command", "udf", "app") if getattr(self, key).strip()]
        if not programs:
            raise SpecError("there is nothing to run: give 'command', 'udf' or 'app'")
        if len(programs) > 1:
            raise SpecError(f"give {programs[0]!r} or {programs[1]!r}, not both")
        for key, function in (("udf", self.udf), ("combiner", self.combiner)):
            if function and not _FUNCTION.fullmatch(function):
                raise SpecError(
                    f"{key} = {function!r} names no function: write it as "
                    "'package.module:function', 'lib/mine.py:function' or 'lib/libmine.so:function'"
                )
        try:
            Format.parse(self.records[:80] or "file")
        except ValueError as error:
            raise SpecError(f"records: {error}") from None
        self._check_text_keys()
        if self.combiner and not self.buckets:
            raise SpecError("'combiner' works on buckets: give 'buckets' too")
        self._check_companions()
        self._check_tasks()
        self._check_paths()
        if not self.ok_exit or not all(0 <= status <= 255 for status in self.ok_exit):
            raise SpecError("'ok_exit' must list exit statuses from 0 to 255, such as [0, 1]")
        _check_range("buckets", self.buckets, 0, MAX_BUCKETS)
        _check_range("cpus", self.cpus, 1, MAX_CPUS)
        _check_range("max_failures", self.max_failures, 0, 10**9)
        _check_range("retries", self.retries, 0, MAX_RETRIES)
        _check_range("timeout", self.timeout, 0, 10**9)
        _check_range("segment_size", self.segment_size, 0, MAX_SIZE)
        _check_range("memory", self.memory, 0, MAX_SIZE)

    def _check_companions(self) -> None:
        kind = Format.parse(self.records or "file").kind
        if self.companions and kind not in (FormatKind.FILE, FormatKind.LINES):
            raise SpecError(
                "'with' pairs whole files, or cuts lines in step: "
                "leave 'records' out, or set it to 'file', 'lines' or such as 'lines:4'"
            )
        if len(self.companions) > MAX_COMPANIONS:
            raise SpecError(f"'with' may list {MAX_COMPANIONS} globs")

    def _check_tasks(self) -> None:
        try:
            check_variables(self.env, self.sweep)
        except ValueError as error:
            raise SpecError(str(error)) from None
        _check_range("tasks", self.tasks, 0, MAX_TASKS)
        if count_combinations(self.sweep) > MAX_TASKS:
            raise SpecError(f"[sweep] has over {MAX_TASKS:,} combinations: split the job")
        if self.tasks and self.sweep:
            raise SpecError("give 'tasks' or [sweep], not both: list repeats as one more name")
        for key in ("tasks", "sweep", "keep"):
            if self.app and getattr(self, key):
                raise SpecError(f"{key!r} is for a command or UDF: an 'app' starts its own stages")

    def _check_paths(self) -> None:
        for key, patterns in (("read", self.read), ("keep", self.keep), ("with", self.companions)):
            if len(patterns) > MAX_PATTERNS:
                raise SpecError(f"{key!r} may list {MAX_PATTERNS:,} paths: use a folder or a glob")
            if not all(pattern.strip() for pattern in patterns):
                raise SpecError(f"a path in {key!r} is empty")
        for pattern in self.keep:
            if pattern.startswith("/") or ".." in pattern.split("/"):
                raise SpecError(
                    f"keep = {pattern[:80]!r} leads out of the working directory: "
                    "write a glob such as '*.bam' or 'results/*'"
                )
        if self.keep and self.buckets:
            raise SpecError("'keep' publishes files, and cannot be used with 'buckets'")

    def _check_text_keys(self) -> None:
        kind = Format.parse(self.records or "file").kind
        if self.text_options.encoding and kind in (FormatKind.FIXED, FormatKind.INDEX):
            raise SpecError(f"'encoding' is for text, and not for records = {self.records!r}")
        if self.key and not (self.buckets or self.app):
            raise SpecError("'key' says what rows are shuffled by: give 'buckets' too")
        if any(column == "" or (isinstance(column, int) and column < 1) for column in self.key):
            raise SpecError("'key' must be columns' names, or their numbers counted from 1")

    def require_table(self) -> None:
        """In a spec, a key that describes a table must not go unheeded."""
        if self.app or self.records == "csv":
            return
        unheeded = ["skip_lines", "header_rows"] + ([] if self.key else ["separator", "quoting"])
        for key in unheeded:
            if getattr(self, key) not in ("", None):
                raise SpecError(f"{key!r} describes a table: set records = 'csv' too")


# Which stages a key applies to when it is not written in one. A key that is in none of these lists
# belongs to its own stage alone.
#
# Written above the first [[stage]] of a spec:
KEYS_FOR_FIRST_STAGE = ("records", "with", "tasks", "sweep", *TEXT_KEYS)
KEYS_FOR_LAST_STAGE = ("keep",)
KEYS_FOR_ALL_STAGES = (
    *("params", "files", "segment_size", "max_failures", "ok_exit", "output_header"),
    *("timeout", "memory", "cpus", "speculate", "environment", "read", "env", "retries"),
)
# Written for an `app`, whose driver starts stages of its own:
KEYS_FOR_DRIVERS_STAGES = (
    *("files", "environment", "read", "env"),
    *("timeout", "memory", "cpus", "speculate", "retries"),
)
KEYS_FOR_DRIVERS_INPUT = ("records", "segment_size", "max_failures")  # stages that read `input`

SIZE_KEYS = ("segment_size", "memory")  # these may be written as "16M"


class Spec(msgspec.Struct, frozen=True, omit_defaults=True, forbid_unknown_fields=True):
    """A whole job. Its fields are the spec's keys that belong to no single stage."""

    stages: list[Stage] = msgspec.field(name="stage")
    output: str = ""  # only an application can do without
    input: list[str] = []
    overwrite: bool = False
    merge: bool = False
    replication: int = 0  # by default what the output's folder has
    engine: str = "sphere"
    part_name: str = ""
    reuse: bool = False
    watch: bool = False
    after: list[str] = []  # the names of other jobs

    @property
    def reuses(self) -> bool:
        return self.reuse or self.watch

    def check(self) -> None:
        if self.engine not in ("sphere", "dask"):
            raise SpecError(f"engine = {self.engine[:80]!r} is unknown: write 'sphere' or 'dask'")
        if not 1 <= len(self.stages) <= MAX_STAGES:
            raise SpecError(f"a job has 1 to {MAX_STAGES} stages, not {len(self.stages)}")
        self._check_source()
        self._check_naming()
        self._check_after()
        if not self.output.strip() and not self.stages[-1].app:
            raise SpecError("the key 'output' is missing or empty: name a place for the result")
        if not all(path.strip() for path in self.input):
            raise SpecError("a path in 'input' is empty")
        if any(stage.companions for stage in self.stages[1:]):
            raise SpecError("'with' pairs the job's input files, so it belongs to the first stage")
        for stage in self.stages:
            stage.require_table()
        params = [key for stage in self.stages for key in stage.params]
        if params and all(stage.command for stage in self.stages):
            raise SpecError(
                f"a command takes no [params]: if {params[0][:80]!r} is one of the job's keys, "
                "move it above that line"
            )
        _check_range("replication", self.replication, 0, MAX_REPLICATION)

    def _check_after(self) -> None:
        if len(self.after) > MAX_AFTER:
            raise SpecError(f"'after' may list {MAX_AFTER:,} jobs")
        for name in self.after:
            if not name or "/" in name or len(name.encode()) > MAX_NAME:
                raise SpecError(
                    f"after = {name[:80]!r} is not a job's name: write it as `sphere list` shows it"
                )

    def _check_source(self) -> None:
        first = self.stages[0]
        has_tasks = first.tasks or first.sweep
        if not (self.input or first.app or has_tasks):
            raise SpecError(
                "the key 'input' is missing or empty: name a file, folder or glob, "
                "or give 'tasks' or [sweep] for a job with no input"
            )
        if has_tasks and (self.input or first.companions or first.records):
            raise SpecError(
                "a job with 'tasks' or [sweep] has no 'input', 'with' or 'records': "
                "list the files that its tasks open in 'read'"
            )
        if any(stage.tasks or stage.sweep for stage in self.stages[1:]):
            raise SpecError("'tasks' and [sweep] stand for the input, in the first stage")

    def _check_naming(self) -> None:
        if any(stage.keep for stage in self.stages[:-1]):
            raise SpecError("'keep' publishes files, so it belongs to the last stage")
        if self.merge and (self.part_name or self.stages[-1].keep):
            key = "part_name" if self.part_name else "keep"
            raise SpecError(f"'merge' makes one file, and {key!r} is for a folder: remove one")
        try:
            fields = PartName(self.part_name).fields if self.part_name else set()
        except ValueError as error:
            raise SpecError(str(error)) from None
        if fields - {"number"} and any(stage.mixes_inputs for stage in self.stages):
            raise SpecError(
                "after 'buckets' or records = 'all', a part stems from no one input or task, "
                "so 'part_name' may use only {number}"
            )


def _check_range(key: str, value: float, least: int, most: int) -> None:
    if not least <= value <= most:
        raise SpecError(f"{key!r} must be from {least} to {most}, not {value}")
