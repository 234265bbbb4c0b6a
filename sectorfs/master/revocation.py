"""A revoked master stops, so that a standby can take the database over."""

import errno

import trio
from cryptography import x509

from sectorfs.auth.address_book import AddressBook
from sectorfs.auth.credentials import lineage_of
from sectorfs.auth.masters import MasterFinder
from sectorfs.base.locations import IDENTITY_FILE
from sectorfs.base.tasks import open_background
from sectorfs.errors import SectorError
from sectorfs.wire.tls import Credentials


async def stop_when_revoked(
    credentials: Credentials,
    addresses: AddressBook,
    task_status: trio.TaskStatus[None] = trio.TASK_STATUS_IGNORED,
) -> None:
    """Raises then, and on every later start, whether or not the security server is up.

    Until then it also keeps `addresses` up to date.
    """
    masters = MasterFinder(credentials, addresses)
    credentials.server_context()  # says so if the file is damaged
    pem = (credentials.folder / IDENTITY_FILE).read_bytes()
    own = lineage_of(x509.load_pem_x509_certificate(pem).serial_number)
    try:
        async with open_background() as nursery:
            nursery.start_soon(masters.follow)
            await masters.asked.wait()
            if own in masters.revoked.lineages:
                raise SectorError(
                    errno.EKEYREVOKED,
                    "the certificate of this master is revoked: join again with a new token",
                )
            task_status.started()
            await trio.sleep_forever()
    except SectorError:
        masters.revoked.add([own])
        raise
