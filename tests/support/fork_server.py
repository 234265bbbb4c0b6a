"""python fork_server.py PROGRAM SOCKET MODULE...

Imports the modules, and then forks a process for each request. `warm_start.py` is the other end.
"""

import ctypes
import gc
import importlib
import io
import json
import os
import runpy
import socket
import sys

CLONE_NEWNET = 0x40000000
MAX_REQUEST = 1 << 17


def serve(channel):
    """Returns only in a new process, with its request."""
    while True:
        try:
            message, descriptors, _, _ = socket.recv_fds(channel, MAX_REQUEST, 5)
        except KeyboardInterrupt:
            message = b""
        if not message:
            os._exit(0)
        # The process in between exits, so that the caller adopts the new one.
        reader, writer = os.pipe()
        if not (between := os.fork()):
            if os.fork():
                os._exit(0)
            channel.close()
            os.close(reader)
            request = json.loads(message)
            take_over(request, *descriptors)
            os.write(writer, b"%d" % os.getpid())
            os.close(writer)
            return request
        for descriptor in (writer, *descriptors):
            os.close(descriptor)
        os.waitpid(between, 0)
        channel.send(os.read(reader, 20) or b"0")
        os.close(reader)


def take_over(request, stdin, stdout, stderr, network, folder):
    """Takes on all that the caller's own child would have inherited."""
    if not os.path.samestat(os.fstat(network), os.stat("/proc/self/ns/net")):
        assert ctypes.CDLL(None).setns(network, CLONE_NEWNET) == 0
    if request["new_session"]:
        os.setsid()
    os.fchdir(folder)
    os.umask(request["umask"])
    os.environ.clear()
    os.environ.update(request["environment"])
    for number, descriptor in enumerate((stdin, stdout, stderr)):
        os.dup2(descriptor, number)
    for descriptor in (stdin, stdout, stderr, network, folder):
        os.close(descriptor)
    sys.stdin = sys.__stdin__ = reopened(sys.stdin, "rb")
    sys.stdout = sys.__stdout__ = reopened(sys.stdout, "wb")
    sys.stderr = sys.__stderr__ = reopened(sys.stderr, "wb")


def reopened(stream, mode):
    """A stream remembers what kind of file it was opened on."""
    number = stream.fileno()
    buffering = 0 if stream.write_through and mode == "wb" else -1
    return io.TextIOWrapper(
        open(number, mode, buffering, closefd=False),
        stream.encoding,
        stream.errors,
        newline="\n",
        line_buffering=stream.line_buffering or os.isatty(number),
        write_through=stream.write_through,
    )


def main():
    for module in sys.argv[3:]:
        importlib.import_module(module)
        if module.endswith(".__main__"):  # it runs anew in each process
            del sys.modules[module]
    gc.freeze()  # or each child's collector would touch, and so copy, every page
    request = serve(socket.socket(fileno=int(sys.argv[2])))
    sys.argv = request["arguments"]
    if os.path.isabs(sys.argv[0]):
        runpy.run_path(sys.argv[0], run_name="__main__")
    else:
        runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)


if __name__ == "__main__":
    main()
