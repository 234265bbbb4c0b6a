"""The recovery key, and backups sealed so that only it opens them.

The cluster's id and its CA's key derive from the recovery key. So its holder can prove to the
slaves that it may fetch the backup, when nothing else of the first host is left. The public half
is known only to the security server and the masters, so a slave cannot forge a backup either.
"""

import base64
import errno
import hashlib
import os
import time
from pathlib import Path
from typing import Self

from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey, X25519PublicKey
from cryptography.hazmat.primitives.ciphers.aead import ChaCha20Poly1305

from sectorfs.auth.certificates import CA_KEY_BYTES, Issuer, new_key
from sectorfs.auth.credentials import save_credentials
from sectorfs.errors import SectorError
from sectorfs.wire.identity import Role

_SECRET_BYTES = 32
_CHECK_BYTES = 3
_EXCHANGE_BYTES = 32
_NONCE = bytes(12)  # every seal has a key of its own


class RecoveryKey:
    """The secret that an admin keeps offline, and the keys that derive from it."""

    def __init__(self, secret: bytes) -> None:
        self._secret = secret
        self._opener = X25519PrivateKey.from_private_bytes(self._derive(b"seal", _EXCHANGE_BYTES))
        self.public_key = self._opener.public_key().public_bytes_raw()
        self.cluster = self._derive(b"cluster", 8).hex()
        self.ca_key = self._derive(b"ca", CA_KEY_BYTES)

    @classmethod
    def generate(cls) -> Self:
        return cls(os.urandom(_SECRET_BYTES))

    @classmethod
    def parse(cls, text: str) -> Self:
        """Takes what `text` gave, in any letter case and grouping."""
        try:
            raw = base64.b32decode("".join(filter(str.isalnum, text)), casefold=True, map01="I")
        except ValueError:
            raw = b""
        key = cls(raw[:_SECRET_BYTES])
        if raw[_SECRET_BYTES:] != key._derive(b"check", _CHECK_BYTES):
            raise SectorError(
                errno.EINVAL, "this is not a recovery key: check it for typing mistakes"
            )
        return key

    def text(self) -> str:
        letters = base64.b32encode(self._secret + self._derive(b"check", _CHECK_BYTES)).decode()
        return "-".join(letters[start : start + 7] for start in range(0, len(letters), 7))

    def unseal(self, sealed: bytes) -> bytes:
        sender, body = sealed[:_EXCHANGE_BYTES], sealed[_EXCHANGE_BYTES:]
        try:
            shared = self._opener.exchange(X25519PublicKey.from_public_bytes(sender))
            return _cipher(shared, sender, self.public_key).decrypt(_NONCE, body, None)
        except (InvalidTag, ValueError):
            raise SectorError(
                errno.EBADMSG, "the backup is damaged, or was sealed for another recovery key"
            ) from None

    def issue_credentials(self, role: Role, name: str, folder: Path) -> None:
        """Credentials that no list records, for the length of a restore. Remove them afterwards."""
        issuer, now = Issuer(self.cluster, self.ca_key), time.time()
        private_key, public_key = new_key()
        issued = issuer.issue(role, name, 1, public_key, now)
        save_credentials(folder, issuer.own_certificate(now), private_key, issued)

    def _derive(self, purpose: bytes, size: int) -> bytes:
        return hashlib.blake2b(key=self._secret, person=purpose, digest_size=size).digest()


def seal(public_key: bytes, content: bytes) -> bytes:
    ephemeral = X25519PrivateKey.generate()
    sender = ephemeral.public_key().public_bytes_raw()
    shared = ephemeral.exchange(X25519PublicKey.from_public_bytes(public_key))
    return sender + _cipher(shared, sender, public_key).encrypt(_NONCE, content, None)


def _cipher(shared: bytes, sender: bytes, recipient: bytes) -> ChaCha20Poly1305:
    return ChaCha20Poly1305(
        hashlib.blake2b(sender + recipient, key=shared, digest_size=32).digest()
    )
