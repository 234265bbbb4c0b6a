"""Fetching the stored bytes of a task's inputs into its inbox."""

import threading
from collections.abc import Iterator
from pathlib import Path

from sphered.model.protocol import InputSource
from sphered.records.stored import FIRST_READ
from sphered.records.text import HEAD
from sphered.runner.objects import Objects
from sphered.runner.task_io import WINDOW, TaskIO

MOST_SORT_MEMORY = 256 << 20


class InputContext:
    """What the inputs of one task share."""

    def __init__(self, io: TaskIO, objects: Objects, scratch: Path, memory: int) -> None:
        self.io = io
        self.objects = objects
        self.scratch = scratch
        self.sort_memory = min(memory // 4 or MOST_SORT_MEMORY, MOST_SORT_MEMORY)
        self.window_lock = threading.RLock()
        self._taken = WINDOW

    def has_room(self, length: int) -> bool:
        return self._taken + length <= len(self.io.inbox)

    def allot(self, length: int) -> int | None:
        """An offset in the inbox, if there is room."""
        with self.window_lock:
            offset = self._taken
            if not self.has_room(length):
                return None
            self._taken += length + -length % 64
            return offset


class StoredSource:
    """Reads ranges of one input's stored bytes, by way of the inbox."""

    def __init__(self, context: InputContext, source: InputSource) -> None:
        self.name = source.name
        self.size = source.size
        self._id = source.id
        self._context = context
        self._held = memoryview(b"")  # its first bytes, so that they are fetched only once
        self.place: int | None = None  # in the inbox, if all of it is there

    def head(self) -> bytes:
        if not self._held:
            self._held = memoryview(self.read(0, min(self.size, FIRST_READ + HEAD)))
        return bytes(self._held[:HEAD])

    def load(self) -> None:
        """Fetches all of it at once, if there is room for that and a newline."""
        if self.size and (place := self._context.allot(self.size + 1)) is not None:
            self.fetch(0, self.size, place)
            self._held, self.place = self._context.io.inbox[place : place + self.size], place

    def fetch(self, start: int, end: int, place: int) -> None:
        if end <= len(self._held):
            self._context.io.inbox[place : place + end - start] = self._held[start:end]
        elif start < end:
            self._context.io.fetch(self._id, start, end, place)

    def windows(self, start: int, end: int) -> Iterator[memoryview]:
        """Yields the range in pieces, each of which is valid only until any input is read again."""
        for position in range(start, end, WINDOW):
            length = min(WINDOW, end - position)
            self.fetch(position, position + length, 0)
            yield self._context.io.inbox[:length]

    def read(self, start: int, end: int) -> bytes:
        if end <= len(self._held):
            return bytes(self._held[start:end])
        with self._context.window_lock:
            return b"".join(map(bytes, self.windows(start, end)))
