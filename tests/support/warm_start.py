"""Starts Sector's services and commands by forking a Python that has already imported them.

Imports are most of what a short-lived process costs. Within `warm_starts`, `subprocess.Popen` asks
a `fork_server.py` for the programs below. The result is a real child process with the descriptors,
variables, folder, umask and network namespace that it was meant to have; only the command line
that `ps` shows is the server's. A call that asks for anything more starts a new Python as usual.
"""

import contextlib
import ctypes
import inspect
import json
import os
import re
import socket
import subprocess
import sys
import threading
from pathlib import Path
from unittest import mock

from tests.support import fork_server

PR_SET_CHILD_SUBREAPER = 36

_CLIENT = ["encodings.idna", "pkgutil", "sectorfs.client.session.client", "sectorfs.client.paths"]
_SERVICE = ["encodings.idna", "sectorfs.base.service"]
_COMMANDS = ["admin", "main", "restore", "status", "transfer", "trust", "users"]
# What to import for each program.
IMPORTS = {
    "sector": [
        *_CLIENT,
        "multiprocessing.synchronize",
        *(f"sectorfs.cli.{name}" for name in _COMMANDS),
    ],
    "sphere": [*_CLIENT, "sphered.cli.main"],
    "sectorfs.cli": [*_SERVICE, "sectorfs.cli.main", "sectorfs.cli.mount", "sectorfs.mount.daemon"],
    "sectorfs.master": [*_SERVICE, "sectorfs.master.server"],
    "sectorfs.securityd": [*_SERVICE, "sectorfs.securityd.server"],
    "sectorfs.slave": [*_SERVICE, "sectorfs.slave.__main__"],
    "sphered": [*_SERVICE, "sphered.__main__"],
    "sphered.spe": [*_SERVICE, *_CLIENT, "sphered.spe.host"],
}
# Any other variable might have been read as Python started.
READ_LATE = re.compile(r"PATH|HOME|NOTIFY_SOCKET|(SECTOR|SPHERE|PYTEST|XDG)_\w+")
USUAL_OPTIONS = {
    "executable": None,
    "preexec_fn": None,
    "close_fds": True,
    "pass_fds": (),
    "shell": False,
    "gid": None,
    "gids": None,
    "uid": None,
    "process_group": -1,
}

_execute = subprocess.Popen._execute_child
_parameters = inspect.signature(_execute)
_libc = ctypes.CDLL(None)


@contextlib.contextmanager
def warm_starts():
    with contextlib.closing(ForkServers()) as servers:

        def execute(*arguments):
            if not servers.try_to_start(_parameters.bind(*arguments).arguments):
                _execute(*arguments)

        with mock.patch.object(subprocess.Popen, "_execute_child", execute):
            yield


class ForkServers:
    """One server for each program, started when it is first needed."""

    def __init__(self):
        self._environment = dict(os.environ)
        self._conditions = _conditions(os.environ)
        self._network = os.readlink("/proc/thread-self/ns/net")
        self._servers = {}
        self._sphereds = set()
        self._lock = threading.RLock()

    def try_to_start(self, call):
        """`call` has the arguments of `Popen._execute_child`."""
        environment = dict(os.environ if call["env"] is None else call["env"])
        arguments = _arguments_of(call["args"])
        if (
            not arguments
            or any(call[name] != usual for name, usual in USUAL_OPTIONS.items())
            or _conditions(environment) != self._conditions
        ):
            return False
        if arguments[0] == "sphered":
            # Forks share a hash seed, and a job must survive a take-over by a sphered with another.
            if tuple(arguments) in self._sphereds:
                return False
            self._sphereds.add(tuple(arguments))
        request = {
            "arguments": arguments,
            "environment": {name: os.fsdecode(value) for name, value in environment.items()},
            "umask": call["umask"] if call["umask"] >= 0 else int(_status("Umask"), 8),
            "new_session": call["start_new_session"],
        }
        message = json.dumps(request).encode()
        streams = [call["p2cread"], call["c2pwrite"], call["errwrite"]]
        streams = [number if given < 0 else given for number, given in enumerate(streams)]
        with self._lock:
            channel = self._channel_for(os.path.basename(arguments[0]))
            if not channel or len(message) > fork_server.MAX_REQUEST:
                return False
            pid = _fork(channel, message, streams, call["cwd"] or ".")
        assert pid, f"the fork server could not start {arguments}"
        popen = call["self"]
        popen.pid, popen._child_created = pid, True
        pipes = ("p2cread", "p2cwrite", "c2pread", "c2pwrite", "errread", "errwrite")
        popen._close_pipe_fds(*(call[name] for name in pipes))
        return True

    def close(self):
        for process, channel in self._servers.values():
            channel.close()
            process.kill()
            process.wait()

    def _channel_for(self, program):
        if program not in self._servers:
            if os.readlink("/proc/thread-self/ns/net") != self._network:
                return None  # a server would keep the test's namespace alive
            near, far = socket.socketpair(type=socket.SOCK_SEQPACKET)
            server = [sys.executable, "-P", fork_server.__file__, program]
            with far:
                process = subprocess.Popen(
                    [*server, str(far.fileno()), *IMPORTS[program]],
                    stdin=subprocess.DEVNULL,
                    stdout=subprocess.DEVNULL,
                    pass_fds=[far.fileno()],
                    env=self._environment,
                    cwd="/",
                )
            self._servers[program] = process, near
        return self._servers[program][1]


def _arguments_of(command):
    """The `sys.argv` of a program that has a server, with a module's name or a script first."""
    if not isinstance(command, list | tuple):
        return None
    match [os.fsdecode(word) for word in command]:
        case [sys.executable, "-P", "-m", module, *rest] | [sys.executable, "-m", module, *rest]:
            return [module, *rest] if module in IMPORTS else None
        case [script, *rest] if Path(script).parent == Path(sys.executable).parent:
            return [script, *rest] if Path(script).name in IMPORTS else None
    return None


def _conditions(environment):
    """What a server cannot change for its child, and so must share with the caller."""
    return (
        {name: value for name, value in environment.items() if not READ_LATE.fullmatch(name)},
        [_status(name) for name in ("Uid", "Gid", "Groups", "SigBlk", "Cpus_allowed")],
        os.readlink("/proc/thread-self/ns/mnt"),
        Path("/proc/self/limits").read_text(),
    )


def _status(name):
    return re.search(rf"^{name}:(.*)", Path("/proc/thread-self/status").read_text(), re.M)[1]


def _fork(channel, message, streams, folder):
    with contextlib.ExitStack() as undo:
        places = []
        for path, flags in (("/proc/thread-self/ns/net", os.O_RDONLY), (folder, os.O_PATH)):
            places.append(os.open(path, flags))
            undo.callback(os.close, places[-1])
        # Only for this moment, or we would have to reap every orphan of every test.
        _libc.prctl(PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
        undo.callback(_libc.prctl, PR_SET_CHILD_SUBREAPER, 0, 0, 0, 0)
        socket.send_fds(channel, [message], streams + places)
        return int(channel.recv(20) or 0)
