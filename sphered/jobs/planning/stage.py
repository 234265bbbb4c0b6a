"""Deciding where a stage's inputs are cut into segments, and how each segment is read."""

import dataclasses
import itertools
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from sectorfs.errors import quoted
from sphered.jobs.planning.segments import InputRange, PlannedSegment, StageInput, cut_inputs
from sphered.jobs.streams import WHOLE_FILE, StoredPart
from sphered.model.errors import JobFailure
from sphered.model.protocol import Survey, Task
from sphered.model.spec import Stage
from sphered.records import plan
from sphered.records.formats import NO_OPTIONS, BadRecords, Format, FormatKind, TextOptions
from sphered.records.names import is_number
from sphered.records.packing import COMPRESSIONS, packing_of
from sphered.records.tables import Table
from sphered.records.text import HEAD, why_not_plain
from sphered.scheduler.sizes import even_share

SIGNATURE_HEAD = 512  # enough bytes to show a compression or a byte-order mark
# Most ranges of a segment size that is below a line's would hold no record. So with such a size, a
# small input is read whole, and cut where its lines start.
LONG_LINE = 4096
MOST_READ_WHOLE = 16 << 20
SIZE_DRIFT = 4


class StagePlan(NamedTuple):
    segments: list[PlannedSegment]
    uncut: list[bytes]  # the sorted names of the large texts that had to stay in one piece
    notes: list[str]  # what the user may not expect, for the job's status
    is_cut_at_lines: bool = False


