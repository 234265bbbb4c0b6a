"""Which calls must still hear that changes in the log were lost."""

from collections.abc import Iterable

import trio
from cachetools import LRUCache, TTLCache

from sectorfs.errors import SectorError

REMEMBERED = 1 << 17  # inodes
REFUSAL_SECONDS = 600.0  # after a loss, in which a program may still count on what was lost


class LossReports:
    """Raises a loss once at an `fsync`, and once at the next change of each inode around it."""

    def __init__(self) -> None:
        self.may_refuse = False  # so that a mount that has lost nothing need not ask
        self._unreported: SectorError | None = None  # a loss that no fsync has reported
        self._by_ino: LRUCache[int, SectorError] = LRUCache(REMEMBERED)  # likewise
        self._refusals = TTLCache[int, SectorError](REMEMBERED, REFUSAL_SECONDS, trio.current_time)

    def note_changed(self, ino: int, error: SectorError) -> None:
        self._by_ino[ino] = error

    def note_returned(self, around: Iterable[int], error: SectorError) -> None:
        """The calls that made the lost changes have already returned."""
        self._unreported, self.may_refuse = error, True
        self._refusals.update(dict.fromkeys(around, error))

    def check_sync(self, ino: int) -> None:
        error = self._by_ino.pop(ino, None) or self._unreported
        self._unreported = None
        if error:
            raise error.with_traceback(None)

    def check_change(self, *inos: int) -> None:
        """A program whose calls have returned must not build on them once they are lost."""
        for ino in inos:
            if error := self._refusals.pop(ino, None):
                raise error.with_traceback(None)
