"""Sphere from a script or notebook. The session is a job in the spool, submitted through the
mount, so it has the user's own rights and needs no credentials."""

import atexit
import contextlib
import errno
import json
import os
import shutil
import sys
import tempfile
import threading
import time
from pathlib import Path
from typing import Self

from sectorfs.config import ClientConfig, find_client_config
from sectorfs.errors import SectorError, error_from_wire, quoted
from sectorfs.wire.framing import unpack
from sphered.api import relay
from sphered.api.channel import Channel
from sphered.api.job import AnyPath, Job, Run
from sphered.api.params import BadInput
from sphered.api.stream import Stream

_RESULTS = (".status", ".log", ".skipped", ".done", ".failed")
_REPEATED = ("OpenStream", "MakeStream", "StartStage")  # what a restarted relay must hear again
_CLOSING_TIME = 10.0  # seconds


class Mailbox:
    """The script's end of sphered.api.relay."""

    def __init__(self, spool: Path, patience: float) -> None:
        self._patience = patience
        self._folder = Path(tempfile.mkdtemp(prefix=".script-", dir=spool))
        self.spec = spool / f"{self._folder.name[1:]}.json"
        self._relay, self._number = "", 0
        self._history: list[bytes] = []
        self._closed = threading.Event()
        params = {"folder": f".jobs/{self._folder.name}", "patience": patience}
        self._write(self.spec, json.dumps({"app": f"{relay.__name__}:main", "params": params}))
        self._heart = threading.Thread(target=self._show_life, daemon=True)
        self._heart.start()

    def exchange(self, request: bytes) -> bytes:
        if self._closed.is_set():
            raise BadInput("the session is closed: use its streams inside the `with` block")
        while (reply := self._ask(request)) is None:
            self._meet_relay()
        if unpack(request, tuple[str, object])[0] in _REPEATED:
            self._history.append(request)
        return reply

    def close(self) -> None:
        if self._closed.is_set():
            return
        self._closed.set()
        self._heart.join()
        if self._relay:
            self._send(b"")
        else:
            self.spec.unlink(missing_ok=True)
        deadline = time.monotonic() + _CLOSING_TIME
        for _ in relay.polls():
            if self._ending() is not None or time.monotonic() > deadline:
                break
        for suffix in (".json", *_RESULTS):
            self.spec.with_suffix(suffix).unlink(missing_ok=True)
        shutil.rmtree(self._folder, ignore_errors=True)

    def _meet_relay(self) -> None:
        """Tells a relay that has just started what the one before it was told."""
        self._relay, self._number = self._current_relay(), 0
        for request in self._history:
            with contextlib.suppress(SectorError):  # whatever needs it will fail, and say why
                if self._ask(request) is None:
                    return

    def _ask(self, request: bytes) -> bytes | None:
        """None if the relay is not the one that was last met."""
        sent = self._send(request) if self._relay else None
        reply = sent.with_suffix(".reply") if sent else None
        looked = started = time.monotonic()
        for _ in relay.polls():
            if reply and reply.exists():
                break
            if sent and time.monotonic() - looked < 0.2:
                continue
            looked = time.monotonic()
            if (reason := self._ending()) is not None:
                raise SectorError(errno.ECANCELED, f"the session's job has ended: {reason}")
            if self._current_relay() != self._relay:
                return None
            if looked - started > self._patience:
                raise SectorError(
                    errno.ETIMEDOUT,
                    f"{quoted(str(self.spec))} has not answered for {self._patience:.0f} s: "
                    "see `sphere list`, and check that sphered and an SPE host are running",
                )
        assert sent and reply
        code, body = unpack(reply.read_bytes(), relay.Answer)
        sent.unlink()
        reply.unlink()
        if code:
            raise error_from_wire(code, body.decode())
        return bytes(body)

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
        done = self.spec.with_suffix(".done").exists()
        return "it is done" if done else _text_of(self.spec.with_suffix(".failed"))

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


class Session(Job):
    """A Job that lasts until it is closed. What it has not published goes with it."""

    def __init__(self, mount: Path, progress: bool, patience: float) -> None:
        self.mount = mount
        self._shows_progress = progress
        self._mailbox = Mailbox(mount / ".jobs", patience)
        super().__init__(Channel(self._mailbox.exchange))
        atexit.register(self.close)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        atexit.unregister(self.close)
        self._mailbox.close()

    def log(self) -> str:
        """The job's log so far, with what its UDFs have printed."""
        return _text_of(self._mailbox.spec.with_suffix(".log")) or ""

    def publish(
        self, *streams: Stream, path: AnyPath = "", merge: bool = False, overwrite: bool = False
    ) -> None:
        if not os.fspath(path):
            raise BadInput("a script has no `output`: say where to publish with `path=`")
        super().publish(*streams, path=path, merge=merge, overwrite=overwrite)

    def _path(self, path: AnyPath) -> str:
        """sphered may know the cluster under another mount point."""
        return os.fspath(path).removeprefix(f"{self.mount}/")

    def _finish(self, run: Run) -> Stream:
        try:
            return _wait_with_bar(run) if self._shows_progress else run.wait()
        except KeyboardInterrupt:
            run.cancel()
            raise


def _wait_with_bar(run: Run) -> Stream:
    from tqdm import tqdm

    with tqdm(unit="segment", delay=0.5, leave=False) as bar:

        def show(finished: int, segments: int) -> None:
            bar.total = segments
            bar.update(finished - bar.n)

        return run.wait(show)


def connect(
    mount: AnyPath | None = None, *, progress: bool | None = None, patience: float = 120.0
) -> Session:
    """Starts a session on the cluster that is mounted at `mount`, or on the configured one.

    Progress bars are shown in terminals and notebooks, unless `progress` says otherwise. The
    script and the cluster each give up on the other after `patience` seconds of silence.
    """
    mount = mount or ClientConfig.load(find_client_config()).mount
    if not mount:
        raise BadInput("the client's config names no mount: say where it is, as connect('/sector')")
    root = Path(mount).expanduser().absolute()
    if not (root / ".jobs").is_dir() or not os.path.ismount(root.resolve()):
        raise BadInput(f"no cluster is mounted at {quoted(str(root))}: run `sector mount` first")
    if progress is None:
        progress = sys.stderr.isatty() or "ipykernel" in sys.modules
    return Session(root, progress, patience)
