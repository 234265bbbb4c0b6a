"""Marking handlers, and turning their failures into errnos so that none ends pyfuse3's loop."""

import errno
import functools
import logging
from collections.abc import Awaitable, Callable, Coroutine
from typing import Any, ParamSpec, TypeVar

import pyfuse3

from sectorfs.base import metrics
from sectorfs.errors import SectorError

log = logging.getLogger(__name__)

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")

# Trouble within the cluster, which a program can make nothing of.
_INTERNAL = {errno.EIO, errno.EHOSTUNREACH, errno.EPROTO, errno.ENOLINK, errno.EKEYEXPIRED}


def errno_for(operation: str, error: Exception) -> int:
    if not isinstance(error, SectorError):
        log.error("%s met a bug", operation, exc_info=error)
        return errno.EIO
    if error.errno in _INTERNAL:
        log.warning("%s failed: %s", operation, error)
        return errno.EIO
    return error.errno


def handler(
    method: Callable[Arguments, Awaitable[Result]],
) -> Callable[Arguments, Coroutine[Any, Any, Result]]:
    """Marks a method as the pyfuse3 operation of the same name."""

    name = method.__name__

    @functools.wraps(method)
    async def guarded(*arguments: Arguments.args, **options: Arguments.kwargs) -> Result:
        metrics.requests[name] += 1
        try:
            return await method(*arguments, **options)
        except Exception as error:
            code = errno_for(name, error)
        metrics.count_error(name, code)
        raise pyfuse3.FUSEError(code)

    guarded.is_handler = True  # type: ignore[attr-defined]
    return guarded
