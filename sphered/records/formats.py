"""The values of a spec's `records`, and of the keys that say how its text was saved."""

import codecs
import enum
import errno
import re
from dataclasses import dataclass

from sectorfs.errors import SectorError
from sectorfs.wire.messages import Message

INDEX_SUFFIX = b".idx"
MAX_LINES_IN_RECORD = 1000
MAX_LINES_ABOVE_ROWS = 10_000

# Each value of `quoting`, with its quote and its escape character.
QUOTINGS = {
    "double": ('"', ""),
    "backslash": ('"', "\\"),
    "single": ("'", ""),
    "single-backslash": ("'", "\\"),
    "none": ("", ""),
}
_SEPARATOR_NAMES = {
    "tab": "\t",
    "\\t": "\t",
    "comma": ",",
    "semicolon": ";",
    "pipe": "|",
    "space": " ",
}


class BadRecords(SectorError):
    """An input does not hold what its format says. Trying again would not help."""

    def __init__(self, message: str) -> None:
        super().__init__(errno.EBADMSG, message)


class FormatKind(enum.StrEnum):
    FILE = "file"
    INDEX = "index"
    LINES = "lines"
    CSV = "csv"
    FIXED = "fixed"
    ALL = "all"


@dataclass(frozen=True, slots=True)
class Format:
    """A parsed `records` key, which says where a file's records end."""

    kind: FormatKind
    count: int = 1  # lines in a record, or the bytes of a fixed one

    @classmethod
    def parse(cls, text: str) -> "Format":
        found = re.fullmatch(r"([a-z]+)(?: *: *0*([1-9]\d{0,9}))?", text.strip().lower(), re.ASCII)
        match found.groups() if found else None:
            case ("file" | "index" | "lines" | "csv" | "all" as kind, None):
                return cls(FormatKind(kind))
            case ("lines", str(count)) if int(count) <= MAX_LINES_IN_RECORD:
                return cls(FormatKind.LINES, int(count))
            case ("fixed", str(count)):
                return cls(FormatKind.FIXED, int(count))
        raise ValueError(
            f'{text!r} is not a record format: write "file", "index", "lines", "csv", "all", '
            f'"fixed:BYTES" or "lines:COUNT" (up to {MAX_LINES_IN_RECORD})'
        )

    def __str__(self) -> str:
        counted = self.kind is FormatKind.FIXED or self.count > 1
        return f"{self.kind}:{self.count}" if counted else str(self.kind)

    @property
    def is_text(self) -> bool:
        return self.kind in (FormatKind.LINES, FormatKind.CSV)


class TextOptions(Message, frozen=True):
    """What a spec says of its text. The rest is worked out from each file, or refused."""

    encoding: str = ""
    separator: str = ""
    quoting: str = ""
    skip_lines: int | None = None  # above a table's header
    header_rows: int | None = None

    @classmethod
    def parse(
        cls,
        encoding: str = "",
        separator: str = "",
        quoting: str | bool = "",
        skip_lines: int | None = None,
        header_rows: int | None = None,
    ) -> "TextOptions":
        try:
            encoding = encoding and codecs.lookup(encoding).name
            "\n".encode(encoding or "ascii")  # such as "hex" are codecs, but not of text
        except (LookupError, ValueError):
            raise ValueError(
                f"encoding = {encoding[:80]!r} is unknown: write such as 'latin-1', 'cp1252' or "
                "'utf-16-le'"
            ) from None
        separator = _SEPARATOR_NAMES.get(separator.lower(), separator)
        if separator and not re.fullmatch(r"""(?!["'\\\r\n])[\x01-\x7f]""", separator):
            raise ValueError(
                f"separator = {separator[:80]!r} must be one ASCII character, such as ';', or 'tab'"
            )
        if isinstance(quoting, bool):
            quoting = "double" if quoting else "none"
        if (quoting := quoting.strip().lower()) not in ("", *QUOTINGS):
            known = ", ".join(map(repr, QUOTINGS))
            raise ValueError(f"quoting = {quoting[:80]!r} is unknown: write one of {known}")
        for key, count in (("skip_lines", skip_lines), ("header_rows", header_rows)):
            if not 0 <= (count or 0) <= MAX_LINES_ABOVE_ROWS:
                raise ValueError(f"{key!r} must be from 0 to {MAX_LINES_ABOVE_ROWS}, not {count}")
        return cls(encoding, separator, quoting, skip_lines, header_rows)


NO_OPTIONS = TextOptions()
TEXT_KEYS = TextOptions.__struct_fields__
