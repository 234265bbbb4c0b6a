"""The script's end of sphered.api.relay.

When a job is restarted, sphered expects its driver to make the same requests again. A script
cannot go back, so the mailbox gives each request a key, and repeats to the new relay those that
made the streams in its history.
"""

import contextlib
import errno
import itertools
import json
import os
import threading
import time
from typing import Any

import msgspec

from sectorfs.errors import SectorError, error_from_wire
from sectorfs.protocol.jobs import RESULT_SUFFIXES
from sectorfs.wire.framing import unpack
from sectorfs.wire.messages import Reply, Request, wire_name
from sectorfs.wire.router import name_in
from sphered.api import relay
from sphered.api.channel import DriverChannel, body_of
from sphered.api.history import History, PastRequest
from sphered.api.params import BadInput
from sphered.api.spool_folder import SPOOL, SpoolFolder
from sphered.model import requests
from sphered.model.requests import StageNews, WatchStage
from sphered.model.spec import MAX_TASKS

RELAY = "sphered.api.relay:main"  # queued specs hold this name, so it cannot change
# These may pin many files, or compute lost parts again.
_SLOW = set(map(wire_name, (requests.OpenStream, requests.ReadStream, requests.Publish)))
_SLOW_TIME = 3600.0  # seconds
_CLOSING_TIME = 10.0  # seconds
_LOOK_AROUND = 0.2  # seconds between looks at the job, while a reply is awaited
_FORGOTTEN = (
    "The session's job has been restarted, and a long session does not keep all its streams "
    "through that: make this one again"
)


class _Restarted(Exception):
    pass


