"""Text as people save it, turned into what programs expect: UTF-8 with no mark, in LF or CRLF.

A byte-order mark or the spec's `encoding` says what a file is in. With neither, its bytes are
passed on as they are, so Latin-1 stays Latin-1 until its words or cells are needed.
"""

import codecs
import io
import itertools
import re
from collections.abc import Iterable, Iterator

from sectorfs.errors import quoted
from sphered.records.formats import BadRecords, TextOptions
from sphered.records.packing import (
    COMPRESSIONS,
    innermost_packing,
    is_damaged_at_start,
    packing_of,
    unpacked,
)
from sphered.records.stored import Stored, after, peek

HEAD = 64 << 10  # bytes at a file's start that show how it was saved
TAIL = 4096  # bytes that is_open_line needs

_MARKS = {
    codecs.BOM_UTF8: "utf-8",
    codecs.BOM_UTF32_LE: "utf-32",  # before that of UTF-16, which it starts with
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}
_UNMARKED_UTF16 = re.compile(rb"(?:[^\0]\0){4}|(?:\0[^\0]){4}")
# Bytes that cp1252 lacks, words of other scripts, and UTF-8's accents and punctuation.
_NOT_WESTERN = re.compile(
    rb"[\x81\x8d\x8f\x90\x9d]|[\xc0-\xff]{4}|[\x80-\xff]{6}|[\xc2\xc3][\x80-\xbf]|\xe2\x80"
)
_CONTROL = re.compile(rb"[\0-\x08\x0e-\x1a\x1c-\x1f\x7f]")


def marked_encoding(head: bytes) -> str:
    return next((name for mark, name in _MARKS.items() if head.startswith(mark)), "")


def proven_encoding(head: bytes) -> str:
    """Returns the encoding that a byte-order mark gives, or "" if the bytes do not decode in it.

    This is for files that need not be text, since binary data may start like a mark by chance.
    """
    encoding = marked_encoding(head)
    try:
        codecs.getincrementaldecoder(encoding or "latin-1")().decode(head[:TAIL])
    except UnicodeError:
        return ""
    return encoding


def mark_length(head: bytes) -> int:
    """Returns the length of a leading UTF-8 byte-order mark, or 0 if there is none."""
    return len(codecs.BOM_UTF8) * head.startswith(codecs.BOM_UTF8)


def why_not_plain(name: bytes, head: bytes, options: TextOptions) -> str:
    """Returns why a file must be converted from its start and cannot be cut, or "" if it can."""
    if packing_of(head) or is_damaged_at_start(name, head):
        return "it is compressed"
    if encoding := _encoding(head, options):
        return f"it is in {encoding.upper()}"
    if _lacks_its_mark(head, options):
        return "it is in UTF-16"
    return "its lines end with CR" if has_cr_lines(head) else ""


def decoded(stored: Stored, options: TextOptions) -> Iterator[bytes]:
    """A file's text, with its line ends as they are."""
    head, chunks = peek(unpacked(stored), TAIL)
    if encoding := _encoding(head, options):
        head, chunks = peek(_recoded(stored.name, chunks, encoding), TAIL)
    elif _lacks_its_mark(head, options):
        raise BadRecords(
            f"{quoted(stored.name)} seems to be UTF-16 with no byte-order mark: set encoding = "
            '"utf-16-le" or "utf-16-be", or "utf-8" if it is not'
        )
    yield from after(chunks, mark_length(head))


def clean_text(stored: Stored, options: TextOptions) -> Iterator[bytes]:
    head, chunks = peek(decoded(stored, options), HEAD)
    yield from _with_newlines(chunks) if has_cr_lines(head) else chunks


def western_as_utf8(name: bytes, line: bytes) -> bytes:
    """Recodes a line that is not UTF-8 from cp1252, which has all the letters of Latin-1."""
    if is_whole_utf8(line):
        return line
    if _NOT_WESTERN.search(line):
        raise BadRecords(
            f"{quoted(name)} is neither UTF-8 nor Latin-1 in the line {line[:80]!r}: set "
            "`encoding`, such as 'cp1251' or 'shift_jis', or save it as UTF-8"
        )
    return line.decode("cp1252").encode()


def is_whole_utf8(data: bytes, *, is_last: bool = True) -> bool:
    """Unless it `is_last`, it may end within a character."""
    try:
        codecs.utf_8_decode(data, "strict", is_last)
    except UnicodeDecodeError:
        return False
    return True


def is_utf8(data: bytes | memoryview) -> bool:
    """Whether the bytes are UTF-8, allowing for a character that is cut at either end."""
    return is_whole_utf8(bytes(data).lstrip(bytes(range(0x80, 0xC0))), is_last=False)


def is_text(sample: bytes) -> bool:
    """Whether the bytes look like text, in UTF-8 or in an 8-bit encoding such as Latin-1."""
    return b"\0" not in sample and (is_utf8(sample) or not _CONTROL.search(sample))


def is_saved_text(head: bytes) -> bool:
    """Whether a file that starts so is text, though perhaps compressed or in UTF-16."""
    if packing := innermost_packing(head):
        return packing in COMPRESSIONS
    return bool(proven_encoding(head)) or is_text(head[:TAIL])


def is_open_line(tail: bytes) -> bool:
    """Whether these last bytes of a file are text that lacks its newline."""
    return bool(tail) and not tail.endswith(b"\n") and is_text(tail)


def _encoding(head: bytes, options: TextOptions) -> str:
    """Returns the encoding to convert from, or "" if no conversion is needed.

    The file's own byte-order mark overrides the spec, whose `encoding` covers many files.
    """
    encoding = marked_encoding(head) or options.encoding
    return "" if encoding in ("utf-8", "utf-8-sig", "ascii") else encoding


def _lacks_its_mark(head: bytes, options: TextOptions) -> bool:
    return not options.encoding and bool(_UNMARKED_UTF16.match(head))


def has_cr_lines(head: bytes) -> bool:
    """Whether the file's lines end with CR alone.

    In a file that has LF too, CR is a part of a line, as in a progress bar.
    """
    return b"\n" not in head and b"\r" in head[: HEAD - 1]


def _recoded(name: bytes, chunks: Iterator[bytes], encoding: str) -> Iterator[bytes]:
    """The spec's `encoding` may be meant for other files, so one that is valid UTF-8 stays so."""
    try:
        for chunk in () if encoding.startswith(("utf", "iso2022", "hz")) else chunks:
            if chunk.isascii():
                yield chunk.decode(encoding).encode()
                continue
            head, chunks = peek(itertools.chain([chunk], chunks), size := len(chunk) + TAIL)
            encoding = "utf-8" if is_whole_utf8(head, is_last=len(head) < size) else encoding
            break
        yield from map(str.encode, codecs.iterdecode(chunks, encoding))
    except UnicodeError as error:
        raise BadRecords(
            f"{quoted(name)} is not {encoding.upper()} text ({getattr(error, 'reason', error)}): "
            "check `encoding`, and that the file is complete"
        ) from None


def _with_newlines(chunks: Iterable[bytes]) -> Iterator[bytes]:
    newlines = io.IncrementalNewlineDecoder(None, translate=True)
    for chunk in chunks:
        yield newlines.decode(chunk.decode("latin-1")).encode("latin-1")
    yield newlines.decode("", final=True).encode()
