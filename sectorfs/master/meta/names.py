"""A cache of whole folders' names, which spares a change the queries that check it."""

from collections.abc import Iterable

from sectorfs.master.meta.store.store import Store

MOST_NAMES = 1 << 16


class NameCache:
    """Has all of a folder's names or none, so it also knows which are free."""

    def __init__(self, store: Store) -> None:
        self.folders: dict[int, dict[bytes, int]] = {}  # each name with its inode's number
        self._store = store
        self._added = 0  # since it was last emptied

    def fill(self, folder: int, names: Iterable[tuple[bytes, int]]) -> None:
        self.folders[folder] = {}
        self.add(folder, names)

    def add(self, folder: int, names: Iterable[tuple[bytes, int]]) -> None:
        if (known := self._to_change(folder)) is not None:
            before = len(known)
            known.update(names)
            self._added += len(known) - before + 1
            if self._added > MOST_NAMES:
                self._clear()

    def remove(self, folder: int, names: Iterable[bytes]) -> None:
        if (known := self._to_change(folder)) is not None:
            for name in names:
                known.pop(name, None)

    def rename(self, folder: int, name: bytes, new_name: bytes) -> None:
        if (known := self._to_change(folder)) is not None:
            known[new_name] = known.pop(name)

    def _to_change(self, folder: int) -> dict[bytes, int] | None:
        if (known := self.folders.get(folder)) is not None:
            self._store.on_rollback(lambda: self.folders.pop(folder, None))
        return known

    def _clear(self) -> None:
        self.folders.clear()
        self._added = 0
