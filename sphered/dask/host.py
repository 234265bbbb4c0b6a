"""The SPE host on a Dask worker. It dials sphered, and ends with that connection or the worker."""

import socket
import sys
from pathlib import Path

import msgspec
import trio

from sectorfs.base.atomic import write_atomically
from sectorfs.base.config import BadConfig, explain
from sectorfs.base.locations import CA_FILE, IDENTITY_FILE
from sectorfs.base.tasks import open_background
from sectorfs.dataplane.extents import open_extent_io
from sectorfs.errors import SectorError
from sectorfs.wire.control import dial
from sectorfs.wire.identity import Role
from sectorfs.wire.rpc import Connection
from sectorfs.wire.tls import Credentials
from sphered.dask.messages import Introduce, Introduction
from sphered.dask.tasks import HostSettings
from sphered.spe.config import SpeConfig
from sphered.spe.host import open_host

KEYS = "credentials"


def slave_beside(name: str, rank: int, slaves: dict[str, str]) -> str:
    """A slave on this host: the worker's namesake, or else each in turn."""
    here = sorted(slave for slave, address in slaves.items() if _is_own(address))
    if name in here:
        return name
    return here[rank % len(here)] if here else ""


def _is_own(address: str) -> bool:
    try:
        family, kind, _, _, place = socket.getaddrinfo(address, 0, type=socket.SOCK_DGRAM)[0]
        with socket.socket(family, kind) as probe:
            probe.bind(place)
    except OSError:
        return False
    return True


def _configure(setup: HostSettings) -> SpeConfig:
    invitation, keys = setup.invitation, Path(setup.folder) / KEYS
    keys.mkdir(0o700)
    write_atomically(keys / CA_FILE, invitation.ca)
    write_atomically(keys / IDENTITY_FILE, invitation.identity, 0o600)
    table = {
        "slave": slave_beside(setup.name, setup.rank, invitation.slaves),
        "slots": setup.slots,
        **setup.settings,
        "masters": [],
        "credentials": keys,
        "data": Path(setup.folder) / "data",
    }
    try:
        return msgspec.convert(table, SpeConfig, dec_hook=lambda _, path: Path(path))
    except ValueError as error:
        why = explain(error, SpeConfig, table)
        raise BadConfig(f"under `sphere` in Dask's configuration: {why}") from error


async def _end_with_worker(scope: trio.CancelScope) -> None:
    await trio.lowlevel.wait_readable(sys.stdin)
    scope.cancel()


async def main(setup: HostSettings) -> None:
    config, invitation = _configure(setup), setup.invitation
    credentials = Credentials(config.credentials)

    async def introduce(request: Introduce, connection: Connection) -> Introduction:
        return Introduction(invitation.secret, setup.name, config.slave)

    async with (
        open_extent_io(credentials) as io,
        open_host(config, io, for_all_users=True) as host,
        open_background() as nursery,
    ):
        nursery.start_soon(_end_with_worker, nursery.cancel_scope)
        host.routes.add(Introduce, introduce)
        await host.attend(await dial(invitation.address, credentials, Role.SPHERED, host.routes))


if __name__ == "__main__":
    given = msgspec.json.decode(sys.stdin.buffer.readline(), type=HostSettings)
    try:
        trio.run(main, given)
    except SectorError as failure:
        sys.exit(str(failure))
    finally:  # a worker that was killed cannot do this
        (Path(given.folder) / KEYS / IDENTITY_FILE).unlink(missing_ok=True)
