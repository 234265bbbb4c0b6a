"""Running many calls at once, and sharing a value that is costly to make."""

from collections import defaultdict
from collections.abc import Awaitable, Callable, Sequence
from typing import Generic, TypeVar

import trio

from sectorfs.base.tasks import open_tasks

Item = TypeVar("Item")
Value = TypeVar("Value")

CALLS_AT_ONCE = 32  # enough to share the master's group commits and hide its distance


async def map_at_once(
    work: Callable[[Item], Awaitable[Value]], items: Sequence[Item], limit: int = CALLS_AT_ONCE
) -> list[Value]:
    """The results in the items' order. The first failure cancels the rest."""
    if len(items) == 1:
        return [await work(items[0])]
    results: dict[int, Value] = {}
    remaining = enumerate(items)

    async def take_turns() -> None:
        for number, item in remaining:
            results[number] = await work(item)

    async with open_tasks() as nursery:
        for started in range(1, min(limit, len(items)) + 1):
            nursery.start_soon(take_turns)
            if not started % CALLS_AT_ONCE:  # or their first steps would keep heartbeats waiting
                await trio.lowlevel.checkpoint()
    return [results[number] for number in range(len(items))]


class Once(Generic[Value]):
    """Values made on first use. If the maker fails or is cancelled, the next caller tries."""

    def __init__(self) -> None:
        self._values: dict[str, Value] = {}
        self._locks: defaultdict[str, trio.Lock] = defaultdict(trio.Lock)

    async def get(self, key: str, make: Callable[[], Awaitable[Value]]) -> Value:
        if key not in self._values:
            async with self._locks[key]:
                if key not in self._values:
                    self._values[key] = await make()
            self._locks.pop(key, None)
        return self._values[key]
