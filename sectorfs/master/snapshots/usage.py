"""How much space each snapshot alone holds, which is what dropping it would give back."""

from collections import Counter
from collections.abc import Iterable, Iterator

from sectorfs.master.meta.history.versions import Snapshot
from sectorfs.master.meta.store.store import Store
from sectorfs.master.meta.tree import Tree
from sectorfs.master.replicas.catalog import PAGE, Catalog

_KEPT = "SELECT kept_as FROM old_versions WHERE keeper = ? AND kept_as > ? ORDER BY kept_as LIMIT ?"
_USES = "SELECT ino, extent_offset, extent_offset + length FROM slices WHERE extent = ?"


def count_held_alone(
    store: Store, tree: Tree, catalog: Catalog, snapshot: Snapshot, totals: Counter[int]
) -> Iterator[None]:
    """Adds the bytes to `totals`, under the snapshot's generation. The tree may be in use."""
    history, after = tree.history, 0
    own: set[int] = set()
    while versions := store.column(_KEPT, snapshot.generation, after, PAGE):
        after = versions[-1]
        for kept_as in versions:
            kept = tree.find(kept_as)
            if kept and kept.allocated and history.showing(kept) == history.at(snapshot.generation):
                own.add(kept_as)
            yield
    counted: set[bytes] = set()
    for kept_as in own:
        for page in catalog.pages_of(kept_as):
            for extent in set(page) - counted:
                counted.add(extent)
                uses = store.rows(_USES, extent)
                everyone = _covered(use[1:] for use in uses)
                others = _covered(use[1:] for use in uses if use[0] not in own)
                totals[snapshot.generation] += everyone - others
                yield
        yield


def _covered(ranges: Iterable[tuple[int, ...]]) -> int:
    """How many bytes lie in at least one of the ranges."""
    total = reached = 0
    for start, end in sorted(ranges):
        total += max(0, end - max(start, reached))
        reached = max(reached, end)
    return total
