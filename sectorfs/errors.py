"""The errors that cross the wire: an errno for programs, and a sentence for people."""

import errno
import os


class SectorError(OSError):
    """A refusal or failure that the user can be told about, as opposed to a bug."""

    errno: int

    def __init__(self, code: int, message: str = "") -> None:
        super().__init__(code, message or os.strerror(code))

    def __str__(self) -> str:
        return str(self.strerror)


class Unreachable(SectorError):
    """The peer did not answer, or is not serving. The request may be sent again."""

    def __init__(self, message: str) -> None:
        super().__init__(errno.EHOSTUNREACH, message)


class ProtocolError(SectorError):
    """The peer sent something that this version cannot read."""

    def __init__(self, message: str) -> None:
        super().__init__(errno.EPROTO, message)


class Fenced(SectorError):
    """The session, lease or claim behind a request has ended, so the request was not applied."""

    def __init__(self, message: str) -> None:
        super().__init__(errno.ENOLINK, message)


class Evicted(SectorError):
    """An admin has ended the session that a client asks to resume."""

    def __init__(self, message: str) -> None:
        super().__init__(errno.ESHUTDOWN, message)


def error_from_wire(code: int, message: str) -> SectorError:
    match code:
        case errno.EHOSTUNREACH:
            return Unreachable(message)
        case errno.EPROTO:
            return ProtocolError(message)
        case errno.ENOLINK:
            return Fenced(message)
        case errno.ESHUTDOWN:
            return Evicted(message)
    return SectorError(code, message)


def quoted(name: bytes | str) -> str:
    """A user's name or path, safe to put on one line of a message or a log."""
    return repr(os.fsdecode(name))
