"""The local files that stand in for a job's folder while `sphere try` runs."""

from collections.abc import Iterator
from pathlib import Path

from sectorfs.errors import quoted
from sphered.jobs.attempts import TaskSetOptions
from sphered.jobs.commits import CommittedSegment, look_up
from sphered.jobs.planning.segments import PlannedSegment
from sphered.jobs.segment_result import SegmentResult
from sphered.jobs.streams import Span, StoredPart, WorkFile, window
from sphered.model.protocol import InputSource, Task
from sphered.model.range_tables import table_from
from sphered.runner.task_io import Failed, Lane, TaskOutcome
from sphered.scheduler.work import NOWHERE


class TrialFiles:
    """Reads parts whose bytes lie in the mount, or in the scratch files of earlier stages."""

    def __init__(self) -> None:
        self._paths: list[Path] = []  # by what stands for a work file's inode
        self._sources: list[StoredPart] = []

    def add(self, path: Path, size: int = 0) -> WorkFile:
        self._paths.append(path)
        return WorkFile(len(self._paths) - 1, size)

    def path_of(self, part: StoredPart) -> Path:
        """For a part that is one whole file."""
        return self._paths[part.content()[0].file.ino]

    def source(self, part: StoredPart, start: int, end: int, keep: bool) -> InputSource:
        self._sources.append(part)
        return InputSource(len(self._sources) - 1, part.name, part.size)

    def read_source(self, source: int, start: int, into: memoryview) -> None:
        self.read(self._sources[source], start, into)

    def read(self, part: StoredPart, start: int, into: memoryview) -> None:
        for file, offset, length in window(part.content, start, start + len(into))():
            with self._paths[file.ino].open("rb") as opened:
                opened.seek(offset)
                if opened.readinto(into[:length]) < length:
                    raise Failed(
                        f"{quoted(str(self._paths[file.ino]))} has been cut short meanwhile"
                    )
            into = into[length:]


class LocalResults:
    """The results of all of a stage's segments, in one scratch file. They come in order."""

    revision = 0
    fingerprint = ""

    def __init__(
        self, files: TrialFiles, path: Path, task: Task, segments: list[PlannedSegment]
    ) -> None:
        self.options = TaskSetOptions(task, owners=[NOWHERE] * task.buckets)
        self.segments = segments
        self.commits: list[CommittedSegment] = []
        self._path = path
        self._file = files.add(path)
        self._ranges: list[tuple[Lane, int, int, int]] = []  # of the segment that is running

    def write(self, lane: Lane, number: int, data: memoryview) -> None:
        with self._path.open("ab") as file:
            self._ranges.append((lane, number, file.tell(), len(data)))
            file.write(data)

    def commit(self, outcome: TaskOutcome) -> None:
        note = SegmentResult(failure=outcome.failure)
        if not outcome.failure:
            note = SegmentResult(
                data=table_from(self._rows(Lane.DATA)),
                lengths=b"" if outcome.shape.unframed else table_from(self._rows(Lane.LENGTHS)),
                shape=outcome.shape,
                header=outcome.header,
                open_line=outcome.open_line,
                skipped=outcome.skipped,
            )
        self.commits.append(CommittedSegment(note, self._file))
        self._ranges.clear()

    def data(self, number: int, bucket: int = 0) -> list[Span]:
        return look_up(self.commits[number].note.data, bucket, self._file)

    def lengths(self, number: int, bucket: int = 0) -> list[Span]:
        return look_up(self.commits[number].note.lengths, bucket, self._file)

    def side_file(self, number: int, place: int) -> list[Span]:
        return []  # only the last stage may leave any

    def _rows(self, lane: Lane) -> Iterator[tuple[int, int, int]]:
        return (row[1:] for row in sorted(self._ranges) if row[0] == lane)


class LocalBuckets:
    """A shuffle's buckets, with their pieces as they were written."""

    revision = 0

    def __init__(self, results: LocalResults) -> None:
        self._results = results

    def data(self, bucket: int) -> list[Span]:
        numbers = range(len(self._results.commits))
        return [span for number in numbers for span in self._results.data(number, bucket)]
