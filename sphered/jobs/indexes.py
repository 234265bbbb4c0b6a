"""Making the `.idx` of a stage's output, for records that cannot be told apart otherwise."""

import functools

from sphered.jobs.attempts import TaskSetOptions
from sphered.jobs.context import Context
from sphered.jobs.digests import digest
from sphered.jobs.planning.segments import InputRange, PlannedSegment
from sphered.jobs.reuse_keys import part_identity
from sphered.jobs.streams import StoredPart, StoredStream, size_of
from sphered.jobs.task_set import TaskSet
from sphered.model.protocol import MakeIndex, Task
from sphered.model.status import StageStatus
from sphered.records.formats import INDEX_SUFFIX


async def indexes_of(
    job: Context, stream: StoredStream, *, durable: bool
) -> list[StoredPart | None]:
    """An index for each part whose records' lengths are known, on the slaves that hold the part."""
    key = digest("index", stream.fingerprint, durable)

    async def make() -> list[StoredPart | None]:
        segments = {}
        for part in stream.parts:
            if part.lengths and not part.absent:
                lengths = StoredPart(part.name, size_of(part.lengths()), part.lengths)
                lengths.identity = part.identity
                segments[part] = PlannedSegment([InputRange.of_all(lengths)], beside=part)
        await job.workspace.locate(span for part in segments for span in part.content())
        options = TaskSetOptions(Task(MakeIndex()), copies=0 if durable else 1)
        indexing = TaskSet(job, key, options, list(segments.values()), StageStatus("indexing"))
        await indexing.run()
        made = {}
        for number, part in enumerate(segments):
            content = functools.partial(indexing.data, number)
            made[part] = StoredPart(part.name + INDEX_SUFFIX, size_of(content()), content)
            made[part].identity = part_identity(indexing.commits[number].note)
        return [made.get(part, part.index) for part in stream.parts]

    return await job.indexes.get(key, make)
