"""What a slave serves and refuses on its bulk connections."""

import errno
import fcntl
import os
import resource
import socket
import time
from contextlib import ExitStack, closing

import psutil
import pytest

from sectorfs.auth.tickets import MasterSigner
from sectorfs.dataplane.blobs import Blobs
from sectorfs.dataplane.extents import open_extent_io
from sectorfs.dataplane.read import AllDamaged
from sectorfs.errors import ProtocolError, SectorError, Unreachable
from sectorfs.protocol import data
from sectorfs.protocol.cluster import SMALL_EXTENT, DeleteExtents
from sectorfs.protocol.extents import MAX_EXTENT
from sectorfs.slave.server.listener import MAX_CONNECTIONS_PER_SOURCE
from sectorfs.slave.volume.records import CatalogEntry
from sectorfs.wire.bulk import dial_locally, dial_tcp
from sectorfs.wire.identity import Role
from tests.support.slaves import open_rig, until


async def dial(rig, local=True):
    info = rig.slaves[0].info
    if local:
        return closing(dial_locally(info.socket, "the slave"))
    return closing(await dial_tcp(info.host, info.port, rig.io.links.credentials, "the slave"))


async def refusal(channel, request, content=b""):
    with pytest.raises(SectorError) as raised:
        await channel.run(channel.call(request, content))
    return raised.value.errno


@pytest.mark.parametrize("local", [True, False], ids=["unix", "tls"])
async def test_only_a_valid_ticket_or_grant_gets_through(tmp_path, local):
    stranger, now = MasterSigner(os.urandom(32)), time.time()
    async with open_rig(tmp_path) as rig:
        extent, other = await rig.write(bytes(1 << 20)), await rig.write(bytes(1 << 20))
        forged = stranger.ticket(extent.id, 0, extent.length, now)
        grant = rig.grant()
        with await dial(rig, local) as channel:
            for ticket in (None, forged, rig.ticket(other), rig.ticket(extent, 0, 9)):
                request = data.Read([data.Range(extent.id, 0, 10, ticket)])
                assert await refusal(channel, request) == errno.EACCES
            for ticket in (forged, rig.ticket(other)):
                assert await refusal(channel, data.Share(extent.id, ticket)) == errno.EACCES
            for request in (
                data.Write(grant.id + bytes(8), 3, stranger.grant(grant.id, now)),
                data.Write(bytes(16), 3, grant),
            ):
                assert await refusal(channel, request, b"abc") == errno.EACCES
            await channel.run(channel.call(data.Write(grant.id + bytes(8), 3, grant), b"abc"))
        assert len(await rig.slaves[0].extents()) == 3


async def test_a_descriptor_is_read_only_and_only_for_a_ticket_to_all_behind_it(tmp_path):
    async with open_rig(tmp_path) as rig:
        large, packed = await rig.write(bytes(SMALL_EXTENT + 1)), await rig.write(b"beside others")
        with await dial(rig) as channel:
            for extent, ticket in (
                (large, rig.ticket(large, 1)),
                (large, rig.ticket(large, 0, SMALL_EXTENT)),
                (packed, rig.ticket(packed)),
            ):
                assert await channel.run(channel.call(data.Share(extent.id, ticket))) is None
                with pytest.raises(ProtocolError):
                    channel.take_descriptor()
            shared = await channel.run(channel.call(data.Share(large.id, rig.ticket(large))))
            with open(channel.take_descriptor(), "rb") as file:
                assert fcntl.fcntl(file, fcntl.F_GETFL) & os.O_ACCMODE == os.O_RDONLY
                assert (
                    os.fstat(file.fileno()).st_size == CatalogEntry(large.id, shared.length, 0).size
                )
                assert os.fstat(file.fileno()).st_mode & 0o077 == 0


async def test_a_write_may_be_repeated_but_never_changes_an_extent(tmp_path):
    async with open_rig(tmp_path) as rig:
        grant = rig.grant()
        with await dial(rig) as channel:
            for size in (10, SMALL_EXTENT + 1):
                request = data.Write(grant.id + os.urandom(8), size, grant)
                first = await channel.run(channel.call(request, b"a" * size))
                assert await refusal(channel, request, b"b" * size) == errno.EEXIST
                assert await channel.run(channel.call(request, b"a" * size)) == first