class Mailbox(DriverChannel):
    """A script's channel to sphered. Requests and replies pass as files in `.jobs`."""

    def __init__(self, spool: SpoolFolder, patience: float, origin: bytes) -> None:
        super().__init__(self._exchange)
        self._patience = patience
        self._spool = spool
        self._job = f"script-{os.urandom(6).hex()}"
        self._folder, self._spec = f".{self._job}", f"{self._job}.json"
        self._relay, self._number = "", 0
        self._history = History()
        self._keys = itertools.count()
        self._in_step = False  # the relay has heard all of the history
        self._closed = threading.Event()
        params = {"folder": f"{SPOOL}/{self._folder}", "patience": patience}
        spec = {"app": RELAY, "params": params}
        spool.make_private_folder(self._folder)
        spool.write(self._spec, json.dumps(spec).encode(), origin)
        self._heartbeat = threading.Thread(target=self._send_heartbeats, daemon=True)
        self._heartbeat.start()

    def result(self, suffix: str) -> str | None:
        return self._text_of(self._job + suffix)

    def close(self) -> None:
        if self._closed.is_set():
            return
        self._closed.set()
        self._heartbeat.join()
        if self._in_step:
            self._send(b"")
        else:
            self._spool.remove(self._spec)
        deadline = time.monotonic() + _CLOSING_TIME
        for _ in relay.polls():
            if self._ending() is not None or time.monotonic() > deadline:
                break
        for suffix in (b".json", *RESULT_SUFFIXES):
            self._spool.remove(self._job + suffix.decode())
        self._spool.remove_folder(self._folder)

    def call(self, request: Request[Reply]) -> Reply:
        with self._turn:
            request = self._with_key(request)
            try:
                reply = super().call(request)
            except SectorError as error:
                known = _streams_in(request) <= self._history.steps.keys()
                if self._history.has_forgotten and self.restarts > 1 and not known:
                    error.strerror = f"{error}. {_FORGOTTEN}"
                raise
            self._remember(request, reply)
            return reply

    def _with_key(self, request: Request[Any]) -> Request[Any]:
        if not isinstance(request, requests.Keyed):
            return request
        return msgspec.structs.replace(request, key=str(next(self._keys)))

    def _remember(self, request: Request[Any], reply: Any) -> None:
        streams = _streams_in(request)
        for stream in streams:
            self._history.use(stream)
        match request:
            case requests.OpenStream() | requests.MakeStream():
                self._history.add(PastRequest(reply.id, body_of(request), streams))
            case requests.StartStage():
                self._history.add(PastRequest(reply, body_of(request), streams))
            case WatchStage() if reply.output:
                self._history.end(request.stage)
            case requests.Release():
                for stream in request.streams:
                    self._history.release(stream)

    def _exchange(self, request: bytes) -> bytes:
        if self._closed.is_set():
            raise BadInput("the session is closed: use its streams inside the `with` block")
        code, body = self._answer(request)
        if code:
            raise error_from_wire(code, body.decode())
        return body

    def _answer(self, request: bytes) -> relay.Answer:
        while True:
            try:
                if not self._in_step:
                    self._bring_relay_up_to_date()
                return self._ask(request)
            except _Restarted:
                self._relay, self._number, self._in_step = self._current_relay(), 0, False
                self.restarts += 1

    def _bring_relay_up_to_date(self) -> None:
        steps = self._history.steps.values()
        for step in steps:
            self._ask(step.request)
            if step.ended:
                self._await_end(step.stream)
        if released := [step.stream for step in steps if step.released]:
            self._ask(body_of(requests.Release(released)))
        self._in_step = bool(self._relay)

    def _await_end(self, stage: str) -> None:
        watch = body_of(WatchStage(stage, seen=MAX_TASKS))
        while not (answer := self._ask(watch))[0] and not unpack(answer[1], StageNews).output:
            pass

    def _ask(self, request: bytes) -> relay.Answer:
        sent = self._send(request)
        reply = sent.replace(".request", ".reply")
        patience = self._patience
        if self._relay and name_in(request) in _SLOW:
            patience += _SLOW_TIME
        looked = started = time.monotonic()
        for _ in relay.polls():
            if self._spool.exists(reply):
                break
            if not self._relay or time.monotonic() - looked > _LOOK_AROUND:
                looked = time.monotonic()
                self._require_relay(looked - started, patience)
        answer: relay.Answer = unpack(self._spool.read(reply), relay.Answer)
        self._spool.remove(sent)
        self._spool.remove(reply)
        return answer

    def _require_relay(self, waited: float, patience: float) -> None:
        if (reason := self._ending()) is not None:
            raise SectorError(errno.ECANCELED, f"the session's job has ended: {reason}")
        if self._current_relay() != self._relay:
            raise _Restarted
        if waited > patience:
            raise SectorError(
                errno.ETIMEDOUT,
                f"{self._spool.shown(self._spec)} has not answered for {waited:.0f} s: "
                "see `sphere list`, and check that sphered and an SPE host are running",
            )

    def _send(self, request: bytes) -> str:
        name = f"{self._folder}/{self._relay}-{self._number}.request"
        try:
            self._spool.write(name, request)
        finally:
            self._number += self._spool.exists(name)  # stays in step after a KeyboardInterrupt
        return name

    def _current_relay(self) -> str:
        return self._text_of(f"{self._folder}/relay") or ""

    def _ending(self) -> str | None:
        return self.result(".failed") if self.result(".done") is None else "it is done"

    def _send_heartbeats(self) -> None:
        while not self._closed.wait(self._patience / 8):
            with contextlib.suppress(OSError):  # the next request will meet the same trouble
                self._spool.write(f"{self._folder}/alive", str(time.time()).encode())

    def _text_of(self, name: str) -> str | None:
        try:
            return self._spool.read(name).decode(errors="replace").strip()
        except FileNotFoundError:
            return None


def _streams_in(request: Request[Any]) -> frozenset[str]:
    match request:
        case requests.StartStage():
            return frozenset([request.like, *(each.stream for each in request.inputs)]) - {""}
        case requests.ListParts() | requests.ReadStream():
            return frozenset([request.stream])
        case WatchStage():
            return frozenset([request.stage])
        case requests.Publish():
            return frozenset(request.streams)
    return frozenset()
