"""The base classes of every typed message.

Some messages are also stored, so their names and fields are data. To rename a request's class,
state the old name in its body, as `WIRE_NAME = "OldName"`. To rename a field, keep the old name
with `msgspec.field(name="old_name")`. tests/protocol/test_stored_names.py checks both.
"""

import functools
import typing
from typing import Any, Generic, TypeVar

import msgspec

Reply = TypeVar("Reply")


class Message(msgspec.Struct, frozen=True, omit_defaults=True):
    """Travels as a map, so a field with a default can be added without a new protocol version."""


class Row(msgspec.Struct, frozen=True, array_like=True):
    """Travels as an array, which suits values sent by the thousand. Add fields only at the end."""


class Request(Message, Generic[Reply], frozen=True):
    """A message that gets an answer. `class Read(Request[bytes])` is answered with bytes."""


@functools.cache
def wire_name(request: type) -> str:
    """The name of a kind of request on the wire, in metrics, in the audit log and in replay keys.

    It is the class's own `WIRE_NAME`, which is not inherited, or else the name of the class.
    """
    name: str = vars(request).get("WIRE_NAME", request.__name__)
    return name


@functools.cache
def reply_type(request: type) -> Any:
    (base,) = request.__orig_bases__  # type: ignore[attr-defined]
    (reply,) = typing.get_args(base)
    return reply
