"""python -m sphered.spe CONFIG"""

from sectorfs.base import metrics
from sectorfs.base.addresses import listen, port_of
from sectorfs.base.config import ClientConfig
from sectorfs.base.metrics import Metric
from sectorfs.base.service import notify_ready, run_service
from sectorfs.base.tasks import open_background
from sectorfs.client.session.client import FOREVER, open_client
from sectorfs.protocol.sessions import Announce
from sectorfs.wire.control import serve
from sectorfs.wire.tls import Credentials
from sphered.spe.config import SpeConfig
from sphered.spe.host import open_host


async def main(config: SpeConfig) -> None:
    async def report() -> list[Metric]:
        return [Metric.of_connection(client.session.connection is not None), *host.metrics()]

    listener = await listen(config.listen)
    announce = Announce(port_of(listener), config.slave)
    masters = ClientConfig(config.masters, config.credentials, config.security)
    async with (
        open_client(masters, patience=FOREVER) as client,
        open_host(config, client.extents) as host,
        open_background() as nursery,
    ):
        nursery.start_soon(host.revocations.follow, client.call)
        client.session.on_connected.append(lambda connection: connection.call(announce))
        await client.call(announce, seconds=FOREVER)
        notify_ready()
        with metrics.reporting(report):
            await serve(listener, Credentials(config.credentials), host.routes, handle=host.attend)


run_service(SpeConfig, main)
