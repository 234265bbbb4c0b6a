"""Waiting for state that synchronous code changes."""

import time
from collections.abc import Hashable

import trio

WATCH_SECONDS = 10.0


class KeyedEvents:
    """Lets tasks wait on a subject, such as an inode, until another task fires it."""

    def __init__(self) -> None:
        self._events: dict[Hashable, trio.Event] = {}

    async def wait(self, subject: Hashable) -> None:
        await self._events.setdefault(subject, trio.Event()).wait()

    def fire(self, subject: Hashable) -> None:
        if (event := self._events.pop(subject, None)) is not None:
            event.set()


class WatchedVersion:
    """The version of a list, for long polls: a client waits until it differs from its own."""

    def __init__(self) -> None:
        self.version = time.time_ns()  # so that no master repeats an earlier one's versions
        self._changed = trio.Event()

    def advance(self) -> None:
        self.version += 1
        self._changed.set()
        self._changed = trio.Event()

    async def wait_past(self, version: int) -> None:
        if version == self.version:
            with trio.move_on_after(WATCH_SECONDS):
                await self._changed.wait()
