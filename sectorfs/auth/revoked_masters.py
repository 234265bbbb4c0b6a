"""Avoiding revoked masters. Such a master cannot be trusted to report its own revocation.

The list comes from the security server, and from the other masters. It is stored beside the
credentials, so it still applies while that server is down, and nothing waits long for an answer.
"""

import logging
from collections.abc import Iterable
from pathlib import Path

import msgspec

from sectorfs.auth.credentials import lineage_of, write_for_owner
from sectorfs.auth.guard import ConnectionGuard
from sectorfs.errors import Unreachable
from sectorfs.wire.identity import Peer
from sectorfs.wire.tls import Credentials

log = logging.getLogger(__name__)

LIST_FILE = "revoked-masters.json"


class RevokedMasters:
    """The list of revoked masters, and the guard that ends the connections to them."""

    def __init__(self, credentials: Credentials) -> None:
        self._file = credentials.folder / LIST_FILE
        self.lineages = _read(self._file)
        self.guard = ConnectionGuard(self.check, lambda peer, why: log.warning("%s", why))

    def check(self, peer: Peer) -> None:
        """Safe in any thread. Raises Unreachable, so that callers wait for another master."""
        if lineage_of(peer.serial) in self.lineages:
            raise Unreachable(f"the certificate of the {peer} is revoked, so it is not used")

    def add(self, lineages: Iterable[int]) -> None:
        self._keep(self.lineages.union(lineages))

    def replace(self, lineages: Iterable[int]) -> None:
        """For the security server's list, so that a dishonest master's claims do not last."""
        self._keep(frozenset(lineages))

    def _keep(self, lineages: frozenset[int]) -> None:
        if lineages == self.lineages:
            return
        self.lineages = lineages
        self.guard.review()
        try:
            write_for_owner(self._file, msgspec.json.encode(sorted(lineages)), 0o644)
        except OSError as error:
            log.warning("cannot keep the list of revoked masters in %s: %s", self._file, error)


def _read(file: Path) -> frozenset[int]:
    try:
        return msgspec.json.decode(file.read_bytes(), type=frozenset[int])
    except FileNotFoundError:
        return frozenset()
    except (OSError, msgspec.DecodeError) as error:
        log.warning("cannot read the list of revoked masters in %s: %s", file, error)
        return frozenset()
