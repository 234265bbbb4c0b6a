"""fsspec's patterns, with one more rule: a name that exists stands for itself, and is no pattern.

So `run[1]` means that folder if there is one, and `run[1]/*.csv` the files in it. These work on any
of fsspec's file systems, since the source of a `put` is a local one.
"""

import errno
import glob
import os
from typing import Any

from fsspec import AbstractFileSystem
from fsspec.utils import other_paths, stringify_path


def split(fs: AbstractFileSystem, path: str) -> tuple[str, str]:
    """The start of a path that stands for itself, and the pattern that follows, if any."""
    parts = fs._strip_protocol(path).split("/")
    for index, part in enumerate(parts):
        if glob.has_magic(part) and not fs.lexists("/".join(parts[: index + 1])):
            return "/".join(parts[:index]), "/".join(parts[index:])
    return "/".join(parts), ""


def matches(fs: AbstractFileSystem, path: str, maxdepth: int | None = None, **options: Any) -> Any:
    """As `glob` gives them."""
    start, pattern = split(fs, path)
    if pattern:
        escaped = f"{glob.escape(start)}/{pattern}" + "/" * path.endswith("/")
        return AbstractFileSystem.glob(fs, escaped, maxdepth, **options)
    found = [start] if fs.lexists(start) else []
    return {name: fs.info(name) for name in found} if options.get("detail") else found


def expand(fs: AbstractFileSystem, paths: Any, recursive: bool, maxdepth: int | None) -> list[str]:
    """As `expand_path` does. What a pattern or a walk has found is never expanded again."""
    if maxdepth is not None and maxdepth < 1:
        raise ValueError("maxdepth must be at least 1")
    found: set[str] = set()
    for path in [paths] if is_single(paths) else paths:
        path, depth = fs._strip_protocol(path), maxdepth
        if split(fs, path)[1]:
            tops, depth = matches(fs, path, maxdepth), maxdepth and maxdepth - 1
        else:
            tops = [path] if not recursive or fs.lexists(path) else []
        found.update(tops)
        for top in tops if recursive and depth != 0 else ():
            found.update(fs.find(top, maxdepth=depth, withdirs=True))
    if not found:
        raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), paths)
    return sorted(found)


def pair(
    fs: AbstractFileSystem,
    source: Any,
    target_fs: AbstractFileSystem,
    target: Any,
    recursive: bool,
    maxdepth: int | None,
) -> tuple[list[str], list[str]]:
    """The paths that a copy reads, and where it puts each, by fsspec's rules for copying."""
    if not is_single(target):
        target = [target_fs._strip_protocol(path) for path in target]
        if not is_single(source):
            return [fs._strip_protocol(path) for path in source], target
    sources = expand(fs, source, recursive, maxdepth)
    if is_single(source) and (not recursive or maxdepth is not None):
        sources = [path for path in sources if not fs.isdir(path)]
    if not sources or not is_single(target):
        return sources, other_paths(sources, target) if sources else []
    if not is_single(source):
        return sources, other_paths(sources, target_fs._strip_protocol(target), flatten=True)
    if split(fs, source)[1]:
        goes_inside = len(sources) == 1
    else:
        goes_inside = not has_slash(source) and (has_slash(target) or target_fs.isdir(target))
    return sources, other_paths(sources, target_fs._strip_protocol(target), exists=goes_inside)


def is_single(path: Any) -> bool:
    return isinstance(path, str | os.PathLike)


def has_slash(path: Any) -> bool:
    return bool(stringify_path(path).endswith("/"))
