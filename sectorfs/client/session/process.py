"""What a client tells the master about the process that it runs in."""

import os
import pwd
import socket
import sys
from pathlib import Path

from sectorfs.base.version import VERSION
from sectorfs.protocol.sessions import ClientProcess


def describe_process(*, is_mount: bool) -> ClientProcess:
    uid = os.geteuid()
    try:
        user = pwd.getpwuid(uid).pw_name
    except KeyError:
        user = str(uid)
    script = Path(sys.argv[0] if sys.argv else "")
    program = script.parent.name if script.name == "__main__.py" else script.name
    if not program or program.startswith("-"):
        program = "python"
    words = socket.gethostname(), user, "mount" if is_mount else program
    host, user, program = (word.encode(errors="backslashreplace").decode() for word in words)
    return ClientProcess(host, user, uid, program, os.getpid(), VERSION)
