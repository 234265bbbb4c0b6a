"""Reading many small files whole, in one request to each slave."""

from collections.abc import Sequence

from sectorfs.dataplane.extents import ExtentIO
from sectorfs.protocol.extents import Layout, SlaveInfo, Slice


async def read_whole_files(
    extents: ExtentIO, files: Sequence[tuple[int, list[Slice]]], slaves: list[SlaveInfo]
) -> list[bytes]:
    """Returns the content of each file, which is given as its size and all of its slices.

    Like `ExtentIO.read`, it tries each copy once, and fails if any of the bytes cannot be read.
    """
    runs, places = _join_adjoining([piece for _, slices in files for piece in slices])
    total = runs[-1].end if runs else 0
    data = await extents.read(Layout(0, total, runs, slaves), 0, total)
    contents = []
    for size, slices in files:
        parts: list[bytes | memoryview] = []
        filled = 0
        for piece in slices:
            place = places[piece.extent, piece.offset, piece.length]
            parts += bytes(piece.position - filled), data[place : place + piece.length]
            filled = piece.end
        contents.append(b"".join([*parts, bytes(size - filled)]))
    return contents


def _join_adjoining(slices: list[Slice]) -> tuple[list[Slice], dict[tuple[bytes, int, int], int]]:
    """Lays the slices end to end in a buffer, as one run wherever one ticket covers several that
    touch. Returns the runs, and each slice's place in the buffer by extent, offset and length."""
    runs: list[Slice] = []
    places = {}
    by_range = {(piece.extent, piece.offset, piece.length): piece for piece in slices}
    for key in sorted(by_range):
        piece, run = by_range[key], runs[-1] if runs else None
        if (
            run
            and (run.extent, run.ticket) == (piece.extent, piece.ticket)
            and piece.offset <= run.offset + run.length
        ):
            runs.pop()
            position, offset = run.position, run.offset
            length = max(run.length, piece.offset + piece.length - offset)
        else:
            position, offset, length = run.end if run else 0, piece.offset, piece.length
        runs.append(Slice(position, length, piece.extent, offset, piece.slaves, piece.ticket))
        places[key] = position + piece.offset - offset
    return runs, places
