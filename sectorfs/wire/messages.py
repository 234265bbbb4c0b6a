"""The base of every typed message. A request's class names the type of its reply."""

import functools
import typing
from typing import Any, Generic, TypeVar

import msgspec

Reply = TypeVar("Reply")


class Message(msgspec.Struct, frozen=True, omit_defaults=True):
    """Travels as a map, so a field with a default can be added without a new protocol version."""


class Row(msgspec.Struct, frozen=True, array_like=True):
    """Travels as an array: for values sent by the thousand. Add fields only at the end."""


class Request(Message, Generic[Reply], frozen=True):
    """Known on the wire by its class's name."""


@functools.cache
def reply_type(request: type) -> Any:
    (base,) = request.__orig_bases__  # type: ignore[attr-defined]
    (reply,) = typing.get_args(base)
    return reply
