"""How a request is named, decoded and matched with its handler. No I/O happens here.

A request travels as its wire name and its fields. Every service that answers requests uses a
`Router`, whatever carries the bytes and however its handlers are called.
"""

from collections.abc import Callable, Mapping
from typing import Any, Generic, TypeVar

import msgspec

from sectorfs.errors import ProtocolError, SectorError, quoted
from sectorfs.wire.framing import unpack
from sectorfs.wire.messages import Request, wire_name

Handler = TypeVar("Handler")

_ENVELOPE = tuple[str, msgspec.Raw]


def envelope(request: Request[Any]) -> tuple[str, Request[Any]]:
    """The value that is packed to send `request`."""
    return wire_name(type(request)), request


def name_in(body: bytes) -> str:
    """The wire name of a packed request."""
    name: str = unpack(body, _ENVELOPE)[0]
    return name


def _not_answered_here(name: str) -> SectorError:
    return ProtocolError(f"{name} is not a request that is answered here")


class Router(Generic[Handler]):
    """A table from the kinds of request that a service answers to their handlers.

    `unknown` makes the error for any other request, from its quoted name.
    """

    def __init__(
        self,
        handlers: Mapping[type, Handler] | None = None,
        unknown: Callable[[str], SectorError] = _not_answered_here,
    ) -> None:
        self._table: dict[str, tuple[type, Handler]] = {}
        self._unknown = unknown
        for kind, handler in (handlers or {}).items():
            self.register(kind, handler)

    def register(self, kind: type, handler: Handler) -> None:
        name = wire_name(kind)
        if name in self._table:
            raise ValueError(f"two requests are named {name}")
        self._table[name] = (kind, handler)

    def parse(self, body: bytes) -> tuple[Request[Any], Handler]:
        """Decodes a packed request, and finds its handler."""
        name, fields = unpack(body, _ENVELOPE)
        if name not in self._table:
            raise self._unknown(quoted(name[:80]))
        kind, handler = self._table[name]
        return unpack(fields, kind), handler
