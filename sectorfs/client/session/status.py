"""Asking the master for all that `sector status` shows."""

from msgspec.structs import replace

from sectorfs.client.session.client import Client
from sectorfs.protocol.cluster import GetStatus
from sectorfs.protocol.links import ListLinks
from sectorfs.protocol.services import GetRoster, StatusReport


async def fetch_status(client: Client, seconds: float | None = None) -> StatusReport:
    """The report's `cluster` has all the warnings, the roster's included."""
    cluster = await client.call(GetStatus(), seconds=seconds)
    links = await client.call(ListLinks(), seconds=seconds)
    roster = await client.call(GetRoster(), seconds=seconds)
    return StatusReport(
        replace(cluster, warnings=cluster.warnings + roster.warnings), links, roster
    )
