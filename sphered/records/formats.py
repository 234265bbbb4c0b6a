"""The values of a spec's `records`."""

import enum
import errno
import re
from dataclasses import dataclass

from sectorfs.errors import SectorError

INDEX_SUFFIX = b".idx"
COMPRESSED_SUFFIXES = (b".gz", b".bz2", b".xz", b".zst")
MAX_LINES_IN_RECORD = 1000


class BadRecords(SectorError):
    """An input does not hold what its format says. Trying again would not help."""

    def __init__(self, message: str) -> None:
        super().__init__(errno.EBADMSG, message)


class Kind(enum.StrEnum):
    FILE = "file"
    INDEX = "index"
    LINES = "lines"
    CSV = "csv"
    FIXED = "fixed"
    ALL = "all"


@dataclass(frozen=True, slots=True)
class Format:
    kind: Kind
    count: int = 1  # lines in a record, or the bytes of a fixed one

    @classmethod
    def parse(cls, text: str) -> "Format":
        found = re.fullmatch(r"([a-z]+)(?: *: *0*([1-9]\d{0,9}))?", text.strip().lower(), re.ASCII)
        match found.groups() if found else None:
            case ("file" | "index" | "lines" | "csv" | "all" as kind, None):
                return cls(Kind(kind))
            case ("lines", str(count)) if int(count) <= MAX_LINES_IN_RECORD:
                return cls(Kind.LINES, int(count))
            case ("fixed", str(count)):
                return cls(Kind.FIXED, int(count))
        raise ValueError(
            f'{text!r} is not a record format: write "file", "index", "lines", "csv", "all", '
            f'"fixed:BYTES" or "lines:COUNT" (up to {MAX_LINES_IN_RECORD})'
        )

    def __str__(self) -> str:
        counted = self.kind is Kind.FIXED or self.count > 1
        return f"{self.kind}:{self.count}" if counted else str(self.kind)

    @property
    def is_text(self) -> bool:
        return self.kind in (Kind.LINES, Kind.CSV)

    def decompresses(self, name: bytes) -> bool:
        return self.is_text and name.lower().endswith(COMPRESSED_SUFFIXES)
