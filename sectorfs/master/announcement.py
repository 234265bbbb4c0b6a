"""A master tells the security server where it listens, so that no config has to name it."""

import hashlib
import logging

import trio

from sectorfs.auth.address_book import AddressBook
from sectorfs.base.backoff import Backoff
from sectorfs.base.reconnect import Reconnector
from sectorfs.errors import SectorError, Unreachable
from sectorfs.master.meta.store.store import Store
from sectorfs.master.sessions.authority import SECRET_SETTING
from sectorfs.protocol.addresses import AnnounceMaster
from sectorfs.wire.tls import Credentials

log = logging.getLogger(__name__)

SLOWEST_RETRY = 2.0


def database_id(store: Store) -> str:
    """Stays the same when the database is moved or restored, and differs for a new one."""
    return hashlib.sha256(b"database id " + (store.setting(SECRET_SETTING) or b"")).hexdigest()


async def keep_announcing(
    credentials: Credentials,
    addresses: AddressBook,
    listener: trio.SocketListener,
    database: str = "",
) -> None:
    """Runs until cancelled. It announces on each new connection: the server may be a new one."""
    host, port = listener.socket.getsockname()[:2]
    reconnector = Reconnector(Backoff(longest=SLOWEST_RETRY))

    async def announce() -> None:
        async with addresses.connect_security(credentials) as (server, _):
            await server.call(AnnounceMaster(host, port, database))
            reconnector.worked()
            await server.closed.wait()

    def note_failure(error: SectorError) -> None:
        if not isinstance(error, Unreachable) and reconnector.is_news(error):
            log.warning("other hosts are not told of this master: %s", error)

    await reconnector.run(announce, note_failure)
