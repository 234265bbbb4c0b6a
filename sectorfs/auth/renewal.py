"""Renewing our own certificate, with a new key each time."""

import logging
import time

import trio

from sectorfs.auth.address_book import AddressBook
from sectorfs.auth.credentials import read_ca, read_identity, save_credentials
from sectorfs.protocol.security import Renew
from sectorfs.wire.tls import Credentials

log = logging.getLogger(__name__)

CHECK_SECONDS = 300.0


async def keep_renewed(credentials: Credentials, addresses: AddressBook) -> None:
    """Runs until cancelled. With no address, there is nobody to renew with."""
    while True:
        try:
            if addresses.security():
                await renew_if_due(credentials, addresses)
        except OSError as error:
            log.warning("cannot renew the certificate in %s: %s", credentials.folder, error)
        await trio.sleep(CHECK_SECONDS)


async def renew_if_due(credentials: Credentials, addresses: AddressBook) -> None:
    if time.time() >= read_identity(credentials.folder).renew_after:
        await renew(credentials, addresses)


async def renew(credentials: Credentials, addresses: AddressBook) -> None:
    from sectorfs.auth.certificates import new_key  # slow to import, and seldom needed

    private_key, public_key = new_key()
    async with addresses.connect_security(credentials) as (connection, _):
        issued = await connection.call(Renew(public_key))
    folder = credentials.folder
    await trio.to_thread.run_sync(save_credentials, folder, read_ca(folder), private_key, issued)
    log.info("renewed the certificate in %s", folder)
