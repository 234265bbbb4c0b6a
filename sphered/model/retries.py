"""How long a job keeps trying to read or write while slaves are down."""

import errno

from sectorfs.base.backoff import Backoff
from sectorfs.dataplane.retry import RetryPolicy, is_transient
from sectorfs.errors import SectorError
from sphered.model.errors import JobFailure


def _gave_up(what: str, tries: int, error: SectorError) -> JobFailure:
    return JobFailure(
        f"{what}: gave up after {tries} tries: {error}. See `sector status`", errno.EIO
    )


JOB_RETRIES = RetryPolicy(
    seconds=90.0,  # longer than a slave takes to restart
    least_tries=4,
    waits_for_lost_data=True,
    backoff=Backoff(0.04, 3.0, factor=2),
    applies_to=lambda error: is_transient(error) and not isinstance(error, JobFailure),
    explain=_gave_up,
)
