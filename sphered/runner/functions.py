"""Finding a user's function, calling it, and telling its failure in the user's own terms."""

import difflib
import functools
import importlib
import importlib.machinery
import importlib.util
import inspect
import re
import sys
import traceback
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any, cast

import sphered
from sectorfs.errors import SectorError
from sphered.runner.task_io import Failed

Function = Callable[..., Any]

_LIBRARY = re.compile(r"\.so(\.\d+)*$")
_OUR_FRAMES = (str(Path(sphered.__file__).parent) + "/", "<frozen ", str(importlib.__path__[0]))


def is_code_file(where: str) -> bool:
    """Whether what stands before a function's name is a file, and not a module."""
    return "/" in where or where.endswith(".py") or bool(_LIBRARY.search(where))


@functools.cache
def load(name: str, files: Path) -> Function:
    where, _, attribute = name.rpartition(":")
    if _LIBRARY.search(where):
        from sphered.runner.native import NativeUdf

        return NativeUdf(files / where, attribute)
    if str(files) not in sys.path:
        sys.path.append(str(files))
    is_file = is_code_file(where) or (files / where).is_file()
    module = _import_file(files / where) if is_file else _import_module(where)
    function: Any = module
    for step in attribute.split("."):
        function = getattr(function, step, None)
    if not callable(function):
        near = difflib.get_close_matches(attribute, dir(module), n=1)
        hint = f": did you mean {near[0]!r}?" if near else ""
        raise Failed(f"{where} has no function {attribute!r}{hint}")
    return cast(Function, function)


@functools.cache  # it would be a fifth of the runner's work on a tiny task
def check_params(name: str, files: Path, params: tuple[str, ...]) -> None:
    """Raises Failed unless the UDF takes params of these names."""
    function = load(name, files)
    try:
        inspect.signature(function).bind("segment", "out", **dict.fromkeys(params))
    except TypeError as error:
        raise Failed(f"{name} cannot be called with (segment, out) and [params]: {error}") from None


def params_named_by(function: Function, params: dict[str, Any]) -> dict[str, Any]:
    named = inspect.signature(function).parameters
    if any(parameter.kind is parameter.VAR_KEYWORD for parameter in named.values()):
        return params
    return {key: value for key, value in params.items() if key in named}


def explain(error: BaseException, files: Path) -> str:
    """A refusal's message, or else a traceback of the user's frames alone."""
    if isinstance(error, SectorError):
        return _sendable(str(error))
    report = traceback.TracebackException.from_exception(error)
    pending = [report]
    while pending:
        link = pending.pop()
        link.stack[:] = [each for each in link.stack if not each.filename.startswith(_OUR_FRAMES)]
        pending += filter(None, [link.__cause__, link.__context__, *(link.exceptions or [])])
    return _sendable("".join(report.format()).replace(f"{files}/", "").rstrip())


def _sendable(text: str) -> str:
    return text.encode(errors="backslashreplace").decode()


def _import_module(name: str) -> ModuleType:
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError as error:
        if not f"{name}.".startswith(f"{error.name}."):
            raise
        raise Failed(
            f"there is no module {name!r} on this node: install it on every node, "
            'or name a file in Sector, as in "lib/mine.py:function"'
        ) from None


@functools.cache
def _import_file(path: Path) -> ModuleType:
    # A script named like a module that is loaded already, such as random.py, must not replace it.
    name = f"udf_{path.stem}" if path.stem in sys.modules else path.stem
    loader = importlib.machinery.SourceFileLoader(name, str(path))
    spec = importlib.util.spec_from_loader(name, loader)
    assert spec
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    sys.path.append(str(path.parent))
    loader.exec_module(module)
    return module
