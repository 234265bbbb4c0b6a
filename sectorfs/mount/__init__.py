"""The kernel mount: a pyfuse3 adapter over the client."""

import ctypes
import importlib.util

# The hooks stand in for a function of libfuse, so they must be visible before pyfuse3 is loaded.
if _hooks_spec := importlib.util.find_spec(f"{__name__}.kernel._hooks"):
    ctypes.CDLL(_hooks_spec.origin, ctypes.RTLD_GLOBAL)
