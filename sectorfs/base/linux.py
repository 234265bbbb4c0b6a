"""Linux's calls and constants that a Python may lack.

Python offers only those that its build machine's headers had, and conda-forge builds on very old
ones. The values are the same on x86-64 and arm64.
"""

import ctypes
import os
from collections.abc import Sequence

AF_VSOCK = 40
F_SETPIPE_SZ, F_GETPIPE_SZ = 1031, 1032
F_ADD_SEALS, F_GET_SEALS = 1033, 1034
F_SEAL_SEAL, F_SEAL_SHRINK, F_SEAL_GROW, F_SEAL_WRITE = 1, 2, 4, 8
MADV_HUGEPAGE = 14
MADV_COLLAPSE = 25  # from Linux 6.1
SEEK_DATA, SEEK_HOLE = 3, 4
TCP_NOTSENT_LOWAT = 25

_MFD_CLOEXEC, _MFD_ALLOW_SEALING = 1, 2
_RWF_NOWAIT = 8

_libc = ctypes.CDLL(None, use_errno=True)
_libc.memfd_create.argtypes = [ctypes.c_char_p, ctypes.c_uint]
_libc.preadv2.argtypes = [ctypes.c_int, ctypes.c_void_p, ctypes.c_int, ctypes.c_int64, ctypes.c_int]
_libc.preadv2.restype = ctypes.c_ssize_t
_libc.mount.argtypes = [*[ctypes.c_char_p] * 3, ctypes.c_ulong, ctypes.c_char_p]


def memfd_create(name: str) -> int:
    """A memory file that can be sealed, and that programs do not inherit."""
    return _checked(_libc.memfd_create(name.encode(), _MFD_CLOEXEC | _MFD_ALLOW_SEALING))


def preadv_nowait(descriptor: int, buffers: Sequence[memoryview], offset: int) -> int:
    """As os.preadv, but it reads only what is in the page cache."""
    fields = [field for view in buffers if view for field in (address_of(view), view.nbytes)]
    iovecs = (ctypes.c_size_t * len(fields))(*fields)
    return _checked(_libc.preadv2(descriptor, iovecs, len(fields) // 2, offset, _RWF_NOWAIT))


def mount(folder: os.PathLike[str], flags: int) -> None:
    """mount(2), for changing a mount that exists."""
    _checked(_libc.mount(None, os.fsencode(folder), None, flags, None))


def address_of(view: memoryview) -> int:
    return ctypes.addressof(ctypes.c_char.from_buffer(view))


def _checked(result: int) -> int:
    """Turns a C function's -1 into an OSError."""
    if result < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return result
