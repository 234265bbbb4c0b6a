"""Typed requests to sphered, over whatever carries their bytes."""

import threading
from collections.abc import Callable
from typing import Any, cast

from sectorfs.wire.framing import pack, unpack
from sectorfs.wire.messages import Reply, Request, reply_type
from sectorfs.wire.router import envelope

Exchange = Callable[[bytes], bytes]  # a request's body for the reply's; raises SectorError


def body_of(request: Request[Any]) -> bytes:
    return pack(envelope(request))


class DriverChannel:
    def __init__(self, exchange: Exchange) -> None:
        self.exchange = exchange
        self.restarts = 0  # of the job, while its program went on; only a script's does
        self._turn = threading.RLock()

    def call(self, request: Request[Reply]) -> Reply:
        with self._turn:
            reply = self.exchange(body_of(request))
        return cast(Reply, unpack(reply, reply_type(type(request))))