def default_segment_size(stage: Stage, given: StageInput, slots: int, earlier: int = 0) -> int:
    """An even share for each SPE. An `earlier` run's stays while it is near, to keep the cuts."""
    share = even_share(sum(part.size for part in given.stream.parts), max(slots // stage.cpus, 1))
    return earlier if share / SIZE_DRIFT <= earlier <= share * SIZE_DRIFT else share


class StagePlanner:
    """Cuts a stage's inputs into segments, going by the first bytes of some of them.

    Call `see_head` for each part that `heads_wanted` lists, in any order, and then `plan`.
    """

    def __init__(self, stage: Stage, inputs: Sequence[StageInput], default_size: int) -> None:
        """`default_size` is that of a segment if the stage does not say."""
        self._stage = stage
        self._inputs = inputs
        self._options = stage.text_options
        self._records = Format.parse(stage.records) if stage.records else None
        self._reads_text = plan.starts_with_text_filter(stage.command)
        total = sum(part.size for part in inputs[0].stream.parts)
        self._size = stage.segment_size or default_size
        self._uncut: dict[StoredPart, str] = {}  # with the reason
        self._reads_whole = self._size < LONG_LINE and total <= MOST_READ_WHOLE
        self._ranges: dict[StoredPart, list[tuple[int, int]]] = {}  # of those that were read whole
        self._signatures: dict[StoredPart, bytes] = {}

    def needs_indexes(self, given: StageInput) -> bool:
        """Whether the indexes of an earlier stage's output must be made before `plan`."""
        return not given.whole and any(
            (self._records or part.format).kind is FormatKind.INDEX
            and part.lengths
            and not part.index
            for part in given.stream.parts
        )

    def heads_wanted(self) -> tuple[list[StoredPart], int]:
        """The parts whose first bytes decide the plan, and how many bytes of each."""
        first, records = self._inputs[0], self._records
        if first.whole or first.keep:
            return [], 0
        parts = first.stream.parts
        if records and records.is_text:
            cut = (p for p in parts if (p.size > self._size or p.companions) and not p.is_bucket)
            wanted = [each for part in cut for each in (part, *part.companions)]
            paired = any(part.companions for part in parts)  # these may be of any size
            return wanted, MOST_READ_WHOLE if self._reads_whole and not paired else HEAD
        joins_text = records and records.kind is FormatKind.ALL and self._reads_text
        if self._options.encoding or (records and not joins_text):
            return [], 0
        files = [p for p in parts if p.size and p.origin == p.name and p.format == WHOLE_FILE]
        return files, SIGNATURE_HEAD

    def see_head(self, part: StoredPart, head: bytes) -> None:
        if not (self._records and self._records.is_text):
            self._signatures[part] = head
        elif why := why_not_plain(part.name, head[:HEAD], self._options):
            self._uncut[part] = why
        elif self._reads_whole and head and len(head) == part.size:
            self._ranges[part] = plan.cut_at_lines(head, self._size)

    def plan(self) -> StagePlan:
        """Raises JobFailure if the program would misread its input."""
        notes = self._check_compression()
        segments = cut_inputs(self._inputs, self._records, self._size, self._uncut, self._ranges)
        self._set_text_options(segments)
        for segment in segments:
            if not (part := segment.part):
                continue
            if segment.size == part.size > self._size and (why := self._why_whole(segment, part)):
                notes.append(f"{quoted(part.name)} is one segment, since {why}")
            if segment.format.kind is FormatKind.INDEX and not part.index:
                missing = f"{quoted(part.name)} has no index: make one with `sphere index`"
                segment.failure = part.index_fault or missing
        return StagePlan(
            segments, sorted(part.name for part in self._uncut), notes, bool(self._ranges)
        )

    def _check_compression(self) -> list[str]:
        """Refuses whole files in which a program would silently find no text. Returns notes."""
        parts = self._inputs[0].stream.parts
        heads = [(part.name, self._signatures[part]) for part in parts if part in self._signatures]
        if not self._records:
            try:
                plan.require_one_form(heads)
            except BadRecords as error:
                raise JobFailure(str(error)) from None
        if not heads or any(packing_of(head) not in COMPRESSIONS for _, head in heads):
            return []
        if self._reads_text:
            raise JobFailure(
                f"{quoted(heads[0][0])} is compressed, and the command would read it as text. "
                'Set records = "lines" (or "csv"), or start the command with `zcat |` or the like'
            )
        return ['the files are compressed, and given as they are: records = "lines" unpacks them']

    def _why_whole(self, segment: PlannedSegment, part: StoredPart) -> str:
        """Why a large part was not cut, or nothing if the user would not expect it to be."""
        if part in self._uncut:
            return self._uncut[part]
        if whole := next((each for each in part.companions if each in self._uncut), None):
            return f"{quoted(whole.name)} cannot be cut: {self._uncut[whole]}"
        if part.is_bucket:
            return ""
        if self._stage.segment_size and segment.format.kind is FormatKind.FILE:
            return "its `records` are 'file'"
        if segment.format.is_text and not self._records:
            return "this stage gives no `records`"
        return ""

    def _set_text_options(self, segments: list[PlannedSegment]) -> None:
        ranges = [each for segment in segments for each in (*segment.inputs, *segment.companions)]
        for each in ranges:
            is_file = each.format.kind in (FormatKind.FILE, FormatKind.ALL) and each.part.origin
            if not each.part.is_bucket and (each.format.is_text or is_file):
                each.options = self._options
        _settle_headers(ranges)


class SurveyPlanner:
    """Finds out whether each cut falls inside a quoted cell or a record of several lines, and where
    the same records start in the companions of a file that is cut in step with them.

    Run `task` on each of `surveys`, and pass the values to `apply` in that order. It may be given
    just the first segments of a file that has no companions: all but the last are then ready.
    """

    task = Task(Survey())

    def __init__(self, segments: Iterable[PlannedSegment]) -> None:
        cut = [s for s in segments if s.part and (s.in_step or plan.needs_survey(s.format))]
        self._files = [list(file) for _, file in itertools.groupby(cut, lambda each: each.part)]
        self._surveyed = [_ranges_to_survey(file) for file in self._files]
        self.surveys = [
            PlannedSegment([each])
            for files in self._surveyed
            for ranges in files
            for each in ranges
        ]

    def apply(self, values: Iterable[bytes]) -> None:
        """Sets the state at both ends of each segment's range, and its companions' ranges."""
        values = iter(values)
        for file, surveyed in zip(self._files, self._surveyed, strict=True):
            own, *others = (list(itertools.islice(values, len(ranges))) for ranges in surveyed)
            states = plan.states_from(file[0].format, own[: len(file) - 1])
            for each, state, following in zip(file, states, [*states[1:], 0], strict=True):
                each.inputs[0].state, each.inputs[0].end_state = state, following
            for place, found in enumerate(others):
                _cut_companion(file, place, surveyed[1 + place], _counts(own), _counts(found))


def _ranges_to_survey(file: list[PlannedSegment]) -> list[list[InputRange]]:
    """Those of the file, and then those of each companion that is cut in step with it."""
    own = [dataclasses.replace(each.inputs[0]) for each in file]
    if not file[0].in_step:
        return [own[:-1]]  # no cut follows the last range
    surveyed = [[each for each in own if each.end]]
    for whole in file[0].companions:
        ranges = plan.cut(whole.format, whole.part.name, whole.end, whole.end // len(file) + 1)
        surveyed.append([dataclasses.replace(whole, start=start, end=end) for start, end in ranges])
    return surveyed


def _counts(surveys: list[bytes]) -> list[int]:
    return [int.from_bytes(survey, "little") for survey in surveys]


def _cut_companion(
    file: list[PlannedSegment],
    place: int,
    ranges: list[InputRange],
    lines: list[int],
    its_lines: list[int],
) -> None:
    count, part, other = (
        file[0].format.count,
        file[0].inputs[0].part,
        file[0].companions[place].part,
    )
    if (records := sum(lines) // count) != (its_records := sum(its_lines) // count):
        for segment in file:
            segment.failure = (
                f"{quoted(part.name)} has {records:,} records and {quoted(other.name)} has "
                f"{its_records:,}, so they cannot be cut in step: check that both are complete"
            )
        return
    starts = [*(each.start for each in ranges), other.size]
    cuts = [(starts[number], skip) for number, skip in plan.cuts_in_step(count, lines, its_lines)]
    for segment, start, end in zip(file, cuts, [*cuts[1:], (other.size, 0)], strict=True):
        its = segment.companions[place]
        (its.start, its.skip), (its.end, its.end_skip) = start, end


def _settle_headers(ranges: Sequence[InputRange]) -> None:
    """Sees that no first row of an earlier stage's result is taken for a header on a guess."""
    tables = [each for each in ranges if each.format.kind is FormatKind.CSV and each.part.header]
    tables = [each for each in tables if each.options == NO_OPTIONS]
    headers = {each.part.header for each in tables}
    if len(headers) == 1 and not all(each.part.shape.doubtful_header for each in tables):
        return
    for each in tables:
        part, dialect = each.part, each.part.shape.dialect
        if not (part.shape.doubtful_header and dialect):
            continue
        if len(headers) == 1 and not any(map(is_number, Table(dialect, part.header).names)):
            raise JobFailure(
                f"the results of the stage before start with {quoted(part.header[:80])}, which may "
                "be their header or data: set output_header = true or false in that stage"
            )
        each.options = TextOptions("", dialect.separator, dialect.quoting, 0, header_rows=0)
