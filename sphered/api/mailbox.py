"""The script's end of sphered.api.relay.

When a job is restarted, sphered expects its driver to make the same requests again. A script
cannot go back, so the mailbox remembers those requests and repeats them to the new relay.
"""

import contextlib
import errno
import json
import os
import shutil
import tempfile
import threading
import time
from pathlib import Path

from sectorfs.errors import SectorError, error_from_wire, quoted
from sectorfs.protocol.jobs import RESULT_SUFFIXES
from sectorfs.wire.framing import pack, unpack
from sphered.api import relay
from sphered.api.channel import Channel
from sphered.api.params import BadInput
from sphered.jobs.requests import MAX_TASKS, StageNews, WatchStage

_NUMBERED = ("OpenStream", "MakeStream", "StartStage")  # by sphered, even if they fail
_SLOW = ("OpenStream", "ReadStream", "Publish")  # may pin many files, or compute lost parts again
_SLOW_TIME = 3600.0  # seconds
_CLOSING_TIME = 10.0  # seconds
_LOOK_AROUND = 0.2  # seconds between looks at the job, while a reply is awaited


class _Restarted(Exception):
    pass


class Mailbox:
    def __init__(self, spool: Path, patience: float) -> None:
        self.channel = Channel(self._exchange)
        self._patience = patience
        self._folder = Path(tempfile.mkdtemp(prefix=".script-", dir=spool))
        self._spec = spool / f"{self._folder.name[1:]}.json"
        self._relay, self._number = "", 0
        self._history: list[bytes | str] = []  # requests, and the ids of stages seen to end
        self._in_step = False  # the relay has heard all of the history
        self._closed = threading.Event()
        params = {"folder": f".jobs/{self._folder.name}", "patience": patience}
        self._write(self._spec, json.dumps({"app": f"{relay.__name__}:main", "params": params}))
        self._heart = threading.Thread(target=self._show_life, daemon=True)
        self._heart.start()

    def result(self, suffix: str) -> str | None:
        return _text_of(self._spec.with_suffix(suffix))

    def close(self) -> None:
        if self._closed.is_set():
            return
        self._closed.set()
        self._heart.join()
        if self._in_step:
            self._send(b"")
        else:
            self._spec.unlink(missing_ok=True)
        deadline = time.monotonic() + _CLOSING_TIME
        for _ in relay.polls():
            if self._ending() is not None or time.monotonic() > deadline:
                break
        for suffix in (b".json", *RESULT_SUFFIXES):
            self._spec.with_suffix(suffix.decode()).unlink(missing_ok=True)
        shutil.rmtree(self._folder, ignore_errors=True)

    def _exchange(self, request: bytes) -> bytes:
        if self._closed.is_set():
            raise BadInput("the session is closed: use its streams inside the `with` block")
        code, body = self._answer(request)
        kind, fields = unpack(request, tuple[str, dict[str, object]])
        if kind in _NUMBERED or (kind in ("Publish", "Release") and not code):
            self._history.append(request)
        elif kind == "WatchStage" and not code and unpack(body, StageNews).output:
            self._history.append(fields["stage"])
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
                self.channel.restarts += 1

    def _bring_relay_up_to_date(self) -> None:
        for past in self._history:
            if isinstance(past, bytes):
                self._ask(past)
                continue
            watch = pack((WatchStage.__name__, WatchStage(past, seen=MAX_TASKS)))
            while not (answer := self._ask(watch))[0] and not unpack(answer[1], StageNews).output:
                pass
        self._in_step = bool(self._relay)

    def _ask(self, request: bytes) -> relay.Answer:
        sent = self._send(request)
        reply = sent.with_suffix(".reply")
        patience = self._patience
        if self._relay and unpack(request, tuple[str, object])[0] in _SLOW:
            patience += _SLOW_TIME
        looked = started = time.monotonic()
        for _ in relay.polls():
            if reply.exists():
                break
            if not self._relay or time.monotonic() - looked > _LOOK_AROUND:
                looked = time.monotonic()
                self._require_relay(looked - started, patience)
        answer: relay.Answer = unpack(reply.read_bytes(), relay.Answer)
        sent.unlink()
        reply.unlink()
        return answer

    def _require_relay(self, waited: float, patience: float) -> None:
        if (reason := self._ending()) is not None:
            raise SectorError(errno.ECANCELED, f"the session's job has ended: {reason}")
        if self._current_relay() != self._relay:
            raise _Restarted
        if waited > patience:
            raise SectorError(
                errno.ETIMEDOUT,
                f"{quoted(str(self._spec))} has not answered for {waited:.0f} s: "
                "see `sphere list`, and check that sphered and an SPE host are running",
            )

    def _send(self, request: bytes) -> Path:
        path = self._folder / f"{self._relay}-{self._number}.request"
        try:
            self._write(path, request)
        finally:
            self._number += path.exists()  # stays in step after a KeyboardInterrupt
        return path

    def _current_relay(self) -> str:
        return _text_of(self._folder / "relay") or ""

    def _ending(self) -> str | None:
        return self.result(".failed") if self.result(".done") is None else "it is done"

    def _show_life(self) -> None:
        while not self._closed.wait(self._patience / 8):
            with contextlib.suppress(OSError):  # the next request will meet the same trouble
                self._write(self._folder / "alive", str(time.time()))

    def _write(self, path: Path, content: bytes | str) -> None:
        draft = self._folder / f".{path.name}"
        draft.write_bytes(os.fsencode(content))
        draft.replace(path)


def _text_of(path: Path) -> str | None:
    try:
        return path.read_text(encoding="utf-8", errors="replace").strip()
    except FileNotFoundError:
        return None
