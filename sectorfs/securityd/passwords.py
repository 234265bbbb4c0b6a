"""Argon2id hashing in threads, with a bound on the memory and the queue that it may take."""

import errno
import unicodedata
from collections.abc import Callable
from typing import TypeVar

import argon2
import trio

from sectorfs.errors import SectorError

MIN_LENGTH = 8
MAX_LENGTH = 1024
HASHES_AT_ONCE = 2  # each takes 64 MiB
MAX_WAITING = 64

Result = TypeVar("Result")


class Passwords:
    """Hashes and verifies passwords, a few at a time."""

    def __init__(self) -> None:
        self._hasher = argon2.PasswordHasher()
        self._limiter = trio.CapacityLimiter(HASHES_AT_ONCE)
        self._pending = 0

    async def hash(self, password: str) -> str:
        if not MIN_LENGTH <= len(password) <= MAX_LENGTH:
            raise SectorError(
                errno.EINVAL, f"a password has from {MIN_LENGTH} to {MAX_LENGTH} characters"
            )
        return await self._in_turn(lambda: self._hasher.hash(_normal(password)))

    async def matches(self, password: str, stored: str | None) -> bool:
        def verify() -> bool:
            if stored is None:  # takes as long, so that the time does not tell who has an account
                self._hasher.hash(_normal(password))
                return False
            try:
                return self._hasher.verify(stored, _normal(password))
            except argon2.exceptions.VerifyMismatchError:
                return False

        return await self._in_turn(verify)

    async def _in_turn(self, work: Callable[[], Result]) -> Result:
        if self._pending >= HASHES_AT_ONCE + MAX_WAITING:
            raise SectorError(errno.EBUSY, f"over the limit of {MAX_WAITING} waiting logins: retry")
        self._pending += 1
        try:
            return await trio.to_thread.run_sync(work, limiter=self._limiter)
        finally:
            self._pending -= 1


def _normal(password: str) -> str:
    """Keyboards differ in how they encode an accented letter."""
    return unicodedata.normalize("NFC", password)
