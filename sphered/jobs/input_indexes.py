"""Deciding, for an input file with a FILE.idx beside it, whether that gives its records."""

import errno

from sectorfs.errors import SectorError, quoted
from sectorfs.protocol.namespace import Attr
from sphered.jobs.matching import JobPaths, Match
from sphered.records.formats import INDEX_SUFFIX
from sphered.records.index import ENTRY
from sphered.records.index_checks import (
    HEAD,
    STAMP,
    FileState,
    IndexStamp,
    is_ours,
    may_be_ours,
    staleness,
)


def state_of(attr: Attr) -> FileState:
    return FileState(attr.ino, attr.version, attr.mtime)


async def with_index_checked(namespace: JobPaths, file: Match) -> Match:
    """The file keeps its `idx` only if that is ours and current.

    An `index_fault` is not raised here, since it matters only to a stage that goes by the index.
    """
    index = file.idx
    if not index or not may_be_ours(index.size):
        return file._replace(idx=None)
    try:
        head = await namespace.read(index.ino, 0, HEAD)
        last = head[-ENTRY:]
        if index.size > HEAD:
            last = await namespace.read(index.ino, index.size - ENTRY, index.size)
        if (len(head), len(last)) != (min(index.size, HEAD), ENTRY):
            raise SectorError(errno.ESTALE)
        if not is_ours(head, last, file.attr.size):
            return file._replace(idx=None)
        stamp = IndexStamp.decode(await namespace.xattr(index, STAMP))
        fault = staleness(file.name, state_of(file.attr), state_of(index), stamp)
    except SectorError as error:
        if error.errno not in (errno.EACCES, errno.ESTALE):
            raise
        why = error if error.errno == errno.EACCES else "it is being rewritten"
        name = quoted(file.name + INDEX_SUFFIX)
        fault = f'cannot read {name}: {why}. To do without it, set records = "file"'
    return file._replace(idx=None, index_fault=fault) if fault else file
