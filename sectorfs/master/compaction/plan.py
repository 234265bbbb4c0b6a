"""Which slices are worth rewriting. Nothing here changes state.

Each rule pays for itself, which bounds write amplification:
- A merge copies at most BYTES_PER_SLICE for each slice that it removes, and a write adds at most
  two. Whole extents count for less, but then the merged slice is at least twice the longest part,
  so a byte of a log is copied only a few times.
- An extent is emptied once a third of it is dead: two bytes copied for each one freed, at most.
"""

import bisect
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from sectorfs.protocol.extents import Slice
from sectorfs.protocol.slices import clip

LEAST_SLICES = 8  # in a merge
BYTES_PER_SLICE = 64 << 10
WHOLE_DISCOUNT = 16
MERGED_BYTES = 16 << 20
MOST_SOURCES = 4096  # of one new extent
DEAD_SHARE = 1 / 3


class SliceMove(NamedTuple):
    """Adjoining slices of a file, whose bytes go to `offset` of the new extent."""

    ino: int
    pieces: Sequence[Slice]
    offset: int


@dataclass
class Rewrite:
    """A new extent. A source's position is where it goes in that extent."""

    sources: list[Slice] = field(default_factory=list)
    moves: list[SliceMove] = field(default_factory=list)

    @property
    def length(self) -> int:
        return self.sources[-1].end if self.sources else 0

    def add_source(self, extent: bytes, offset: int, length: int) -> None:
        self.sources.append(Slice(self.length, length, extent, offset))


def merges(ino: int, pieces: Sequence[Slice], lengths: dict[bytes, int]) -> list[Rewrite]:
    """`lengths` are those of the extents."""

    def cost(piece: Slice) -> int:
        whole = piece.length == lengths[piece.extent]
        return piece.length // WHOLE_DISCOUNT if whole else piece.length

    chosen: list[Sequence[Slice]] = []
    candidates: list[Sequence[Slice]] = list(runs(pieces, MERGED_BYTES))
    while candidates:
        run = candidates.pop()
        if len(run) < LEAST_SLICES:
            continue
        longest = max(run, key=lambda piece: piece.length)
        doubles = 2 * longest.length <= _span(run)
        if doubles and sum(map(cost, run)) <= BYTES_PER_SLICE * (len(run) - 1):
            chosen.append(run)
        else:
            worst = run.index(max(run, key=cost) if doubles else longest)
            candidates += [run[:worst], run[worst + 1 :]]

    rewrites: list[Rewrite] = []
    for run in sorted(chosen, key=lambda run: run[0].position):
        rewrite = _with_room(rewrites, _span(run), len(run))
        rewrite.moves.append(SliceMove(ino, run, rewrite.length))
        for piece in run:
            rewrite.add_source(piece.extent, piece.offset, piece.length)
    return rewrites


def is_wasteful(live: int, length: int) -> bool:
    return length - live >= DEAD_SHARE * length


def is_worth_emptying(length: int, slices: Sequence[tuple[int, Slice]]) -> bool:
    """Takes an extent's length, and all its slices with their files."""
    live = sum(end - start for start, end in _live_ranges(piece for _, piece in slices))
    return bool(slices) and is_wasteful(live, length)


def evacuations(extents: Iterable[tuple[int, Sequence[tuple[int, Slice]]]]) -> list[Rewrite]:
    """Takes each extent's length, and all its slices with their files.

    Bytes that several slices share are copied once, and stay shared.
    """
    rewrites: list[Rewrite] = []
    for length, slices in extents:
        if not is_worth_emptying(length, slices):
            continue
        ranges = _live_ranges(piece for _, piece in slices)
        placed: list[tuple[Rewrite, int]] = []
        for start, end in ranges:
            rewrite = _with_room(rewrites, end - start, 1)
            placed.append((rewrite, rewrite.length))
            rewrite.add_source(slices[0][1].extent, start, end - start)
        for ino, piece in slices:
            at = bisect.bisect_right(ranges, piece.offset, key=lambda each: each[0]) - 1
            rewrite, offset = placed[at]
            rewrite.moves.append(SliceMove(ino, [piece], offset + piece.offset - ranges[at][0]))
    return rewrites


def still_in_place(move: SliceMove, current: Sequence[Slice]) -> Iterator[tuple[list[Slice], int]]:
    """Runs of the file's `current` slices that hold the very bytes that were copied, each with
    its offset in the new extent."""
    kept: list[Slice] = []
    for piece in current:
        for old in clip(move.pieces, piece.position, piece.end):
            common = piece.within(old.position, old.end)
            if common == old:
                if kept and kept[-1].end == common.position > piece.position:
                    common = piece.within(kept.pop().position, common.end)
                kept.append(common)
    for run in runs(kept):
        yield run, move.offset + run[0].position - move.pieces[0].position


def runs(pieces: Sequence[Slice], most_bytes: float = float("inf")) -> Iterator[list[Slice]]:
    """Cuts at each hole, and wherever a run would grow too long."""
    run: list[Slice] = []
    for piece in pieces:
        if run and (run[-1].end < piece.position or piece.end - run[0].position > most_bytes):
            yield run
            run = []
        run.append(piece)
    if run:
        yield run


def _span(run: Sequence[Slice]) -> int:
    return run[-1].end - run[0].position


def _with_room(rewrites: list[Rewrite], size: int, sources: int) -> Rewrite:
    last = rewrites[-1] if rewrites else None
    if not last or last.length + size > MERGED_BYTES or len(last.sources) + sources > MOST_SOURCES:
        rewrites.append(Rewrite())
    return rewrites[-1]


def _live_ranges(pieces: Iterable[Slice]) -> list[tuple[int, int]]:
    ranges: list[tuple[int, int]] = []
    for start, end in sorted((piece.offset, piece.offset + piece.length) for piece in pieces):
        if ranges and start <= ranges[-1][1]:
            ranges[-1] = (ranges[-1][0], max(end, ranges[-1][1]))
        else:
            ranges.append((start, end))
    return ranges
