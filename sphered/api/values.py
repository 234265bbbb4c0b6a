"""What a UDF returns, as bytes.

These are plain data and never a pickle: a node may be another organisation's, and reading its
answer must not run its code in the user's script.
"""

import dataclasses
import sys
from collections import Counter, deque
from collections.abc import Callable
from datetime import date, datetime, timedelta
from decimal import Decimal
from fractions import Fraction
from pathlib import PosixPath
from typing import Any, TypeGuard

import msgpack

from sphered.api.params import BadInput

# What each type is saved as, and how it is made again from that.
_FORMS: dict[type, tuple[Callable[[Any], Any], Callable[[Any], Any]]] = {
    **{kind: (list, kind) for kind in (tuple, set, frozenset, deque)},
    **{kind: (str, kind) for kind in (int, complex, Decimal, Fraction, PosixPath)},
    Counter: (dict, Counter),
    date: (str, date.fromisoformat),
    datetime: (str, datetime.fromisoformat),
    timedelta: (lambda span: span // timedelta.resolution, lambda n: n * timedelta.resolution),
}
_MAKERS = {kind.__name__: make for kind, (_, make) in _FORMS.items()}


def encode(value: object) -> bytes:
    packed: bytes = msgpack.packb(
        value, default=_tagged, strict_types=True, unicode_errors="surrogatepass"
    )
    return packed


def decode(data: bytes) -> Any:
    return msgpack.unpackb(
        data, ext_hook=_untagged, strict_map_key=False, unicode_errors="surrogatepass"
    )


def _tagged(value: Any) -> object:
    kind, numpy = type(value), sys.modules.get("numpy")
    if kind in _FORMS:
        fields = [kind.__name__, _FORMS[kind][0](value)]
    elif isinstance(value, dict):
        return dict(value)
    elif _is_record(kind):
        values = [getattr(value, name) for name in _fields_of(kind)]
        fields = ["record", kind.__module__, kind.__qualname__, values]
    elif (
        numpy
        and (kind is numpy.ndarray or numpy.generic in kind.__mro__)
        and not value.dtype.hasobject
    ):
        array = numpy.asarray(value)
        dtype = numpy.lib.format.dtype_to_descr(array.dtype)
        fields = ["array", dtype, list(array.shape), array.tobytes()]
    else:
        raise BadInput(
            f"a UDF cannot return a {kind.__qualname__}: return plain values, NumPy arrays, or "
            "named tuples and dataclasses that are defined at the top of a module"
        )
    return msgpack.ExtType(0, encode(fields))


def _untagged(_: int, data: bytes) -> Any:
    match decode(data):
        case ["array", dtype, shape, bytes(content)]:
            import numpy as np

            # frombuffer refuses a type that holds Python objects.
            flat = np.frombuffer(bytearray(content), np.lib.format.descr_to_dtype(dtype))
            return flat.reshape(shape)[()]
        case ["record", str(module), str(name), list(values)]:
            return _record(module, name, values)
        case [str(name), form] if name in _MAKERS:
            return _MAKERS[name](form)
    raise BadInput("a node has sent a result that is not plain data")


def _is_record(kind: object) -> TypeGuard[type]:
    if not isinstance(kind, type) or "." in kind.__qualname__:
        return False
    return dataclasses.is_dataclass(kind) or (issubclass(kind, tuple) and hasattr(kind, "_fields"))


def _fields_of(kind: Any) -> list[str]:
    return list(getattr(kind, "_fields", ())) or [each.name for each in dataclasses.fields(kind)]


def _record(module: str, name: str, values: list[Any]) -> object:
    """Imports nothing, and runs none of the class's own code."""
    kind = getattr(sys.modules.get(module), "__dict__", {}).get(name)
    if not _is_record(kind):
        raise BadInput(f"a UDF returned a {module}.{name}, which this program has not imported")
    if issubclass(kind, tuple):
        return tuple.__new__(kind, values)
    record: object = object.__new__(kind)
    for field, value in zip(_fields_of(kind), values, strict=True):
        object.__setattr__(record, field, value)
    return record
