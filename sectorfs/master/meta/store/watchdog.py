"""Ending a blocking call on a socket whose peer has frozen.

A stopped process still has its kernel acknowledge all that is sent, so TCP's timeouts never fire.
"""

import contextlib
import os
import socket
import threading
import time
from collections.abc import Callable

LOOK_SECONDS = 0.5


class Watchdog:
    """A thread that shuts the socket down if `diagnose`, given the seconds for which the current
    call has lasted, returns a reason. A `with` block is one call."""

    def __init__(self, descriptor: int, diagnose: Callable[[float], str]) -> None:
        self.reason = ""
        self._socket = socket.socket(fileno=os.dup(descriptor))
        self._diagnose = diagnose
        self._began: float | None = None
        self._closed = threading.Event()
        threading.Thread(target=self._watch, daemon=True).start()

    def __enter__(self) -> None:
        self._began = time.monotonic()

    def __exit__(self, *_: object) -> None:
        self._began = None

    def close(self) -> None:
        self._closed.set()
        self._socket.close()

    def _watch(self) -> None:
        while not self._closed.wait(LOOK_SECONDS):
            began = self._began
            if (
                began
                and (reason := self._diagnose(time.monotonic() - began))
                and self._began == began
            ):
                self.reason = reason
                with contextlib.suppress(OSError):
                    self._socket.shutdown(socket.SHUT_RDWR)
                return
