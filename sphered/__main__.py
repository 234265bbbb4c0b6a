"""sphered: runs the jobs whose specs are dropped into `.jobs`."""

from sectorfs.base import metrics
from sectorfs.base.config import ClientConfig
from sectorfs.base.service import run_service
from sectorfs.base.tasks import open_background
from sectorfs.client.session.client import FOREVER, open_client
from sphered.daemon.spool import Spool
from sphered.model.config import SpheredConfig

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
