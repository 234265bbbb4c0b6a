"""The file that keeps the watermark: how far the master's database had come, when last heard."""

import logging
from pathlib import Path

from sectorfs.base.atomic import write_atomically
from sectorfs.protocol.blocks import append_checksum, strip_checksum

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
    if (watermark := strip_checksum(stored)) is not None:
        return watermark
    if len(stored) == _BARE_BYTES:
        return stored
    log.warning("%s is damaged, and will be written again", path)
    return b""


def write_watermark(path: Path, watermark: bytes) -> None:
    write_atomically(path, append_checksum(watermark), 0o600)
