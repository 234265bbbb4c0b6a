"""Calling a UDF in a shared library. The structures mirror udf/sphere.h."""

import ctypes
import json
import os
from ctypes import POINTER, c_char_p, c_int, c_int64, c_size_t, c_void_p
from pathlib import Path
from typing import Any

import numpy as np

from sphered.runner.task_io import Failed
from sphered.udf import Output, Segment

HELD_IN_C = 8 << 20

_Flush = ctypes.CFUNCTYPE(c_int)
_libc = ctypes.CDLL(None)


class _CSegment(ctypes.Structure):
    _fields_ = (
        ("name", c_char_p),
        ("number", c_int64),
        ("data", c_void_p),
        ("count", c_int64),
        ("offsets", c_void_p),
        ("params", POINTER(c_char_p)),
    )


class _CBuffer(ctypes.Structure):
    _fields_ = (("start", c_void_p), ("length", c_size_t), ("capacity", c_size_t))

    def take(self) -> bytes:
        content = ctypes.string_at(self.start, self.length)
        _libc.free(c_void_p(self.start))
        ctypes.memset(ctypes.byref(self), 0, ctypes.sizeof(self))
        return content


class _COutput(ctypes.Structure):
    _fields_ = (
        ("buckets", c_int64),
        ("room", c_int64),
        ("lanes", POINTER(_CBuffer)),
        ("flush", _Flush),
        ("error", c_char_p),
    )


class NativeUdf:
    """A function in a shared library, callable as a Python UDF is."""

    def __init__(self, path: Path, name: str) -> None:
        self._name = f"{path.name}:{name}"
        try:
            self._function = ctypes.CDLL(str(path))[name]
        except OSError as error:
            raise Failed(
                f"{path.name} cannot be loaded: {str(error).removeprefix(f'{path}: ')}. "
                f"Build it with -shared -fPIC for {os.uname().machine}"
            ) from None
        except AttributeError:
            raise Failed(f"{path.name} has no function {name!r}: use SPHERE_UDF({name})") from None

    def __call__(self, segment: Segment, out: Output, /, **params: Any) -> None:
        data, offsets = np.frombuffer(segment.data, np.uint8), segment.offsets
        texts = [_text(part) for pair in params.items() for part in pair]
        given = _CSegment(
            os.fsencode(segment.name),
            segment.number,
            data.ctypes.data,
            len(offsets) - 1,
            offsets.ctypes.data,
            (c_char_p * (len(texts) + 1))(*texts),
        )
        lanes = (_CBuffer * (2 * (out.buckets or 1)))()
        errors: list[Exception] = []

        def flush() -> int:
            # An exception cannot pass through C, so it is raised once the UDF has returned.
            try:
                for bucket in range(out.buckets or 1):
                    if lanes[2 * bucket + 1].length:
                        records, lengths = lanes[2 * bucket].take(), lanes[2 * bucket + 1].take()
                        sizes = np.frombuffer(lengths, np.int64)
                        out.write_records(records, sizes, bucket if out.buckets else None)
            except Exception as error:
                errors.append(error)
            output.room = HELD_IN_C
            return len(errors)

        output = _COutput(out.buckets, HELD_IN_C, lanes, _Flush(flush))
        status = self._function(ctypes.byref(given), ctypes.byref(output))
        _libc.fflush(None)
        if flush():
            raise errors[0]
        if output.error:
            raise Failed(f"{self._name} failed: {output.error.decode(errors='replace')}")
        if status:
            raise Failed(f"{self._name} returned {status}")


def _text(value: object) -> bytes:
    if isinstance(value, bytes):
        return value
    return (value if isinstance(value, str) else json.dumps(value)).encode()
