"""Turns the state into a policy, and hands each new one to the masters that follow it."""

import errno
from collections.abc import Callable

import msgspec
import trio

from sectorfs.auth.recovery import seal
from sectorfs.auth.rules import AccessRules
from sectorfs.protocol.security import Applied, Policy, Revoked, WatchPolicy, WatchRevoked
from sectorfs.securityd.state import SecurityState, StateFile, StateLost
from sectorfs.wire.identity import Role
from sectorfs.wire.rpc import Connection

WATCH_SECONDS = 30.0
CONFIRM_SECONDS = 5.0


def make_policy(state: SecurityState) -> Policy:
    slaves = [member for member in state.members.values() if member.role is Role.SLAVE]
    trusted = {slave.name for slave in slaves if not slave.revoked}
    revoked = [member for member in state.members.values() if member.revoked]
    return Policy(
        version=state.version,
        cluster=state.cluster,
        accounts=list(state.accounts.values()),
        barred_uids=sorted(state.barred_uids),
        accounts_required=state.accounts_required,
        slave_ranges=state.slave_ranges,
        revoked=[member.lineage for member in revoked],
        revoked_masters=[member.lineage for member in revoked if member.role is Role.MASTER],
        revoked_slaves=sorted({slave.name for slave in slaves} - trusted),
        named_gids=sorted(state.groups.values()),
        key_generation=state.key_generation,
        recovery_public_key=state.recovery_public_key,
        sealed_state=seal(state.recovery_public_key, msgspec.json.encode(state)),
    )


class Publisher:
    """Holds the current policy, answers long polls for it, and tracks which masters have it."""

    def __init__(self, file: StateFile, on_change: Callable[[], None]) -> None:
        self.rules = AccessRules(make_policy(file.read()))
        self._file = file
        self._on_change = on_change
        self._in_force: dict[Connection, int] = {}  # the version at each master
        self._progress = trio.Event()
        self._newest_stored = -1  # at any master

    def check_current(self) -> None:
        """Raises if a master has seen a newer state than ours.

        An old copy of the state would let revoked hosts and removed accounts in again.
        """
        if self._newest_stored > self.rules.policy.version:
            self.refresh()
        if self._newest_stored > self.rules.policy.version:
            raise StateLost(
                errno.ESTALE,
                f"the security server's {self._file.path} is an old copy, and lacks changes that "
                "the master has: move it away, and run",
            )

    def refresh(self) -> None:
        state = self._file.read()
        if state.version != self.rules.policy.version:
            self.rules = AccessRules(make_policy(state))
            self._on_change()
            self._wake()

    async def confirmed(self) -> Applied:
        """Waits until the connected masters have the current policy in force."""
        version = self.rules.policy.version
        with trio.move_on_after(CONFIRM_SECONDS):
            while any(held < version for held in self._in_force.values()):
                await self._progress.wait()
            return Applied(in_force=bool(self._in_force))
        return Applied(in_force=False)

    async def watch(self, request: WatchPolicy, master: Connection) -> Policy | None:
        self._newest_stored = max(self._newest_stored, request.stored)
        self.check_current()
        self._in_force[master] = request.version
        self._wake()
        return self.rules.policy if await self._wait_past(request.version) else None

    async def watch_revoked(self, request: WatchRevoked, _: Connection) -> Revoked:
        await self._wait_past(request.version)
        policy = self.rules.policy
        return Revoked(policy.version, policy.revoked, policy.revoked_masters)

    def forget(self, connection: Connection) -> None:
        if self._in_force.pop(connection, None) is not None:
            self._wake()

    async def _wait_past(self, version: int) -> bool:
        with trio.move_on_after(WATCH_SECONDS):
            while self.rules.policy.version == version:
                await self._progress.wait()
        self.check_current()
        return self.rules.policy.version != version

    def _wake(self) -> None:
        self._progress.set()
        self._progress = trio.Event()
