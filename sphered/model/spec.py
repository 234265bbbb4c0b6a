"""What a job asks for. A spec file holds the same stages that a driver submits.

A spec's keys are the fields of `Stage` and `Spec`. docs/tour-of-a-job.md says how to add one.
"""

import errno
import re
from typing import Any

import msgspec

from sectorfs.errors import SectorError
from sectorfs.protocol.extents import MAX_REPLICATION
from sphered.records.formats import TEXT_KEYS, Format, FormatKind, TextOptions

MAX_STAGES = 100
MAX_BUCKETS = 4096
MAX_CPUS = 1024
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
    companions: str = msgspec.field(default="", name="with")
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

    @property
    def text_options(self) -> TextOptions:
        try:
            return TextOptions.parse(*(getattr(self, key) for key in TEXT_KEYS))
        except ValueError as error:
            raise SpecError(str(error)) from None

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
        if self.companions and self.records not in ("", "file"):
            raise SpecError("'with' pairs whole files: leave 'records' out, or set it to 'file'")
        if not self.ok_exit or not all(0 <= status <= 255 for status in self.ok_exit):
            raise SpecError("'ok_exit' must list exit statuses from 0 to 255, such as [0, 1]")
        _check_range("buckets", self.buckets, 0, MAX_BUCKETS)
        _check_range("cpus", self.cpus, 1, MAX_CPUS)
        _check_range("max_failures", self.max_failures, 0, 10**9)
        _check_range("timeout", self.timeout, 0, 10**9)
        _check_range("segment_size", self.segment_size, 0, MAX_SIZE)
        _check_range("memory", self.memory, 0, MAX_SIZE)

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
KEYS_FOR_FIRST_STAGE = ("records", "with", *TEXT_KEYS)
KEYS_FOR_ALL_STAGES = (
    *("params", "files", "segment_size", "max_failures", "ok_exit", "output_header"),
    *("timeout", "memory", "cpus", "speculate"),
)
# Written for an `app`, whose driver starts stages of its own:
KEYS_FOR_DRIVERS_STAGES = ("files", "timeout", "memory", "cpus", "speculate")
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

    def check(self) -> None:
        if self.engine not in ("sphere", "dask"):
            raise SpecError(f"engine = {self.engine[:80]!r} is unknown: write 'sphere' or 'dask'")
        if not 1 <= len(self.stages) <= MAX_STAGES:
            raise SpecError(f"a job has 1 to {MAX_STAGES} stages, not {len(self.stages)}")
        if not self.input and not self.stages[0].app:
            raise SpecError("the key 'input' is missing or empty: name a file, folder or glob")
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


def _check_range(key: str, value: float, least: int, most: int) -> None:
    if not least <= value <= most:
        raise SpecError(f"{key!r} must be from {least} to {most}, not {value}")
