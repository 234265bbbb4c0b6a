"""What a glob's wildcards matched, by which `with` pairs files and `part_name` names parts."""

import errno
import fnmatch
import functools
import os
import re
from collections import defaultdict

from sectorfs.errors import quoted
from sphered.jobs.matching import JobPaths, Match, SearchedPaths, match
from sphered.jobs.streams import StoredPart
from sphered.model.errors import JobFailure
from sphered.model.globs import BRACES, choices
from sphered.model.part_names import PartLabels
from sphered.model.paths import common_folder


async def find_companions(
    namespace: JobPaths,
    inputs: list[Match],
    patterns: list[str],
    companions: list[str],
    reach: SearchedPaths,
) -> list[Match]:
    """Every input's match for the first glob of `companions`, then for the second, and so on."""
    return [
        file
        for glob in companions
        for file in await _pair(namespace, inputs, patterns, glob, reach)
    ]


async def label(namespace: JobPaths, parts: list[StoredPart], patterns: list[str]) -> None:
    """Gives input files what `part_name` may call their parts by."""
    shapes = [(await _shape(namespace, pattern))[1] for pattern in patterns]

    def wildcards(name: bytes, relative: bytes) -> tuple[str, ...]:
        return _stem(shapes, namespace.bare(name), relative)

    for part in parts:
        matched = functools.partial(wildcards, part.name, part.relative)
        part.labels = PartLabels(part.relative, matched)


async def _pair(
    namespace: JobPaths,
    inputs: list[Match],
    patterns: list[str],
    companions: str,
    reach: SearchedPaths,
) -> list[Match]:
    """Each input's companion: the file in whose name the wildcards match the same text."""
    shapes = [await _shape(namespace, pattern) for pattern in patterns]
    try:
        anywhere = await match(namespace, "with", companions, reach)
        searches = [(companions, anywhere, shapes)]
    except JobFailure as missing:
        if "/" in companions or missing.errno != errno.ENOENT:
            raise
        # A bare glob, such as *_R2.fq, is also looked for beside the files of each input pattern.
        beside = defaultdict(list)
        for shape in shapes:
            beside[os.fsdecode(common_folder([shape[0]])) + companions].append(shape)
        searches = [
            (pattern, await match(namespace, "with", pattern, reach), its_shapes)
            for pattern, its_shapes in beside.items()
        ]
    found: dict[bytes, Match] = {}
    for pattern, candidates, its_shapes in searches:
        wanted = (await _shape(namespace, pattern))[1]
        by_stem = {_stem([wanted], each.path, each.relative): each for each in candidates}
        own = [pieces for _, pieces in its_shapes]
        for each in inputs:
            is_own = len(searches) == 1 or any(_fits(one, os.fsdecode(each.path)) for one in own)
            if is_own and (companion := by_stem.get(_stem(own, each.path, each.relative))):
                found.setdefault(each.path, companion)
    if lone := [each for each in inputs if each.path not in found]:
        raise _unpaired(lone, f"has no companion among with = {companions!r}")
    paired = {each.path for each in found.values()}
    if lone := [each for _, some, _ in searches for each in some if each.path not in paired]:
        raise _unpaired(lone, f"matches with = {companions!r}, but has no input of its own")
    return [found[each.path] for each in inputs]


def _unpaired(files: list[Match], problem: str) -> JobFailure:
    others = f" (one of {len(files):,} such files)" if len(files) > 1 else ""
    return JobFailure(
        f"{quoted(files[0].name)} {problem}{others}: "
        "the wildcards of `input` and `with` must match the same text"
    )


async def _shape(namespace: JobPaths, pattern: str) -> tuple[bytes, list[str]]:
    """The pattern from the root, and its pieces: text and wildcards in turn."""
    path = os.path.normpath(b"/".join((await namespace.split(pattern))[1]))
    return path, re.split(rf"(\*\*/|\*+|\?|\[[^/]+?\]|{BRACES})", os.fsdecode(path))


def _stem(shapes: list[list[str]], from_root: bytes, relative: bytes) -> tuple[str, ...]:
    """What the wildcards matched; for a file that a folder gave, its path in there."""
    path = os.fsdecode(from_root)
    for pieces in shapes:
        if path == "".join(pieces):
            return ()
        if (stem := _capture(pieces, path)) is not None:
            return stem
    return (os.fsdecode(relative),)


def _capture(pieces: list[str], path: str) -> tuple[str, ...] | None:
    """Each wildcard takes the shortest text after which the rest of the pattern still matches."""
    if not _fits(pieces, path):
        return None
    stem = []
    for at in range(1, len(pieces), 2):
        path = path[len(pieces[at - 1]) :]
        lengths = [n for n in range(len(path) + 1) if _fits([pieces[at]], path[:n])]
        if pieces[at] == "**/":
            lengths = [n for n in lengths if not n or path[n - 1] == "/"][::-1]
        length = next((n for n in lengths if _fits(pieces[at + 1 :], path[n:])), 0)
        stem.append(path[:length])
        path = path[length:]
    return tuple(stem)


def _fits(pieces: list[str], path: str) -> bool:
    pattern = "".join(pieces).replace("**/", "*")
    return any(fnmatch.fnmatchcase(path, choice) for choice in choices(pattern))
