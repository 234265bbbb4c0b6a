"""Gathering handlers into pyfuse3's operations, so that no failure reaches its main loop."""

import errno
import functools
import inspect
import logging
from collections.abc import Awaitable, Callable, Coroutine
from typing import Any, ParamSpec, TypeVar

import pyfuse3

from sectorfs.base import metrics
from sectorfs.errors import SectorError
from sectorfs.mount.ops.stand_ins import STAND_IN_INOS, StandIns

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


def gather(stand_ins: StandIns, *parts: object) -> pyfuse3.Operations:
    operations = pyfuse3.Operations()
    operations.supports_dot_lookup = False
    for part in parts:
        for name, method in inspect.getmembers(part, lambda each: hasattr(each, "is_handler")):
            names_an_inode = "context" in inspect.signature(method).parameters and name != "statfs"
            setattr(
                operations, name, _unless_stand_in(stand_ins, method) if names_an_inode else method
            )
    return operations


def _unless_stand_in(
    stand_ins: StandIns, method: Callable[..., Awaitable[Result]]
) -> Callable[..., Awaitable[Result]]:
    """For a handler whose first argument is an inode, and whose last is the request's context."""

    def choose(ino: int, *arguments: Any) -> Awaitable[Result]:
        if ino in STAND_IN_INOS:
            return stand_ins.refuse(ino, arguments[-1].pid)
        return method(ino, *arguments)

    return choose
