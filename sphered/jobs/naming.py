"""Choosing the paths of an output's parts."""

import os
from collections.abc import Callable, Iterable, Sequence

import trio

from sectorfs.errors import quoted
from sectorfs.protocol.namespace import MAX_NAME
from sphered.jobs.streams import OUTPUT_SUFFIX, StoredPart, numbered_name
from sphered.model.errors import JobFailure
from sphered.model.part_names import PartLabels, PartName
from sphered.records.formats import INDEX_SUFFIX, FormatKind


class KeptPaths:
    """Sees, as each segment finishes, that no two keep a file of the same path."""

    def __init__(self, describe: Callable[[int], str]) -> None:
        self._describe = describe
        self._segments: dict[bytes, int] = {}

    def add(self, segment: int, paths: Iterable[bytes]) -> None:
        for path in paths:
            if (other := self._segments.setdefault(path, segment)) != segment:
                both = " and ".join(map(self._describe, sorted((other, segment))))
                raise JobFailure(
                    f"{both} both keep {quoted(path)}: "
                    "put $SPHERE_TASK or the input's name in the file's name"
                )


async def paths_from(
    part_name: str, parts: Sequence[tuple[int, PartLabels]], count: int
) -> list[bytes]:
    """The paths of parts with these numbers and labels, in a stream of `count` parts."""
    try:
        # In a thread, since matching the wildcards of many inputs would hold up heartbeats.
        return await trio.to_thread.run_sync(PartName(part_name).paths, parts, count)
    except ValueError as error:
        raise JobFailure(str(error)) from None


def default_paths(parts: list[StoredPart], say: Callable[[str], object]) -> list[bytes]:
    """Parts are named after their inputs if all of them can be, and are numbered otherwise."""
    relatives = {part.relative for part in parts}
    if len(relatives) == len(parts) and b"" not in relatives:
        if not all(map(_can_be_named, parts)):
            say("an input's name is too long for a part's, so parts are numbered")
        elif clash := _first_clash(parts):
            say(f"two inputs would both give {quoted(clash)}, so parts are numbered")
        else:
            return [part.relative + OUTPUT_SUFFIX for part in parts]
    return [numbered_name(number, len(parts)) for number in range(len(parts))]


def _beside(part: StoredPart) -> list[bytes]:
    """What the names of the part, and of all that lies beside it, add to its input's name."""
    extras = [INDEX_SUFFIX] * (part.format.kind is FormatKind.INDEX) + [b".d"] * bool(
        part.side_files
    )
    return [OUTPUT_SUFFIX + extra for extra in [b"", *extras]]


def _can_be_named(part: StoredPart) -> bool:
    return len(os.path.basename(part.relative)) + max(map(len, _beside(part))) <= MAX_NAME


def _first_clash(parts: list[StoredPart]) -> bytes | None:
    """A name that one part needs for itself, and another for a folder: `a` and `a.out/b` clash."""
    taken = {part.relative + suffix for part in parts for suffix in _beside(part)}
    for folder in sorted({os.path.dirname(part.relative) for part in parts}):
        while folder and folder not in taken:
            folder = os.path.dirname(folder)
        if folder:
            return folder
    return None
