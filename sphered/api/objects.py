"""Python objects as a stage's output, for the next stage of the same job to read."""

import pickle
import struct
from collections.abc import Iterator
from typing import Any

from sphered.udf import Output

_LENGTH = struct.Struct("<Q")


def write_object(out: Output, value: object, bucket: int | None = None) -> None:
    pickled = pickle.dumps(value, pickle.HIGHEST_PROTOCOL)
    out.write(memoryview(_LENGTH.pack(len(pickled)) + pickled), bucket)


def objects_in(data: memoryview) -> Iterator[Any]:
    """What `write_object` wrote to a part or bucket, one at a time."""
    while data:
        end = _LENGTH.size + _LENGTH.unpack_from(data)[0]
        yield pickle.loads(data[_LENGTH.size : end])
        data = data[end:]
