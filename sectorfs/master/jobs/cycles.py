"""Finding jobs that would wait for each other, or start each other, for ever."""

from collections import deque
from collections.abc import Callable, Iterable

from sectorfs.errors import quoted

MOST_NAMED = 20


def cycle_through(start: bytes, successors: Callable[[bytes], Iterable[bytes]]) -> list[bytes]:
    """The jobs on a shortest way from `start` back to it, or none. `start` comes first."""
    came_from: dict[bytes, bytes] = {}
    ahead = deque([start])
    while ahead and start not in came_from:
        job = ahead.popleft()
        for successor in successors(job):
            if successor not in came_from:
                came_from[successor] = job
                ahead.append(successor)
    if start not in came_from:
        return []
    backwards = [came_from[start]]
    while backwards[-1] != start:
        backwards.append(came_from[backwards[-1]])
    return backwards[::-1]


def describe_cycle(jobs: list[bytes]) -> str:
    names = [*map(quoted, jobs[:MOST_NAMED]), *["..."] * (len(jobs) > MOST_NAMED)]
    return " -> ".join([*names, quoted(jobs[0])])
