"""Everything that the security server knows, as one file that is replaced whole.

Changes are rare and the state is small. A lock lets commands on the server's host change it while
the server runs.
"""

import errno
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import msgspec
from xxhash import xxh3_64_hexdigest

from sectorfs.auth.credentials import write_for_owner
from sectorfs.base.atomic import name_for_damaged
from sectorfs.base.folder_lock import locked_folder
from sectorfs.errors import SectorError
from sectorfs.protocol.security import Account, Member
from sectorfs.wire.identity import Role

FORMAT = 1
STATE_FILE = "state.json"
MAX_STATE_BYTES = 4 << 20  # the policy holds most of it twice, and must fit in one frame


class UnusedToken(msgspec.Struct, frozen=True):
    """What an unused token stands for."""

    role: Role
    name: str
    expires: int


class _Versioned(msgspec.Struct):
    """The one key that every format of the file has."""

    format: int


class SecurityState(_Versioned):
    """The content of the state file."""

    cluster: str
    ca_key: bytes
    ca: bytes
    recovery_public_key: bytes
    version: int = 0  # counts changes
    accounts: dict[str, Account] = {}
    password_hashes: dict[str, str] = {}
    barred_uids: set[int] = set()
    accounts_required: bool = False
    slave_ranges: list[str] = []
    members: dict[int, Member] = {}  # by lineage
    invitations: dict[str, UnusedToken] = {}  # by the hash of the token's secret
    key_generation: int = 0
    groups: dict[str, int] = {}  # the gid of each name


class StateLost(SectorError):
    """The state file is missing, damaged or outdated, and must be restored from the backup."""

    def __init__(self, code: int, what: str) -> None:
        super().__init__(
            code,
            f"{what} `sector restore ADDRESS --slave HOST` on this host, "
            "or `sector restore --dir DIR` for a cluster of `sector up`",
        )


def encode_state(state: SecurityState) -> bytes:
    """Its last key is a checksum of the bytes before it."""
    body = msgspec.json.encode(state).removesuffix(b"}")
    return b'%s,"checksum":"%s"}' % (body, xxh3_64_hexdigest(body).encode())


def decode_state(content: bytes, origin: object) -> SecurityState:
    try:
        summed = re.fullmatch(rb'(.*),"checksum":"(.{16})"}', content, re.DOTALL)  # not in 0.1.0
        if summed and xxh3_64_hexdigest(summed[1]).encode() != summed[2]:
            raise msgspec.DecodeError("its checksum fails")
        if msgspec.json.decode(content, type=_Versioned).format > FORMAT:
            raise SectorError(errno.EPROTO, f"{origin} is from a newer release: install that one")
        return msgspec.json.decode(content, type=SecurityState)
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise StateLost(errno.EIO, f"{origin} is damaged ({error}): rebuild it with") from error


class StateFile:
    """Reads the state, and changes it under a lock."""

    def __init__(self, folder: Path) -> None:
        self.path = folder / STATE_FILE
        self._cached: tuple[tuple[int, int], SecurityState] | None = None

    def create(self, state: SecurityState) -> None:
        self.path.parent.mkdir(0o700, parents=True, exist_ok=True)
        with locked_folder(self.path.parent):
            if not self.is_lost():
                raise SectorError(errno.EEXIST, f"{self.path.parent} already holds a cluster")
            if self.path.exists():
                self.path.rename(name_for_damaged(self.path))
            write_for_owner(self.path, encode_state(state), 0o600)

    def is_lost(self) -> bool:
        """Whether it is missing or damaged."""
        try:
            self.read()
        except StateLost:
            return True
        return False

    def read(self) -> SecurityState:
        """The current state, which the caller must not change."""
        with self._explained():
            status = self.path.stat()
            stamp = (status.st_ino, status.st_mtime_ns)
            if not self._cached or self._cached[0] != stamp:
                self._cached = (stamp, decode_state(self.path.read_bytes(), self.path))
        return self._cached[1]

    @contextmanager
    def change(self) -> Iterator[SecurityState]:
        """A copy to change. It is stored when the block ends, unless the block raises."""
        with self._explained(), locked_folder(self.path.parent):
            before = self.path.read_bytes()
            state = decode_state(before, self.path)
            yield state
            state.version += 1
            after = encode_state(state)
            # The slack lets a full state still take revocations and renewals.
            if len(after) > MAX_STATE_BYTES and len(after) > len(before) + 64:
                raise SectorError(
                    errno.ENOSPC,
                    f"accounts and certificates are over the limit of {MAX_STATE_BYTES} bytes: "
                    "remove some first",
                )
            write_for_owner(self.path, after, 0o600)
            self._cached = None

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except SectorError:
            raise
        except FileNotFoundError as error:
            raise StateLost(
                errno.ENOENT,
                f"there is no {self.path}: make a cluster with `sector init`, "
                "or bring one back with",
            ) from error
        except OSError as error:
            raise SectorError(errno.EIO, f"cannot use {self.path}: {error.strerror}") from error
