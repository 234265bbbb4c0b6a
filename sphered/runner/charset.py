"""Running a command in the locale that suits its input.

In a UTF-8 locale, a byte of Latin-1 is no character: `.` does not match it, and grep leaves out
its line. So text that is not UTF-8 is run in the C locale, where each byte is one.
"""

import functools
import os
import re
import shlex
import shutil
from collections.abc import Iterable, Iterator
from types import SimpleNamespace
from typing import IO

from sectorfs.errors import quoted
from sphered.model.protocol import Command
from sphered.records.formats import BadRecords
from sphered.records.stored import LARGEST_READ, peek
from sphered.records.text import is_text, is_utf8
from sphered.runner.folders import TaskFolders
from sphered.runner.inputs import Content, Writable

# A pattern that may stand for any character, and so passes over a byte that is none.
_WILDCARD = re.compile(r"(?:grep|\bsed)\b.*(?:\.|\[\^|\\[SW])")


class Charset:
    """The first bytes of an input that are not ASCII show whether it is UTF-8."""

    def __init__(self, command: Command, content: Content) -> None:
        self._command = command.text
        self._content = content
        self._is_known = bool(content.given.options.encoding)
        self._is_eight_bit = False

    def watching(self, file: IO[bytes]) -> Writable:
        return SimpleNamespace(write=functools.partial(self._write, file))

    def previewed(self, chunks: Iterable[bytes]) -> Iterator[bytes]:
        """Judges the encoding by the first chunks, and returns all the chunks.

        This is for input through a pipe, whose program must start before the rest is seen.
        """
        head, chunks = peek(chunks, LARGEST_READ)
        self._look_at(memoryview(head))
        return chunks if self._is_known else self._watched(chunks)

    def variables(self, folders: TaskFolders) -> dict[str, str]:
        variables = {"PATH": _path_with_text_grep(os.environ["PATH"], folders)}
        if self._is_eight_bit and self._content.format.is_text and not self._command.isascii():
            raise self._refusal()
        return variables | {"LANG": "C"} if self._is_eight_bit else variables

    def _watched(self, chunks: Iterator[bytes]) -> Iterator[bytes]:
        """Passes the chunks on, and raises if 8-bit text turns up that the command would misread.

        The command has started by then, so it is too late to change its locale.
        """
        is_at_risk = not self._command.isascii() or _WILDCARD.search(self._command)
        for chunk in chunks:
            if is_at_risk:
                self._look_at(memoryview(chunk))
                if self._is_eight_bit:
                    raise self._refusal()
            yield chunk

    def _refusal(self) -> BadRecords:
        return BadRecords(
            f"{quoted(self._content.stored.name)} is not UTF-8, so the command's patterns would "
            "miss some of it: set `encoding`, such as 'cp1252', or 'utf-8' to leave it as it is"
        )

    def _write(self, file: IO[bytes], data: bytes | memoryview) -> None:
        view = memoryview(data)
        for start in range(0, 0 if self._is_known else len(view), LARGEST_READ):
            self._look_at(view[start : start + LARGEST_READ])
        file.write(view)

    def _look_at(self, data: memoryview) -> None:
        if not self._is_known and not (sample := bytes(data)).isascii():
            self._is_known = True
            self._is_eight_bit = not is_utf8(sample) and (
                self._content.format.is_text or is_text(sample)
            )


@functools.lru_cache(maxsize=4)
def _around_grep(path: str) -> tuple[list[str], list[str]]:
    """The folders of PATH before the first that has grep, and the others."""
    folders = path.split(":")
    at = next((at for at, each in enumerate(folders) if shutil.which("grep", path=each)), 0)
    return folders[:at], folders[at:]


def _path_with_text_grep(path: str, folders: TaskFolders) -> str:
    """Returns a PATH in which `grep` runs with --text.

    Otherwise one stray byte, as a crash leaves in a log, makes grep drop lines and still succeed.
    """
    wrapper = folders.scratch / ".bin" / "grep"
    if not wrapper.exists() and (grep := shutil.which("grep")):
        wrapper.parent.mkdir(exist_ok=True)
        wrapper.write_text(f'#!/bin/sh\nexec {shlex.quote(grep)} --text "$@"\n')
        wrapper.chmod(0o755)
    before, others = _around_grep(path)
    return ":".join([*before, str(wrapper.parent), *others])
