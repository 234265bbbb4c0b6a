"""System calls that `os` lacks, and a way to expect an errno."""

import contextlib
import ctypes
import os
import subprocess

import pytest

KEEP_SIZE, PUNCH_HOLE, ZERO_RANGE = 0x01, 0x02, 0x10
_AT_FDCWD = -100
_libc = ctypes.CDLL(None, use_errno=True)


def fallocate(descriptor, mode, start, length):
    _check(_libc.fallocate(descriptor, mode, ctypes.c_int64(start), ctypes.c_int64(length)))


def copy_file_range(source, target, size, source_offset=None, target_offset=None):
    """conda-forge's Python lacks it."""
    offsets = [
        None if offset is None else ctypes.byref(ctypes.c_int64(offset))
        for offset in (source_offset, target_offset)
    ]
    copied = _libc.copy_file_range(source, offsets[0], target, offsets[1], ctypes.c_size_t(size), 0)
    _check(copied < 0)
    return copied


def rename(old, new, flags):
    _check(_libc.renameat2(_AT_FDCWD, bytes(old), _AT_FDCWD, bytes(new), flags))


@contextlib.contextmanager
def opened(path, flags=os.O_RDWR | os.O_CREAT, mode=0o644):
    descriptor = os.open(path, flags, mode)
    try:
        yield descriptor
    finally:
        os.close(descriptor)


@contextlib.contextmanager
def fails_with(*codes):
    with pytest.raises(OSError) as failure:
        yield
    assert failure.value.errno in codes, failure.value


def _check(result):
    if result:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))


def usage(folder):
    """The bytes and files that the master counts below the folder."""
    size, files = map(int, os.getxattr(folder, "user.sector.usage").split())
    return size, files


def du(folder, *options):
    """What `du` says of the folder, with those options."""
    done = subprocess.run(["du", "-s", *options, folder], check=True, capture_output=True)
    return int(done.stdout.split()[0])
