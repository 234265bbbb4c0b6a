"""One bound on the memory that all open files use for buffered writes and read-ahead."""

import trio


class Budget:
    def __init__(self, limit: int) -> None:
        self.used = 0
        self._limit = limit
        self._freed = trio.lowlevel.ParkingLot()

    async def take(self, size: int) -> None:
        while self.used and self.used + size > self._limit:
            await self._freed.park()
        self.used += size

    def take_spare(self, size: int) -> bool:
        """For read-ahead, which never waits, and leaves half of the budget to writers."""
        if self.used + size > self._limit // 2:
            return False
        self.used += size
        return True

    def give_back(self, size: int) -> None:
        self.used -= size
        self._freed.unpark_all()
