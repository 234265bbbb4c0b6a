"""The process that sends a mount's blocking notices to the kernel. It runs as a bare script.

Such a notice waits for a lock that a program may hold until the mount answers it, and no signal
ends that wait. A mount that was killed in it could not exit, so its device would stay open and
programs would wait for good. This process has a device of its own on the same connection. When the
mount dies, it fails the programs' requests until its notices have returned, and then exits.
"""

import contextlib
import errno
import mmap
import os
import select
import signal
import socket
import struct
import sys
import threading

ORDER = struct.Struct("=Q")  # a notice's number; the message for the kernel follows
REPORT = struct.Struct("=Qi")  # its number, and the thread that is about to send it, or FINISHED
FINISHED = 0
IN_HEADER = struct.Struct("=IIQ")  # length, operation, request
OUT_HEADER = struct.Struct("=IiQ")  # length, error or kind of notice, request
LONGEST_ORDER = 4096
LONGEST_REQUEST = 257 * mmap.PAGESIZE
POLL_MILLISECONDS = 10


def send(mount: socket.socket, device: int, order: bytes) -> None:
    (number,) = ORDER.unpack_from(order)
    with contextlib.suppress(OSError):  # the mount has died, or the kernel has no such inode
        mount.send(REPORT.pack(number, threading.get_native_id()))
        os.write(device, order[ORDER.size :])
    with contextlib.suppress(OSError):
        mount.send(REPORT.pack(number, FINISHED))


def fail_requests(device: int) -> None:
    os.set_blocking(device, False)
    requests = select.poll()
    requests.register(device, select.POLLIN)
    while threading.active_count() > 1:
        requests.poll(POLL_MILLISECONDS)
        with contextlib.suppress(OSError):  # there is none, or it takes no answer
            *_, request = IN_HEADER.unpack_from(os.read(device, LONGEST_REQUEST))
            os.write(device, OUT_HEADER.pack(OUT_HEADER.size, -errno.ENOTCONN, request))


def main(mount: socket.socket, device: int) -> None:
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):  # it must outlive the mount
        signal.signal(number, signal.SIG_IGN)
    with contextlib.suppress(ConnectionError):
        while order := mount.recv(LONGEST_ORDER):
            threading.Thread(target=send, args=(mount, device, order)).start()
    fail_requests(device)


if __name__ == "__main__":
    main(socket.socket(fileno=int(sys.argv[1])), int(sys.argv[2]))
