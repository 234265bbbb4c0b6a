"""Sphere from a script or notebook. The session is a job in the spool, so it has the user's own
rights, and through a mount needs no credentials."""

import atexit
import os
import sys
from pathlib import Path
from typing import Self

from sectorfs.errors import quoted
from sphered.api.find_spool import configured_spool
from sphered.api.job import AnyPath, Job, Run
from sphered.api.mailbox import Mailbox
from sphered.api.params import BadInput
from sphered.api.spool_folder import MountedSpool, SpoolFolder, is_mount
from sphered.api.stream import Stream
from sphered.model.paths import is_dotted
from sphered.model.requests import StartStage


class Session(Job):
    """A Job that lasts until it is closed. What it has not published goes with it."""

    def __init__(self, spool: SpoolFolder, progress: bool, patience: float) -> None:
        self.mount = spool.mount
        self._shows_progress = progress
        self._folder = Path.cwd()
        self._mailbox = Mailbox(spool, patience, spool.place_of(self._folder))
        super().__init__(self._mailbox)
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
        return self._mailbox.result(".log") or ""

    def publish(
        self,
        *streams: Stream,
        path: AnyPath = "",
        merge: bool = False,
        overwrite: bool = False,
        part_name: str = "",
    ) -> None:
        if not os.fspath(path):
            raise BadInput("a script has no `output`: say where to publish with `path=`")
        super().publish(*streams, path=path, merge=merge, overwrite=overwrite, part_name=part_name)

    def _path(self, path: AnyPath) -> str:
        """sphered may know the cluster under another mount point."""
        if is_dotted(os.fspath(path)) and Path.cwd() != self._folder:
            raise BadInput(
                f"{quoted(os.fspath(path))} is ambiguous, since the current folder has changed "
                "after `connect`: write the whole path"
            )
        return os.fspath(path).removeprefix(f"{self.mount}/" if self.mount else "")

    def _run(self, request: StartStage) -> Stream:
        # It learns the stage's id before it waits, so that Ctrl-C can cancel the stage.
        run = Run(self.channel, self.channel.call(request))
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
    """Starts a session on the cluster that is mounted at `mount`, or else on the configured one,
    which need not be mounted.

    Progress bars are shown in terminals and notebooks, unless `progress` says otherwise. The
    script and the cluster each give up on the other after `patience` seconds of silence.
    """
    if not mount:
        spool = configured_spool(None)
    elif is_mount(root := Path(mount).expanduser().absolute()):
        spool = MountedSpool(root)
    else:
        raise BadInput(f"no cluster is mounted at {quoted(str(root))}: run `sector mount` first")
    if progress is None:
        progress = sys.stderr.isatty() or "ipykernel" in sys.modules
    return Session(spool, progress, patience)
