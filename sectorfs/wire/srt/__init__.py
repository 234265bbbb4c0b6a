"""Reliable byte streams over UDP, by libsrt in file mode. They carry no encryption of their own."""

from sectorfs.wire.srt.library import is_available
from sectorfs.wire.srt.stream import Endpoint, SrtListener, SrtStream

__all__ = ["Endpoint", "SrtListener", "SrtStream", "is_available"]
