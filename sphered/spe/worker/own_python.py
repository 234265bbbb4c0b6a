"""What a job's process runs after it has become the Python of the job's `environment`.

    python own_python.py SOCKET BUFFERS FORK HOST_TAG HOST_PATH...

That Python may be of any age, so this file imports nothing of ours until it has checked it.
"""

import os
import sys

OLDEST = (3, 11)
NEEDED = "msgspec msgpack xxhash"


def refuse(socket: int, reason: str) -> None:
    os.read(socket, 1)  # an exit before the task has come would be taken for the host's fault
    sys.exit(f"{reason}. Or run a script with `command`, which works in any environment")


def main(socket: int, buffers: int, fork: str, host_tag: str, host_paths: "list[str]") -> None:
    version = ".".join(map(str, sys.version_info[:2]))
    if sys.version_info < OLDEST:
        refuse(socket, f"A UDF needs Python 3.11 or later, and the environment has {version}")
    # Our own packages take the place of this file's folder, so that they match the host's.
    sys.path[0] = __file__.rsplit("/", 4)[0]
    if sys.implementation.cache_tag == host_tag:
        sys.path += [path for path in host_paths if path not in sys.path]
    try:
        from sphered.spe.worker.job import resume_job
    except ImportError as error:
        refuse(
            socket,
            f"The environment has another Python ({version}) than the node, so a UDF needs more "
            f"packages in it: install {NEEDED} ({error})",
        )
    resume_job(socket, buffers, fork)


if __name__ == "__main__":
    main(int(sys.argv[1]), int(sys.argv[2]), sys.argv[3], sys.argv[4], sys.argv[5:])
