"""What a workload is."""

import contextlib
import errno
import itertools

# The cluster is out of reach, or the mount has died. The call may or may not have taken effect.
UNKNOWN_OUTCOME = (errno.EIO, errno.ENOTCONN)


@contextlib.contextmanager
def may_fail():
    try:
        yield
    except OSError as error:
        if error.errno not in UNKNOWN_OUTCOME:
            raise


class Workload:
    """Works in a folder of its own, and raises Broken when it sees a promise fail."""

    def __init__(self, world, folder):
        self.folder = folder
        self.chance = world.chance
        self.mounts = world.cluster.mounts
        self.program = world.cluster.program
        self.moment = world.trace.moment
        self._counts = world.trace.counts
        self._numbers = itertools.count(1)

    def actors(self):
        """Pairs of an async function and a mean pause. Each is called again and again while the
        faults last, and may fail with an unknown outcome."""
        raise NotImplementedError

    async def verify(self):
        """Checks what is left once the cluster has recovered. No call may fail now."""
        raise NotImplementedError

    def number(self):
        return next(self._numbers)

    def checked(self, what):
        """Counts a check, so that a run shows that its checks had something to look at."""
        self._counts[f"checked {what}"] += 1
