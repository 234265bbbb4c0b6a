"""Statements for several rows at once, which cost far less than one for each."""

from collections.abc import Iterator, Sequence
from itertools import chain
from typing import TypeVar

from sectorfs.master.meta.store.database import Row
from sectorfs.master.meta.store.store import Store

SET_SIZE = 32  # each size makes a statement of its own, and the database caches only so many

Item = TypeVar("Item")


def in_sets(items: Sequence[Item]) -> Iterator[Sequence[Item]]:
    return (items[first : first + SET_SIZE] for first in range(0, len(items), SET_SIZE))


def marks(count: int) -> str:
    """The placeholders for a list of values, in brackets."""
    return f"({'?, ' * (count - 1)}?)"


def insert_rows(store: Store, table: str, rows: Sequence[Row]) -> None:
    values = ", ".join([marks(len(rows[0]))] * len(rows))
    store.write(f"INSERT INTO {table} VALUES {values}", *chain.from_iterable(rows))
