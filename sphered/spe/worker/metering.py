"""What one task costs, as far as its own process can tell. The host adds what it sees."""

import mmap
import resource


class TaskMeter:
    """Measures from its making on. A child counts once it has been waited for."""

    def __init__(self) -> None:
        self._before = _usage()

    def read(self) -> tuple[float, int]:
        """CPU seconds, and bytes of memory that the task is known to have reached."""
        (own_before, children_before), (own, children) = self._before, _usage()
        seconds = _cpu(own) - _cpu(own_before) + _cpu(children) - _cpu(children_before)
        # This peak is the largest of any child so far, and a child starts with its parent's.
        is_of_task = children.ru_maxrss > max(children_before.ru_maxrss, own.ru_maxrss)
        return seconds, max(_private_memory(), children.ru_maxrss << 10 if is_of_task else 0)


def _usage() -> tuple[resource.struct_rusage, resource.struct_rusage]:
    return resource.getrusage(resource.RUSAGE_SELF), resource.getrusage(resource.RUSAGE_CHILDREN)


def _cpu(usage: resource.struct_rusage) -> float:
    return usage.ru_utime + usage.ru_stime


def _private_memory() -> int:
    with open("/proc/self/statm", "rb", buffering=0) as file:
        _, resident, shared, *_ = map(int, file.read(256).split())
    return (resident - shared) * mmap.PAGESIZE
