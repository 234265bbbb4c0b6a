"""One bound on the memory that all open files use for buffered writes and read-ahead."""

import trio


class MemoryBudget:
    """Counts the bytes in use, and makes writers wait while the limit is reached."""

    def __init__(self, limit: int) -> None:
        self.used = 0
        self._limit = limit
        self._freed = trio.lowlevel.ParkingLot()

    async def reserve(self, size: int) -> None:
        """Waits until there is room. One request may exceed the limit if it is the only one."""
        while self.used and self.used + size > self._limit:
            await self._freed.park()
        self.used += size

    def reserve_if_plentiful(self, size: int) -> bool:
        """Reserves without waiting, if that leaves half of the budget free for writers."""
        if self.used + size > self._limit // 2:
            return False
        self.used += size
        return True

    def charge(self, size: int) -> None:
        """Counts bytes that are in memory already, even if that exceeds the budget."""
        self.used += size

    def release(self, size: int) -> None:
        self.used -= size
        if self._freed:
            self._freed.unpark_all()
