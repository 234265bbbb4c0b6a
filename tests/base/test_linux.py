"""Sector must run on a Python that was built on old headers, as conda-forge's is."""

import ast
import errno
import fcntl
import mmap
import os
import re
import socket
from pathlib import Path

import pytest

from sectorfs.base import linux
from tests.support.files import fails_with, opened

ROOT = Path(__file__).parents[2]
# What Debian's Python has, and one or another of conda-forge's builds of 3.11 and 3.12 lacks.
NOT_IN_EVERY_PYTHON = re.compile(
    r"""os\.(memfd_create|MFD_.*|RWF_.*|copy_file_range|pidfd_open|P_PIDFD|getrandom|GRND_.*
            |O_PATH|O_TMPFILE|SEEK_DATA|SEEK_HOLE)
    |fcntl\.(F_SEAL_.*|F_(ADD|GET)_SEALS|F_[GS]ETPIPE_SZ|F_OFD_.*)
    |socket\.(AF_VSOCK|AF_ALG|IPPROTO_MPTCP|IPV6_DONTFRAG|IPV6_.*PATHMTU|IP_BIND_ADDRESS_NO_PORT
            |.*_FASTOPEN|SO_INCOMING_CPU|TCP_NOTSENT_LOWAT|TCP_USER_TIMEOUT)
    |mmap\.MADV_(FREE|HUGEPAGE|NOHUGEPAGE)
    |select\.EPOLLEXCLUSIVE|signal\.pidfd_send_signal|resource\.RLIMIT_RTTIME
    |time\.(CLOCK_BOOTTIME|CLOCK_TAI|tzset)""",
    re.VERBOSE,
)


def risky_names(source):
    names = []
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Attribute) and isinstance(node.value, ast.Name):
            names.append(f"{node.value.id}.{node.attr}")
        elif isinstance(node, ast.ImportFrom):
            names += [f"{node.module}.{each.name}" for each in node.names]
    return set(filter(NOT_IN_EVERY_PYTHON.fullmatch, names))


def test_the_source_takes_no_name_from_python_that_a_build_may_lack():
    sample = "from fcntl import F_SEAL_GROW, flock; os.memfd_create; trio.socket.AF_UNIX"
    assert risky_names(sample) == {"fcntl.F_SEAL_GROW", "os.memfd_create"}
    files = [file for top in ("sectorfs", "sphered", "udfs") for file in (ROOT / top).rglob("*.py")]
    found = {file: names for file in files if (names := risky_names(file.read_text()))}
    assert not found, "add these to sectorfs/base/linux.py, and take them from there"


def test_the_constants_agree_with_those_that_this_python_has():
    ours = {name: value for name, value in vars(linux).items() if name.isupper()}
    modules = [vars(module) for module in (os, fcntl, mmap, socket)]
    theirs = {
        name: each[name.strip("_")] for name in ours for each in modules if name.strip("_") in each
    }
    if not theirs:
        pytest.skip("this Python has none of them")
    assert theirs.items() <= ours.items()


def test_a_memory_file_can_be_sealed_and_is_not_inherited():
    with open(linux.memfd_create("test"), "wb", buffering=0) as file:
        assert not os.get_inheritable(file.fileno())
        fcntl.fcntl(file, linux.F_ADD_SEALS, linux.F_SEAL_WRITE)
        with pytest.raises(PermissionError):
            file.write(b"late")


def test_a_read_that_may_not_wait_fills_each_buffer_from_the_cache():
    content = Path(__file__).read_bytes()
    buffers = [memoryview(bytearray(size)) for size in (3, 0, 50)]
    with opened(__file__, os.O_RDONLY) as file:
        try:
            assert linux.preadv_nowait(file, buffers, 7) == 53
        except OSError as error:
            if error.errno != errno.EOPNOTSUPP:
                raise
            pytest.skip("this file system has no such reads")
    assert b"".join(buffers) == content[7:60]


def test_a_failed_call_raises_its_errno():
    with fails_with(errno.EBADF):
        linux.preadv_nowait(-1, [memoryview(bytearray(1))], 0)
