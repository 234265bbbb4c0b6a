"""Carries Python functions to the SPEs, and their return values back.

Installed code travels by name. The user's own, from a script, a notebook or the modules beside
them, travels by value. Only that user's confined workers unpickle any of it.
"""

import inspect
import os
import pickle
import sys
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import Any

import cloudpickle

from sectorfs.base.sizes import format_size
from sphered.api import values
from sphered.api.params import BadInput
from sphered.model.requests import MAX_REPLY_BYTES
from sphered.udf import Output, Segment
from sphered.udf.elements import write_what_is_given

Function = Callable[..., Any]

# Stages carry these names, and a half-run job is matched with its committed work by them.
CALL = "sphered.api.calls:call"
COMBINE = "sphered.api.calls:combine"
_PYTHON = f"{sys.version_info.major}.{sys.version_info.minor}"
_RETURNED = b"\0returned\0"  # tells a return value from bytes given to out.result
_ON_EVERY_NODE = ("sectorfs", "sphered", "udfs")


def packed(function: Function, combiner: Function | None) -> dict[str, Any]:
    """The params with which `call` and `combine` run these functions."""
    own = _own_modules()
    for module in own:
        cloudpickle.register_pickle_by_value(module)
    try:
        functions = cloudpickle.dumps((function, combiner))
    except (TypeError, pickle.PicklingError) as error:
        raise BadInput(
            f"the function or its params cannot be sent to the SPEs ({error}): "
            "make open files, locks and connections inside the function"
        ) from error
    finally:
        for module in own:
            cloudpickle.unregister_pickle_by_value(module)
    if len(functions) > MAX_REPLY_BYTES:
        raise BadInput(
            f"the function, with its params and the globals that it uses, takes "
            f"{format_size(len(functions))}, over the limit of {format_size(MAX_REPLY_BYTES)}: "
            "put large data in a file, and give it as `files` or as a `whole()` input"
        )
    return {"python": _PYTHON, "functions": functions}


def _own_modules() -> set[ModuleType]:
    folders = tuple(os.path.join(os.path.abspath(path), "") for path in (sys.path[0], "."))
    installed = (os.path.join(sys.base_prefix, "lib", ""), os.path.join(sys.prefix, "lib", ""))
    return {
        module
        for name, module in list(sys.modules.items())
        if type(module) is ModuleType
        and (file := vars(module).get("__file__") or "").startswith(folders)
        and file.endswith(".py")
        and not file.startswith(installed)
        and "-packages/" not in file
        and name == module.__name__
        and name.partition(".")[0] not in _ON_EVERY_NODE
    }


def _unpacked(python: str, functions: bytes) -> tuple[Function, Function]:
    if python != _PYTHON and b"cloudpickle" in functions:
        raise BadInput(
            f"the function comes from Python {python}, and this node runs {_PYTHON}: "
            "use the node's version, or name the function as 'lib/mine.py:function'"
        )
    function, combiner = pickle.loads(functions)
    return function, combiner


def call(segment: Segment, out: Output, python: str, functions: bytes) -> None:
    value = _unpacked(python, functions)[0](segment, out)
    if isinstance(value, Iterator) or inspect.iscoroutine(value):
        write_what_is_given(value, out)
    elif value is not None:
        out.result(_RETURNED + values.encode(value))


def combine(segment: Segment, out: Output, python: str, functions: bytes) -> None:
    write_what_is_given(_unpacked(python, functions)[1](segment, out), out)


def returned(result: bytes) -> Any:
    if result.startswith(_RETURNED):
        return values.decode(result[len(_RETURNED) :])
    return result or None
