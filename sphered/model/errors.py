"""The error that ends a job."""

import errno

from sectorfs.errors import SectorError


class JobFailure(SectorError):
    """Trying again would not help. The message is what NAME.failed says."""

    def __init__(self, message: str, code: int = errno.EINVAL) -> None:
        super().__init__(code, message)
