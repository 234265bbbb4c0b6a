"""A daemon's log, which goes to standard error."""

import logging
import os
import sys

from sectorfs.base.config import BadConfig

LEVELS = ("debug", "info", "warning", "error")
_PRIORITIES = {logging.DEBUG: 7, logging.INFO: 6, logging.WARNING: 4, logging.ERROR: 3}


class JournalFormatter(logging.Formatter):
    """journald adds the time, and reads a priority from the start of each line."""

    def format(self, record: logging.LogRecord) -> str:
        priority = _PRIORITIES.get(record.levelno, 2)
        first, *rest = super().format(record).replace("\0", "\\0").splitlines() or [""]
        # Later lines are indented, so that no text in a message passes for an entry of its own.
        return f"\n<{priority}>  ".join([f"<{priority}>{first}", *rest])


def start_logging() -> None:
    handler = logging.StreamHandler()
    stream = os.fstat(sys.stderr.fileno())
    if os.environ.get("JOURNAL_STREAM") == f"{stream.st_dev}:{stream.st_ino}":
        handler.setFormatter(JournalFormatter("%(name)s: %(message)s"))
    else:
        handler.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(name)s: %(message)s"))
    logging.basicConfig(handlers=[handler])
    logging.captureWarnings(True)
    level = os.environ.get("SECTOR_LOG") or "info"
    if level.lower() not in LEVELS:
        raise BadConfig(f"SECTOR_LOG is {level!r}: write one of {', '.join(LEVELS)}")
    logging.getLogger().setLevel(level.upper())
