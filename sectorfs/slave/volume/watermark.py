"""The file that keeps the watermark: how far the master's database had come, when last heard."""

import logging
from pathlib import Path

from xxhash import xxh3_64_digest

from sectorfs.base.config import write_atomically
from sectorfs.protocol.blocks import SUM_BYTES

log = logging.getLogger(__name__)

_BARE_BYTES = 16  # release 0.1.0 stored no checksum


def read_watermark(path: Path) -> bytes:
    """A damaged watermark counts as none, since it could make a sound database look outdated."""
    try:
        stored = path.read_bytes()
    except FileNotFoundError:
        return b""
    except OSError:
        stored = b""
    watermark = stored[:-SUM_BYTES]
    if stored[-SUM_BYTES:] == xxh3_64_digest(watermark):
        return watermark
    if len(stored) == _BARE_BYTES:
        return stored
    log.warning("%s is damaged, and will be written again", path)
    return b""


def write_watermark(path: Path, watermark: bytes) -> None:
    write_atomically(path, watermark + xxh3_64_digest(watermark), 0o600)
