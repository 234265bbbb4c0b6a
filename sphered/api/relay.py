"""The driver behind a script's session: it passes the script's requests on to sphered.

They meet in a folder that only their user can enter. Each start of the relay names itself in
the file `relay`, and then answers `NAME-0.request` in `NAME-0.reply`, and so on. An empty request
ends it, and so does a script that has stopped rewriting the file `alive`.
"""

import errno
import itertools
import os
import time
from collections.abc import Iterator

from sectorfs.errors import SectorError
from sectorfs.wire.framing import pack
from sphered.api.job import Job
from sphered.model import requests

Answer = tuple[int, bytes]  # 0 and the reply, or an errno and its message


def main(job: Job, folder: str, patience: float) -> None:
    name = os.urandom(16).hex()
    job.channel.call(requests.WriteFile(f"{folder}/relay", name.encode()))
    for number in itertools.count():
        stem = f"{folder}/{name}-{number}"
        request = _next_request(job, f"{stem}.request", f"{folder}/alive", patience)
        if not request:
            return
        try:
            answer = 0, job.channel.exchange(request)
        except SectorError as error:
            answer = error.errno, str(error).encode(errors="backslashreplace")
        job.channel.call(requests.WriteFile(f"{stem}.reply", pack(answer)))


def _next_request(job: Job, path: str, alive: str, patience: float) -> bytes:
    sign, last_heard = None, time.monotonic()
    for _ in polls():
        if (request := _read(job, path)) is not None:
            return request
        if time.monotonic() - last_heard > patience / 2:
            if sign == (sign := _read(job, alive)):
                break
            last_heard = time.monotonic()
    raise SectorError(errno.ETIMEDOUT, "the script behind this job has gone silent")


def _read(job: Job, path: str) -> bytes | None:
    try:
        return job.channel.call(requests.ReadFile(path))
    except SectorError as error:
        if error.errno != errno.ENOENT:
            raise
        return None


def polls() -> Iterator[None]:
    """Paces a loop: quickly at first, and more slowly the longer that it has waited."""
    started = time.monotonic()
    while True:
        yield
        time.sleep(min(0.25, 0.002 + (time.monotonic() - started) / 10))
