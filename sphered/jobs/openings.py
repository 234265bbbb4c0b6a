"""What sphered must know of a stage's input before it cuts it, from each file's first bytes."""

from collections.abc import Sequence

from sectorfs.errors import quoted
from sphered.jobs import recovery
from sphered.jobs.concurrency import map_at_once
from sphered.jobs.planning.segments import InputRange
from sphered.jobs.streams import WHOLE_FILE, StoredPart, StoredStream, joined, window
from sphered.jobs.workspace import Workspace
from sphered.model.errors import JobFailure
from sphered.records import plan
from sphered.records.formats import NO_OPTIONS, BadRecords, Format, FormatKind, TextOptions
from sphered.records.names import is_number
from sphered.records.packing import COMPRESSIONS, packing_of
from sphered.records.splitting import by_lengths
from sphered.records.tables import Table
from sphered.records.text import HEAD, why_not_plain

MARK_BYTES = 512  # enough to show a compression or a byte-order mark
FILES_IN_READ = 64
READS_AT_ONCE = 4


async def find_uncut(
    workspace: Workspace, stream: StoredStream, records: Format, size: int, options: TextOptions
) -> dict[StoredPart, str]:
    """The texts over `size` that can only be read from their start, each with the reason."""
    if not records.is_text:
        return {}
    large = [part for part in stream.parts if part.size > size and not part.is_bucket]

    async def reasons(parts: Sequence[StoredPart]) -> dict[StoredPart, str]:
        heads = zip(parts, await _heads(workspace, parts, HEAD), strict=True)
        return {p: why for p, head in heads if (why := why_not_plain(p.name, head, options))}

    found = await map_at_once(reasons, _batches(large), READS_AT_ONCE)
    return {part: why for batch in found for part, why in batch.items()}


async def require_one_form(workspace: Workspace, stream: StoredStream) -> bool:
    """For a stage with no `records`. True if its input files are all compressed."""
    try:
        return plan.require_one_form(await _marks(workspace, stream))
    except BadRecords as error:
        raise JobFailure(str(error)) from None


async def refuse_compressed(workspace: Workspace, stream: StoredStream) -> None:
    """For a command that reads text, and would get files that are all compressed as they are."""
    marks = await _marks(workspace, stream)
    if marks and all(packing_of(head) in COMPRESSIONS for _, head in marks):
        raise JobFailure(
            f"{quoted(marks[0][0])} is compressed, and the command would read it as text. "
            'Set records = "lines" (or "csv"), or start the command with `zcat |` or the like'
        )


def settle_headers(readings: Sequence[InputRange]) -> None:
    """Sees that no first row of an earlier stage's result is taken for a header on a guess."""
    tables = [each for each in readings if each.format.kind is FormatKind.CSV and each.part.header]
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


async def _marks(workspace: Workspace, stream: StoredStream) -> list[tuple[bytes, bytes]]:
    """The name and first bytes of each input file."""
    files = [p for p in stream.parts if p.size and p.origin == p.name and p.format == WHOLE_FILE]
    found = await map_at_once(
        lambda some: _heads(workspace, some, MARK_BYTES), _batches(files), READS_AT_ONCE
    )
    heads = (head for batch in found for head in batch)
    return list(zip((file.name for file in files), heads, strict=True))


def _batches(parts: list[StoredPart]) -> list[list[StoredPart]]:
    return [parts[at : at + FILES_IN_READ] for at in range(0, len(parts), FILES_IN_READ)]


async def _heads(workspace: Workspace, parts: Sequence[StoredPart], size: int) -> list[bytes]:
    what = quoted(parts[0].name) + (" or a file near it" if len(parts) > 1 else "")
    content = joined([window(part.content, 0, size) for part in parts])
    data = await recovery.read(workspace, f"cannot read {what}", content)
    return list(by_lengths([data], (min(part.size, size) for part in parts)))
