"""Tickets, grants, receipts and handles: claims signed with a key that only the master and the
slaves hold. Each kind signs under its own label, so one can never pass for another.

A key starts with its generation, and so does a signature. The master moves to the next generation
when a slave is revoked, which makes the key that slave holds useless.
"""

import errno
import hashlib
import hmac
import struct

from sectorfs.errors import SectorError
from sectorfs.protocol.extents import (
    EXTENT_ID_BYTES,
    GRANT_ID_BYTES,
    Grant,
    NewExtent,
    Receipt,
    Ticket,
)
from sectorfs.protocol.sessions import Handle

KEY_BYTES = 32
TICKET_SECONDS = 600
_GENERATION_BYTES = 2
_MAC_BYTES = 16


class Signer:
    """Signs and checks claims with one key. A slave gets that key from the master."""

    def __init__(self, key: bytes) -> None:
        self.slave_key = key

    def ticket(self, extent: bytes, start: int, end: int, now: float) -> Ticket:
        expires = int(now) + TICKET_SECONDS
        return Ticket(start, end, expires, self._sign(b"ticket", extent, start, end, expires))

    def check_ticket(
        self, ticket: Ticket | None, extent: bytes, start: int, end: int, now: float
    ) -> None:
        if ticket is None or not ticket.start <= start <= end <= ticket.end:
            raise SectorError(errno.EACCES, f"no ticket covers bytes {start} to {end}")
        self._check(ticket.signature, b"ticket", extent, ticket.start, ticket.end, ticket.expires)
        if ticket.expires < now:
            raise SectorError(errno.EKEYEXPIRED, "the ticket has expired")

    def grant(self, grant_id: bytes, now: float) -> Grant:
        expires = int(now) + TICKET_SECONDS
        return Grant(grant_id, expires, self._sign(b"grant", grant_id, expires))

    def check_grant(self, grant: Grant, extent: bytes, now: float) -> None:
        if len(extent) != EXTENT_ID_BYTES or extent[:GRANT_ID_BYTES] != grant.id:
            raise SectorError(errno.EACCES, "the grant does not cover this extent")
        self._check(grant.signature, b"grant", grant.id, grant.expires)
        if grant.expires < now:
            raise SectorError(errno.EKEYEXPIRED, "the grant has expired")

    def receipt(
        self, slave: int, extent: bytes, length: int, checksum: int, synced: bool
    ) -> Receipt:
        return Receipt(slave, self._sign(b"receipt", extent, slave, length, checksum, synced))

    def check_receipts(self, extent: NewExtent) -> None:
        for receipt in extent.receipts:
            claims = (receipt.slave, extent.length, extent.checksum, extent.synced)
            self._check(receipt.signature, b"receipt", extent.id, *claims)

    def handle(
        self, session: bytes, number: int, ino: int, readable: bool, writable: bool, uid: int
    ) -> Handle:
        claims = (number, ino, readable, writable, uid)
        return Handle(*claims, self._sign(b"handle", session, *claims))

    def check_handle(self, handle: Handle, session: bytes) -> None:
        claims = (handle.number, handle.ino, handle.readable, handle.writable, handle.uid)
        self._check(handle.signature, b"handle", session, *claims)

    def _sign(self, label: bytes, subject: bytes, *numbers: int) -> bytes:
        return _signature(self.slave_key, label, subject, numbers)

    def _check(self, signature: bytes, label: bytes, subject: bytes, *numbers: int) -> None:
        if len(signature) == _GENERATION_BYTES + _MAC_BYTES:
            key = self._key_for(label, signature[:_GENERATION_BYTES])
            if hmac.compare_digest(signature, _signature(key, label, subject, numbers)):
                return
        raise SectorError(errno.EACCES, f"the {label.decode()} is not valid")

    def _key_for(self, label: bytes, generation: bytes) -> bytes:
        if not self.slave_key.startswith(generation):
            raise SectorError(errno.EKEYEXPIRED, f"the {label.decode()} is of a replaced key")
        return self.slave_key


class MasterSigner(Signer):
    """The master's signer, which derives each generation's key from a secret that no slave sees."""

    def __init__(self, secret: bytes, generation: int = 0) -> None:
        self._secret = secret
        self._handle_key = bytes(_GENERATION_BYTES) + secret
        self.use_generation(generation)

    def use_generation(self, generation: int) -> None:
        self.slave_key = self._derive(
            (generation % 256**_GENERATION_BYTES).to_bytes(_GENERATION_BYTES)
        )

    def _sign(self, label: bytes, subject: bytes, *numbers: int) -> bytes:
        key = self._handle_key if label == b"handle" else self.slave_key
        return _signature(key, label, subject, numbers)

    def _key_for(self, label: bytes, generation: bytes) -> bytes:
        if label == b"handle":
            return self._handle_key
        if label == b"receipt" and not self.slave_key.startswith(generation):
            # A write that was under way must still commit.
            return self._derive(generation)
        return super()._key_for(label, generation)

    def _derive(self, generation: bytes) -> bytes:
        size = KEY_BYTES - _GENERATION_BYTES
        return generation + hashlib.blake2b(generation, key=self._secret, digest_size=size).digest()


def _signature(key: bytes, label: bytes, subject: bytes, numbers: tuple[int, ...]) -> bytes:
    try:
        claims = struct.pack(f">{len(numbers)}Q", *numbers) + subject
    except struct.error:
        raise SectorError(errno.EACCES, f"the {label.decode()} is not valid") from None
    mac = hashlib.blake2b(claims, key=key, person=label, digest_size=_MAC_BYTES).digest()
    return key[:_GENERATION_BYTES] + mac
