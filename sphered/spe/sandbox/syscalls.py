"""A seccomp filter for what namespaces and limits leave open: the kernel's keyrings, sockets to a
hypervisor, and memory that belongs to no process and so to no limit."""

import errno
import os
import struct

from sectorfs.base import linux
from sectorfs.errors import SectorError

# Each machine's audit number, and its numbers for socket and for the refused calls: add_key,
# request_key, keyctl, shmget, msgget, semget and io_uring_setup.
_MACHINES = {
    "x86_64": (0xC000003E, 41, (248, 249, 250, 29, 68, 64, 425)),
    "aarch64": (0xC00000B7, 198, (217, 218, 219, 194, 186, 190, 425)),
}
_LOAD, _IF_EQUAL, _IF_AT_LEAST, _RETURN = 0x20, 0x15, 0x35, 0x06
_NUMBER, _MACHINE, _FIRST_ARGUMENT = 0, 4, 16
_ALLOW, _REFUSE = 0x7FFF0000, 0x50000 | errno.ENOSYS
_X32_CALLS = 0x40000000


def seccomp_filter() -> bytes:
    if os.uname().machine not in _MACHINES:
        raise SectorError(errno.ENOTSUP, "jobs can be confined only on x86-64 and arm64")
    machine, socket_call, refused = _MACHINES[os.uname().machine]

    def step(code: int, value: int, skip_if_true: int = 0, skip_if_false: int = 0) -> bytes:
        return struct.pack("HBBI", code, skip_if_true, skip_if_false, value)

    def refuse_if(test: int, value: int) -> bytes:
        return step(test, value, skip_if_false=1) + step(_RETURN, _REFUSE)

    return b"".join(
        [
            step(_LOAD, _MACHINE),
            step(_IF_EQUAL, machine, skip_if_true=1),
            step(_RETURN, _REFUSE),
            step(_LOAD, _NUMBER),
            refuse_if(_IF_AT_LEAST, _X32_CALLS),
            *(refuse_if(_IF_EQUAL, number) for number in refused),
            step(_IF_EQUAL, socket_call, skip_if_false=3),
            step(_LOAD, _FIRST_ARGUMENT),
            refuse_if(_IF_EQUAL, linux.AF_VSOCK),
            step(_RETURN, _ALLOW),
        ]
    )
