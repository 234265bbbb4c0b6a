"""The runs that have not ended, and the sessions that have claimed them."""

from collections import Counter

from msgspec.structs import replace

from sectorfs.base.events import WatchedVersion
from sectorfs.master.meta.changes import SessionEnded
from sectorfs.master.meta.store.store import Store
from sectorfs.protocol.jobs import SpecRun
from sectorfs.wire.framing import pack, unpack


class RunTable:
    """Keeps the runs in the store and in memory, and wakes those who watch them."""

    def __init__(self, store: Store) -> None:
        self.by_id: dict[int, SpecRun] = {}
        self.by_name: dict[bytes, SpecRun] = {}
        self.claims: dict[int, bytes] = {}
        self.per_user = Counter[int]()
        self.packed_bytes = 0
        self.removals = 0
        self.watched = WatchedVersion()
        self._store = store
        for run_id, run, claim in store.rows("SELECT id, run, claim FROM runs"):
            self._remember(run_id, replace(unpack(run, SpecRun), claimed=bool(claim)), claim)
        store.changes.subscribe(SessionEnded, self._free_claims)

    def put(self, run: SpecRun, claim: bytes | None = None) -> SpecRun:
        """Adds or changes a run. It keeps its claim unless one is given; b"" frees it."""
        claim = self.claims.get(run.id, b"") if claim is None else claim
        run = replace(run, claimed=bool(claim))
        self._change(run.id, run, claim)
        self._store.write("INSERT INTO runs VALUES (?, ?, ?)", run.id, pack(run), claim)
        return run

    def end(self, run: SpecRun) -> None:
        self._change(run.id, None, b"")

    def refuse_running(self, uid: int, reason: str) -> None:
        """Has each of the user's claimed runs fail."""
        with self._store.transaction():
            for run in list(self.by_id.values()):
                if run.owner.uid == uid and run.claimed and not (run.refusal or run.published):
                    self.put(replace(run, refusal=reason))

    def note_removal(self) -> None:
        """A job's file has been removed, so sphered may have results of it to drop."""
        self.removals += 1
        self._store.after(self.watched.advance)

    def _free_claims(self, ended: SessionEnded) -> None:
        for run_id in [run_id for run_id, claim in self.claims.items() if claim == ended.session]:
            self.put(self.by_id[run_id], b"")

    def _change(self, run_id: int, run: SpecRun | None, claim: bytes) -> None:
        old, old_claim = self.by_id.get(run_id), self.claims.get(run_id, b"")
        self._store.write("DELETE FROM runs WHERE id = ?", run_id)
        self._remember(run_id, run, claim)
        self._store.on_rollback(lambda: self._remember(run_id, old, old_claim))
        self._store.after(self.watched.advance)

    def _remember(self, run_id: int, run: SpecRun | None, claim: bytes) -> None:
        if old := self.by_id.pop(run_id, None):
            del self.by_name[old.name], self.claims[run_id]
            self.per_user[old.owner.uid] -= 1
            self.packed_bytes -= len(pack(old))
        if run:
            self.by_id[run_id] = self.by_name[run.name] = run
            self.claims[run_id] = claim
            self.per_user[run.owner.uid] += 1
            self.packed_bytes += len(pack(run))
