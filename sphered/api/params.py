"""Checks a spec's [params] against the signature of the driver that gets them."""

import difflib
import errno
import inspect
from collections.abc import Callable, Mapping
from typing import Any

import msgspec

from sectorfs.errors import SectorError


class BadInput(SectorError):
    """A mistake in a job's parameters or data. The user sees the message, and no traceback."""

    def __init__(self, message: str) -> None:
        super().__init__(errno.EINVAL, message)


def checked_params(driver: Callable[..., object], given: Mapping[str, Any]) -> dict[str, Any]:
    """`given`, each value as the type that its parameter is annotated with."""
    _job, *parameters = inspect.signature(driver).parameters.values()
    named = {p.name: p for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)}
    takes_any = any(p.kind is p.VAR_KEYWORD for p in parameters)
    params = {}
    for written, value in given.items():
        name = written if written in named else written.lower().replace("-", "_")
        if name in params:
            raise BadInput(f"[params] gives {name!r} twice")
        if name in named:
            params[name] = _converted(name, value, named[name].annotation)
        elif takes_any:
            params[written] = value
        else:
            near = difflib.get_close_matches(name, named, n=1)
            fix = f"did you mean {near[0]!r}?" if near else f"it takes {', '.join(named) or 'none'}"
            raise BadInput(f"the application has no parameter {written[:80]!r}: {fix}")
    for name, parameter in named.items():
        if name not in params and parameter.default is parameter.empty:
            raise BadInput(f"the parameter {name!r} is missing: add it under [params]")
    return params


def _converted(name: str, value: Any, annotation: Any) -> Any:
    if annotation is inspect.Parameter.empty or isinstance(annotation, str):
        return value
    try:
        return msgspec.convert(value, annotation, strict=False)
    except msgspec.ValidationError as error:
        complaint = str(error).replace(" - at `$", f" at `{name}")
        raise BadInput(f"the parameter {name!r} is wrong: {complaint}") from None
    except TypeError:  # an annotation that msgspec cannot check
        return value