async def test_nonsense_ends_that_connection_only(tmp_path):
    async with open_rig(tmp_path) as rig:
        extent, grant = await rig.write(b"kept"), rig.grant()
        for request in (
            DeleteExtents([extent.id]),
            data.Write(grant.id + bytes(8), MAX_EXTENT + 1, grant),
            data.Write(grant.id + bytes(8), 5, grant, source=[(0, 5)]),
            data.Read([data.Range(extent.id, 0, 1, None)] * (data.MAX_RANGES + 1)),
        ):
            with await dial(rig) as channel:
                assert await refusal(channel, request) == errno.EPROTO
        with await dial(rig) as channel, pytest.raises((ProtocolError, Unreachable)):
            await channel.run(channel.send(b"GET / HTTP/1.1\r\n\r\n"))
            await channel.run(channel.answer_to(data.Probe()))
        assert await rig.read(extent) == b"kept"


async def test_connections_past_the_limit_are_refused_until_others_close(tmp_path):
    most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    async with open_rig(tmp_path) as rig:
        slave = psutil.Process(rig.slaves[0].process.pid)
        with ExitStack() as crowd:
            for _ in range(MAX_CONNECTIONS_PER_SOURCE):
                channel = crowd.enter_context(await dial(rig))
                await channel.run(channel.call(data.Probe()))
            with await dial(rig) as channel:
                assert await refusal(channel, data.Probe()) == errno.EMFILE
        await until(lambda: slave.num_threads() < 20)
        assert await rig.read(await rig.write(b"again")) == b"again"


async def test_a_socket_is_used_only_if_the_slaves_user_holds_it_on_this_kernel(tmp_path):
    async with open_rig(tmp_path) as rig:
        _, boot, uid, name = rig.slaves[0].info.socket.split("/")
    for address in (f"sector/{boot}/{int(uid) + 1}/{name}", f"sector/elsewhere/{uid}/{name}"):
        with socket.socket(socket.AF_UNIX) as squatter:
            squatter.bind("\0" + address)
            squatter.listen()
            assert dial_locally(address, "the slave") is None


async def test_blobs_are_for_masters_and_outlast_a_restart_with_no_master(tmp_path):
    content = os.urandom(data.MAX_BLOB)
    async with open_rig(tmp_path) as rig, open_extent_io(rig.credentials(Role.MASTER, "m")) as io:
        (slave,) = rig.slaves
        blobs = Blobs(io, "127.0.0.1", slave.info.port)
        for name in ("log-1", "log-2", "log-3"):
            await blobs.put(name, content)
        await blobs.delete(["log-2", "never-there"])
        with pytest.raises(SectorError, match="needs the role master"):
            await Blobs(rig.io, "127.0.0.1", slave.info.port).get("log-1")
        with await dial(rig) as channel:
            assert await refusal(channel, data.ListBlobs()) == errno.EACCES
        with pytest.raises(SectorError, match="cannot be a blob's name"):
            await blobs.get("../store.json")

        slave.kill()
        (slave.data / "blobs" / "log-3").write_bytes(content)
        rig.serving = False
        slave.launch()
        await until(lambda: slave.info.socket != slave.registration.socket)
        blobs = Blobs(io, "127.0.0.1", slave.registration.port)
        assert await blobs.names() == ["log-1", "log-3"]
        assert await blobs.get("log-1") == content
        with pytest.raises(SectorError, match="fails its checksum"):
            await blobs.get("log-3")


@pytest.mark.parametrize("local", [True, False], ids=["unix", "tls"])
async def test_a_read_takes_each_block_from_a_copy_in_which_it_is_sound(tmp_path, local):
    content = os.urandom(1 << 20)
    async with open_rig(tmp_path, 2, local=local) as rig:
        extent = await rig.write(content)
        for slave, position in zip(rig.slaves, (100_000, 120_000), strict=True):
            slave.flip(content[position : position + 64])
        assert await rig.read(extent) == content
        rig.slaves[0].flip(content[120_000:120_064])
        with pytest.raises(AllDamaged):
            await rig.read(extent)
