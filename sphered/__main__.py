"""sphered: runs the jobs whose specs are dropped into `.jobs`."""

from sectorfs import metrics
from sectorfs.client.client import FOREVER, open_client
from sectorfs.config import ClientConfig
from sectorfs.service import run_service
from sectorfs.wire.tasks import open_background
from sphered.config import SpheredConfig
from sphered.spool.spool import Spool

MASTER_PATIENCE = 600.0  # seconds for which jobs outlast the master's absence


async def main(config: SpheredConfig) -> None:
    access = ClientConfig(
        config.masters, config.credentials, config.security, deadline=MASTER_PATIENCE
    )
    async with open_client(access, patience=FOREVER) as client, open_background() as nursery:
        spool = Spool(config, client, nursery)
        with metrics.reporting(spool.metrics):
            await spool.run()


if __name__ == "__main__":
    run_service(SpheredConfig, main)
