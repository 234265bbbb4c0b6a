"""`python -m sectorfs.slave CONFIG`"""

import contextlib
import errno
import functools
import os

import trio

from sectorfs.auth.address_book import AddressBook
from sectorfs.auth.credentials import read_identity
from sectorfs.auth.masters import MasterFinder
from sectorfs.auth.renewal import keep_renewed
from sectorfs.base import metrics
from sectorfs.base.addresses import listen, port_of
from sectorfs.base.service import notify_ready, run_service
from sectorfs.base.sizes import parse_size
from sectorfs.base.tasks import open_tasks
from sectorfs.dataplane.extents import open_extent_io
from sectorfs.errors import SectorError
from sectorfs.protocol.cluster import Register
from sectorfs.protocol.disks import FIRST_DISK, slave_name
from sectorfs.protocol.links import Meet
from sectorfs.slave.config import SlaveConfig
from sectorfs.slave.metrics import of_slave
from sectorfs.slave.server.listener import BulkListener
from sectorfs.slave.server.maintenance import maintain, scrub
from sectorfs.slave.server.membership import Membership, list_slaves
from sectorfs.slave.server.orders import Orders
from sectorfs.slave.server.relay import Relay
from sectorfs.slave.server.rendezvous import RendezvousServer
from sectorfs.slave.server.service import DataService
from sectorfs.slave.volume.label import LockedFolder, is_labelled
from sectorfs.slave.volume.store import ExtentStore
from sectorfs.slave.volume.store_id import StoreIdFile
from sectorfs.wire.bulk import listen_locally
from sectorfs.wire.tls import Credentials


async def main(config: SlaveConfig) -> None:
    os.umask(0o077)
    credentials = Credentials(config.credentials)
    identity = read_identity(config.credentials)
    name = slave_name(identity.name, config.disk_name)
    id_file = StoreIdFile(config.credentials, config.disk_name)
    if id_file.exists() and not is_labelled(config.data):
        if not await _is_forgotten(config, name):
            alone = slave_name(name, FIRST_DISK) if id_file.is_first_of_several() else name
            raise SectorError(
                errno.ESTALE,
                f"the store in {config.data} has vanished: mount its disk, or if the data is gone "
                f"for good, run `sector forget {alone}` and start this slave again",
            )
        id_file.check_new_disk(config.data)
    locked = LockedFolder(config.data, id_file, identity.cluster, name)
    try:
        store = ExtentStore(
            config.data, locked.label.salt, parse_size(config.capacity or 0) or None
        )
    except OSError as error:
        raise SectorError(errno.EIO, f"cannot open the store in {config.data}: {error}") from error
    with contextlib.closing(store.index):
        await _serve(config, credentials, store, locked)


async def _serve(
    config: SlaveConfig,
    credentials: Credentials,
    store: ExtentStore,
    locked: LockedFolder,
) -> None:
    tcp = await listen(config.listen)
    unix, unix_address = listen_locally()
    async with open_extent_io(credentials) as io, open_tasks() as nursery:
        service = DataService(store, Relay(io))
        masters = MasterFinder(credentials, AddressBook.of(config))
        service.revocations.masters = masters.revoked
        listener = BulkListener(service, credentials)
        rendezvous = RendezvousServer(tcp.socket.getsockname()[0], listener, credentials, nursery)
        orders = Orders(service, io)
        orders.routes.add(Meet, rendezvous.meet)
        hello = Register(
            locked.label.id,
            port_of(tcp),
            orders.vitals(),
            config.advertise,
            unix_address,
            failure_domain=config.failure_domain,
            disk=config.disk_name,
        )
        membership = Membership(service, orders, hello, config.data / "mark")
        io.use_master(membership.ask)
        nursery.start_soon(listener.serve, tcp.socket)
        nursery.start_soon(listener.serve, trio.socket.from_stdlib_socket(unix))
        nursery.start_soon(keep_renewed, credentials, masters.addresses)
        nursery.start_soon(masters.follow)
        nursery.start_soon(maintain, store, locked, membership.register_again)
        if rate := parse_size(config.scrub_rate):
            nursery.start_soon(scrub, store, rate)
        with metrics.reporting(lambda: of_slave(service, orders, membership)):
            await membership.run(masters, functools.cache(notify_ready))


async def _is_forgotten(config: SlaveConfig, name: str) -> bool:
    """Whether a master answers soon, and no longer lists this slave."""
    with contextlib.suppress(SectorError):
        return all(slave.info.name != name for slave in await list_slaves(config))
    return False


if __name__ == "__main__":
    run_service(SlaveConfig, main)
