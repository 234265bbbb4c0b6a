"""Making and checking the index of a file in a mount."""

import contextlib
import errno
import functools
import itertools
import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import IO

from tqdm import tqdm

from sectorfs.errors import quoted
from sphered.records.checks import checked
from sphered.records.formats import INDEX_SUFFIX, NO_OPTIONS, BadRecords, Format, FormatKind
from sphered.records.index import ENTRY, index_from, offsets_between
from sphered.records.index_checks import (
    HEAD,
    STAMP,
    FileState,
    IndexStamp,
    is_ours,
    may_be_ours,
    staleness,
)
from sphered.records.plan import require_whole_records
from sphered.records.splitting import in_whole_groups, line_groups, with_last_newline
from sphered.records.stored import after, chunks_of, lines_of
from sphered.records.tables import read_table
from sphered.records.text import HEAD as HEAD_OF_TEXT
from sphered.records.text import mark_length, why_not_plain

CHECKED_AT_ONCE = 16 << 20
VERSION = b"user.sector.version"


class _OpenLocalFile:
    def __init__(self, file: IO[bytes]) -> None:
        self.name = os.fsencode(file.name)
        self.size = os.fstat(file.fileno()).st_size
        self._file = file

    def read(self, start: int, end: int) -> bytes:
        self._file.seek(start)
        return self._file.read(end - start)


def write_index(path: Path, format: Format, marker: bytes | None = None) -> int:
    """With a `marker`, a record starts at each line that starts with it. Returns their count."""
    place = Path(os.fsdecode(bytes(path) + INDEX_SUFFIX))
    if place.exists() and place.stat().st_size and not _is_ours(place, path):
        raise BadRecords(
            f"{quoted(str(place))} is another program's index, and would be lost: "
            "move it away, or give the job `records`"
        )
    draft = path.with_name(f".index-{os.urandom(8).hex()}")
    indexed = file_state(path)  # before reading, so that a change meanwhile outdates the index
    try:
        with path.open("rb") as file, draft.open("xb") as index:
            mode = path.stat().st_mode & 0o666
            draft.chmod(mode | 0o600)
            index.writelines(index_from(_lengths(_OpenLocalFile(file), format, marker)))
        with _unless_unsupported():
            os.setxattr(draft, STAMP, IndexStamp(indexed, file_state(draft)).encode())
        draft.chmod(mode)
        draft.replace(place)
    finally:
        draft.unlink(missing_ok=True)
    return place.stat().st_size // ENTRY - 1


def check_index(path: Path) -> int:
    size, place = path.stat().st_size, Path(os.fsdecode(bytes(path) + INDEX_SUFFIX))
    if not _is_ours(place, path):
        raise BadRecords(f"{quoted(str(place))} is not an index of Sphere's, so jobs ignore it")
    with place.open("rb") as file:
        index = _OpenLocalFile(file)
        for start in range(0, size or 1, CHECKED_AT_ONCE):
            offsets_between(index, size, start, start + CHECKED_AT_ONCE)
    stamp = IndexStamp.decode(xattr_of(place, STAMP))
    if fault := staleness(bytes(path), file_state(path), file_state(place), stamp):
        raise BadRecords(fault)
    return index.size // ENTRY - 1


def file_state(path: Path | bytes) -> FileState:
    """Outside Sector, the time of the last change stands for the version."""
    found = os.stat(path)
    version = int(xattr_of(path, VERSION) or found.st_mtime_ns)
    return FileState(found.st_ino, version, found.st_mtime_ns)


def xattr_of(path: Path | bytes, name: bytes) -> bytes:
    """Empty if there is none, or it cannot be read."""
    with _unless_unsupported(), contextlib.suppress(PermissionError):
        return os.getxattr(path, name)
    return b""


@contextlib.contextmanager
def _unless_unsupported() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno not in (errno.ENODATA, errno.EOPNOTSUPP):
            raise


def _is_ours(place: Path, path: Path) -> bool:
    with place.open("rb") as file:
        index = _OpenLocalFile(file)
        return may_be_ours(index.size) and is_ours(
            index.read(0, HEAD), index.read(index.size - ENTRY, index.size), path.stat().st_size
        )


def _lengths(file: _OpenLocalFile, format: Format, marker: bytes | None) -> Iterator[int]:
    if format.kind is FormatKind.FIXED:
        require_whole_records(file.name, file.size, format.count)
        return itertools.repeat(format.count, file.size // format.count)
    if why := why_not_plain(file.name, head := file.read(0, HEAD_OF_TEXT), NO_OPTIONS):
        raise BadRecords(
            f'{quoted(file.name)} cannot be indexed, since {why}: use records = "{format}" on it'
        )
    chunks = _with_progress(file)
    if format.kind is FormatKind.CSV:
        table = read_table(file)
        body = mark_length(head) + table.body
        blocks = checked(quoted(file.name), table, after(chunks, body), is_stated=False)
        split = functools.partial(table.dialect.split, cr=table.has_cr_rows)
        rows = itertools.chain.from_iterable(map(split, blocks))
        return itertools.chain([body] if body else [], map(len, rows))
    if marker is not None:
        return _from_marker_to_marker(lines_of(chunks), marker)
    if format.count == 1:
        return map(len, lines_of(chunks))
    return _of_groups(file, format.count, chunks)


def _of_groups(file: _OpenLocalFile, count: int, chunks: Iterable[bytes]) -> Iterator[int]:
    """The last one takes in any blank lines after it, and may lack its newline."""
    groups = line_groups(in_whole_groups(file.name, with_last_newline(chunks), count), count)
    rest = file.size
    for length, _ in itertools.pairwise(map(len, groups)):
        yield length
        rest -= length
    if rest:
        yield rest


def _from_marker_to_marker(lines: Iterable[bytes], marker: bytes) -> Iterator[int]:
    length = 0
    for line in lines:
        if length and line.startswith(marker):
            yield length
            length = 0
        length += len(line)
    if length:
        yield length


def _with_progress(file: _OpenLocalFile) -> Iterator[bytes]:
    with tqdm(
        total=file.size, unit="B", unit_scale=True, disable=None, delay=1, leave=False
    ) as bar:
        for chunk in chunks_of(file, 0, file.size):
            bar.update(len(chunk))
            yield chunk
