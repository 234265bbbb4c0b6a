"""UDFs that take a record, a group of records or a file, in place of a segment."""

import functools
import inspect
import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from sphered.udf.output import Output
from sphered.udf.segment import Segment

Function = Callable[..., Any]


def per_record(function: Function) -> Function:
    """Calls `function(record, out, **params)` for each record."""
    return _for_each(iter, function)


def per_group(size: int) -> Callable[[Function], Function]:
    """Calls `function(records, out, **params)` with up to `size` records at a time."""
    if size < 1:
        raise ValueError(f"a group cannot have {size} records")

    def groups(segment: Segment) -> Iterator[list[bytes]]:
        records = iter(segment)
        return iter(lambda: list(itertools.islice(records, size)), [])

    return functools.partial(_for_each, groups)


def per_file(function: Function) -> Function:
    """Calls `function(path, out, **params)` with each input as a local file."""
    return _for_each(lambda segment: (file.path for file in segment.files), function)


def write_what_is_given(given: object, out: Output) -> None:
    """A UDF may return a record or a buffer, or return or yield records, as well as write them."""
    if given is None:
        return
    if inspect.iscoroutine(given) or inspect.isasyncgen(given):
        raise TypeError("a UDF cannot be `async`: call asyncio.run or trio.run inside a plain one")
    if isinstance(given, list | tuple | Iterator | Segment):
        for record in given:
            out.write(record)
    elif isinstance(given, bytes | str | bytearray) or _is_array(given):
        out.write(given)
    else:
        raise TypeError(
            f"the UDF returned {type(given).__name__}, which cannot be output: "
            "return bytes, text or records, or use out.write and return nothing"
        )


def _is_array(given: object) -> bool:
    """A NumPy number is a buffer too, but has no strides."""
    strides: tuple[int, ...] = getattr(given, "strides", ())
    return bool(strides)


def _for_each(elements: Callable[[Segment], Iterable[object]], function: Function) -> Function:
    @functools.wraps(function)
    def udf(segment: Segment, out: Output, /, **params: Any) -> None:
        for element in elements(segment):
            write_what_is_given(function(element, out, **params), out)

    return udf
