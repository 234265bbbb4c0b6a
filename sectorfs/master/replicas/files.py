"""What users see of their files' copies: attributes, `.replicas` and the lists in `.cluster`."""

import itertools
from collections import Counter
from collections.abc import Callable, Iterable, Iterator

from sectorfs.master.meta.history.numbers import FIRST_SNAPSHOT_INO
from sectorfs.master.replicas.catalog import PAGE, Cohort
from sectorfs.master.replicas.pacing import run_in_turns
from sectorfs.master.replicas.placement import health
from sectorfs.master.replicas.state import ReplicaState
from sectorfs.protocol.cluster import Health, Replica, TroubledFile, TroubledFiles
from sectorfs.protocol.extents import EXTENT_ID_BYTES

_SEVERITY = list(Health)
LISTED_BYTES = 256 << 10


def worst(states: Iterable[Health]) -> Health:
    return max(states, key=_SEVERITY.index, default=Health.HEALTHY)


def replicas_of(state: ReplicaState, ino: int) -> list[Replica]:
    shares = state.catalog.shares_of(state.tree.stored(ino))
    held: Counter[int] = Counter()
    for cohort, size in shares.items():
        held.update(dict.fromkeys(cohort.holders, size))
    total = sum(shares.values())
    live = [slave for slave in state.registry.among(held) if slave.up]
    live.sort(key=lambda slave: (len(slave.name), slave.name))
    return [Replica(slave.info, max(1, 100 * held[slave.id] // total)) for slave in live]


def file_health(state: ReplicaState, ino: int) -> Health:
    """Judges by this file's own policy, whatever other files want of the same extents."""
    inode = state.tree.find(ino)
    if not inode or not inode.is_file or inode.scratch:
        return Health.HEALTHY
    policy = state.policies.of(ino)
    shares = state.catalog.shares_of(state.tree.stored(ino))
    cohorts = (Cohort(cohort.holders, policy) for cohort in shares)
    return worst(health(cohort, state.registry) for cohort in cohorts)


async def folder_health(state: ReplicaState, folder: int) -> Health:
    """The worst health of any file below the folder.

    It searches down from the folder and up from the unhealthy extents in turn. Either search alone
    gives the answer, so the shorter one sets the cost.
    """
    found = Health.HEALTHY

    def look_at(ino: int) -> None:
        nonlocal found
        found = worst([found, file_health(state, ino)])

    def from_folder() -> Iterator[None]:
        for ino in state.policies.files_below(folder):
            look_at(ino)
            if found is Health.LOST:
                return
            yield

    def from_extents() -> Iterator[None]:
        # The extents do not yet show what their files want, and they name no file in a snapshot.
        while state.policies.is_walking() or folder >= FIRST_SNAPSHOT_INO:
            yield
        for level in reversed(_SEVERITY[1:]):
            for _, ino in _files_in(state, level):
                if _SEVERITY.index(found) >= _SEVERITY.index(level):
                    return
                links = state.tree.names(ino, PAGE) if ino and state.tree.path(ino) else ()
                if any(state.tree.is_below(parent, folder) for parent, _ in links):
                    look_at(ino)
                yield

    await run_in_turns(zip(from_folder(), from_extents(), strict=False))
    return found


async def list_troubled(
    state: ReplicaState, level: Health, cursor: bytes, may_see: Callable[[int], bool]
) -> TroubledFiles:
    listed: list[TroubledFile] = []
    stopped_at = b""

    def search() -> Iterator[None]:
        nonlocal stopped_at
        seen: set[int] = set()
        size = 0
        for place, group in itertools.groupby(_files_in(state, level, cursor), lambda hit: hit[0]):
            for _, ino in group:
                is_new = ino and ino not in seen
                seen.add(ino)
                path = state.tree.path(ino) if is_new and file_health(state, ino) is level else None
                if path and may_see(ino):
                    listed.append(TroubledFile(state.tree.visible(ino), path[1:]))
                    size += len(path) + 16
                yield
            if place and (size > LISTED_BYTES or len(seen) > 16 * PAGE):
                stopped_at = place
                return

    await run_in_turns(search())
    return TroubledFiles(listed, stopped_at)


def sample_paths(state: ReplicaState, cohorts: Iterable[Cohort], most: int = 10) -> list[bytes]:
    """The paths of a few files with data in these cohorts."""
    extents = (extent for cohort in cohorts for extent in state.catalog.page(cohort))
    paths: dict[bytes, None] = {}
    for extent in itertools.islice(extents, 4 * PAGE):
        files = state.catalog.files_of(extent.id, most)
        paths.update(dict.fromkeys(filter(None, map(state.tree.path, files))))
        if len(paths) >= most:
            break
    return sorted(paths)[:most]


def _files_in(
    state: ReplicaState, level: Health, cursor: bytes = b""
) -> Iterator[tuple[bytes, int]]:
    """Files with an extent in that state, each with a cursor that goes on from that extent.

    It yields (b"", 0) in between, so that the caller can pause.
    """
    after, first_key = cursor[:EXTENT_ID_BYTES], cursor[EXTENT_ID_BYTES:]
    unhealthy = {}
    for cohort in list(state.catalog.counts):
        if health(cohort, state.registry) is level:
            unhealthy[cohort.key.encode()] = cohort
        yield b"", 0
    for key in sorted(key for key in unhealthy if key >= first_key):
        for page in state.catalog.pages(unhealthy[key], after if key == first_key else b""):
            for extent in page:
                yield from ((extent.id + key, ino) for ino in state.catalog.files_of(extent.id))
