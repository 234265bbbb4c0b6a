"""What an SPE host does when a slave fails it: it asks sphered again, a few times."""

import errno
from typing import Protocol

from sectorfs.base.backoff import Backoff
from sectorfs.dataplane.retry import RetryPolicy
from sectorfs.errors import SectorError
from sectorfs.wire.messages import Reply, Request
from sphered.model.protocol import Trouble

# An SPE gives up soon, because its job can do more: wait, run it elsewhere, or compute data again.
RETRIES = RetryPolicy(least_tries=3, immediate_first_retry=True, backoff=Backoff(0.1))


class SpheredConnection(Protocol):
    async def call(self, request: Request[Reply]) -> Reply: ...


def trouble_from(error: SectorError | None) -> Trouble:
    if error is None:
        return Trouble.NONE
    return Trouble.EXPIRED if error.errno == errno.EKEYEXPIRED else Trouble.FAILED
