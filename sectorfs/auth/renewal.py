"""Renewing our own certificate, with a new key each time."""

import logging
import time

import trio

from sectorfs.auth.credentials import read_ca, read_identity, save_credentials
from sectorfs.protocol.security import Renew
from sectorfs.wire.control import connect
from sectorfs.wire.identity import Role
from sectorfs.wire.tls import Credentials

log = logging.getLogger(__name__)

CHECK_SECONDS = 300.0


async def keep_renewed(credentials: Credentials, security_address: str) -> None:
    """Runs until cancelled. With no address, there is nobody to renew with."""
    while True:
        try:
            if security_address:
                await renew_if_due(credentials, security_address)
        except OSError as error:
            log.warning("cannot renew the certificate in %s: %s", credentials.folder, error)
        await trio.sleep(CHECK_SECONDS)


async def renew_if_due(credentials: Credentials, security_address: str) -> None:
    if time.time() >= read_identity(credentials.folder).renew_after:
        await renew(credentials, security_address)


async def renew(credentials: Credentials, security_address: str) -> None:
    from sectorfs.auth.certificates import new_key  # slow to import, and seldom needed

    private_key, public_key = new_key()
    async with connect(security_address, credentials, Role.SECURITY) as connection:
        issued = await connection.call(Renew(public_key))
    folder = credentials.folder
    await trio.to_thread.run_sync(save_credentials, folder, read_ca(folder), private_key, issued)
    log.info("renewed the certificate in %s", folder)
