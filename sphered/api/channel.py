"""Typed requests to sphered, over whatever carries their bytes."""

import threading
from collections.abc import Callable
from typing import cast

from sectorfs.wire.framing import pack, unpack
from sectorfs.wire.messages import Reply, Request, reply_type

Exchange = Callable[[bytes], bytes]  # a request's body for the reply's; raises SectorError


class Channel:
    def __init__(self, exchange: Exchange) -> None:
        self.exchange = exchange
        self.restarts = 0  # of the job, while its program went on; only a script's does
        self._turn = threading.Lock()

    def call(self, request: Request[Reply]) -> Reply:
        with self._turn:
            reply = self.exchange(pack((type(request).__name__, request)))
        return cast(Reply, unpack(reply, reply_type(type(request))))
