"""Reliable byte streams over UDP, by libsrt. They carry no encryption of their own."""

from sectorfs.wire.srt.endpoint import Endpoint
from sectorfs.wire.srt.library import is_available
from sectorfs.wire.srt.stream import SrtStream

__all__ = ["Endpoint", "SrtStream", "is_available"]
