"""Reading `.cluster/clients` and `user.sector.holders`."""

import contextlib
import os


def client_file(through, mount):
    """The file of the connected client that serves `mount`, as seen in the mount `through`."""
    for file in (through / ".cluster/clients").iterdir():
        with contextlib.suppress(FileNotFoundError):
            text = file.read_text()
            if f"mount: {mount}\n" in text and "state: connected\n" in text:
                return file
    return None


def holders(path):
    """What each client holds, by its ID."""
    lines = os.getxattr(path, "user.sector.holders").decode().splitlines()
    return {line.split()[0]: line.partition(": ")[2] for line in lines}
