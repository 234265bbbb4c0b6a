"""A spec's `part_name`: a template from which each part of an output gets its path."""

import os
import re
import string
from collections.abc import Callable, Mapping, Sequence
from types import MappingProxyType
from typing import NamedTuple

from sectorfs.errors import quoted
from sectorfs.protocol.namespace import MAX_NAME

MAX_TEMPLATE = 1024
_FIELD = re.compile(r"[A-Za-z_]\w*|[1-9]\d?", re.ASCII)


class PartLabels(NamedTuple):
    """What a part may be named by. It passes from an input or a task to the parts made from it."""

    name: bytes = b""  # the input's path below the glob's fixed prefix
    wildcards: Callable[[], Sequence[str]] = tuple  # what they matched, which is slow to work out
    values: Mapping[str, str] = MappingProxyType({})  # of a sweep


NO_LABELS = PartLabels()


class PartName:
    """A checked template. All its errors are ValueErrors, in words for the user."""

    def __init__(self, template: str) -> None:
        self._what = f"part_name = {template[:80]!r}"
        try:
            pieces = list(string.Formatter().parse(template))
        except ValueError:
            raise self._error("has an unmatched brace: write {{ or }} for a plain one") from None
        self._pieces = [(text, field) for text, field, _, _ in pieces]
        self.fields = {field for _, field in self._pieces if field is not None}
        has_format = any(form or conversion for _, _, form, conversion in pieces)
        if has_format or not all(map(_FIELD.fullmatch, self.fields)):
            raise self._error("may hold {number}, {name}, {1}, {2} and the names of a [sweep]")
        if len(template) > MAX_TEMPLATE:
            raise self._error(f"is longer than {MAX_TEMPLATE} characters")
        if not {"", ".", ".."}.isdisjoint(template.split("/")):
            raise self._error("must be a file's path inside the output, such as '{1}.bam'")

    def paths(self, parts: Sequence[tuple[int, PartLabels]], count: int) -> list[bytes]:
        """The paths of parts with these numbers and labels, in a stream of `count` parts."""
        numbers: dict[bytes, int] = {}
        for number, labels in parts:
            path = self._path(b"%0*d" % (number_width(count), number), labels)
            if (other := numbers.setdefault(path, number)) != number:
                raise self._error(
                    f"gives parts {other} and {number} the same name, {quoted(path)}: "
                    "add {number} or another field that tells them apart"
                )
        return list(numbers)

    def _path(self, number: bytes, labels: PartLabels) -> bytes:
        known = {"number": number} | ({"name": labels.name} if labels.name else {})
        if not self.fields <= known.keys() | labels.values.keys():
            known |= {str(at): os.fsencode(text) for at, text in enumerate(labels.wildcards(), 1)}
        # A slash in a value is escaped, as Hive does it, so that only the template makes folders.
        known |= {key: os.fsencode(text.replace("/", "%2F")) for key, text in labels.values.items()}
        if missing := self.fields - known.keys():
            of = f" of {quoted(labels.name)}" if labels.name else ""
            has = ", ".join(f"{{{field}}}" for field in known)
            raise self._error(f"uses {{{min(missing)}}}, but the part{of} has only {has}")
        path = b"".join(
            os.fsencode(text) + (known[field] if field else b"") for text, field in self._pieces
        )
        names = [name for name in path.split(b"/") if name]  # `**/` may have matched no folder
        if not names or path.endswith(b"/") or b"." in names or b".." in names:
            raise self._error(f"gives {quoted(path)}, which is not a file inside the output")
        if max(map(len, names)) > MAX_NAME:
            raise self._error(f"gives {quoted(path[:80])}..., a name of over {MAX_NAME} bytes")
        return b"/".join(names)

    def _error(self, problem: str) -> ValueError:
        return ValueError(f"{self._what} {problem}")


def number_width(count: int) -> int:
    """Numbers of one width sort in order, however many parts there are."""
    return max(5, len(str(count - 1)))
