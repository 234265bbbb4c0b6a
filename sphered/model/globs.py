"""The syntax of the globs in a spec."""

import fnmatch
import functools
import itertools
import math
import os
import re

from sphered.model.errors import JobFailure

MAX_CHOICES = 1024  # that the braces in one name stand for
ANY_DEPTH = b"**"
BRACES = r"\{[^{}/,]*,[^{}/]*\}"
WILDCARD = re.compile(rb"[*?]|\[[^/]+\]|" + BRACES.encode())


@functools.lru_cache(maxsize=64)
def choices(pattern: str) -> list[str]:
    """The patterns that one with `{a,b}` in it stands for."""
    pieces = re.split(f"({BRACES})", pattern)
    options = [piece[1:-1].split(",") if at % 2 else [piece] for at, piece in enumerate(pieces)]
    if math.prod(map(len, options)) > MAX_CHOICES:
        raise JobFailure(f"its braces stand for over {MAX_CHOICES:,} names: use * or a list")
    return list(map("".join, itertools.product(*options)))


def name_matches(name: bytes, pattern: bytes) -> bool:
    text = os.fsdecode(name)  # so that `?` is one character and not one byte
    return name == pattern or any(
        fnmatch.fnmatchcase(text, choice)
        for choice in choices(os.fsdecode(pattern))
        if choice.startswith(".") or not text.startswith(".")
    )
