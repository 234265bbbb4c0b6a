"""Nobody uses a revoked master, whatever it says of itself and whoever else is down."""

import socket

import pytest
import trio

from sectorfs.auth import masters, revoked_masters
from sectorfs.auth.address_book import AddressBook
from sectorfs.auth.credentials import lineage_of
from sectorfs.auth.masters import MasterFinder
from sectorfs.auth.revoked_masters import RevokedMasters
from sectorfs.base.addresses import listen, port_of
from sectorfs.errors import SectorError, Unreachable
from sectorfs.protocol.security import GetCa, Revoke
from sectorfs.wire.control import serve
from sectorfs.wire.identity import Role
from sectorfs.wire.rpc import Routes
from tests.support.cluster import Cluster
from tests.support.metrics import value, wait_until_whole
from tests.support.security import refused
from tests.support.waiting import wait_for


async def serve_rogue(realm):
    """A master that takes no notice of the security server."""
    listener = await listen("127.0.0.1:0")
    realm.nursery.start_soon(serve, listener, realm.issue(Role.MASTER, "rogue"), Routes())
    return f"127.0.0.1:{port_of(listener)}"


def follow(realm, credentials, security):
    finder = MasterFinder(credentials, AddressBook(credentials.folder, security=security))
    realm.nursery.start_soon(finder.follow)
    return finder


async def assert_refused(finder, address):
    with pytest.raises(Unreachable, match="is revoked"):
        async with finder.connect(address):
            pass


async def greet(finder, address):
    async with finder.connect(address) as master:
        return await master.call(GetCa())


async def test_an_open_connection_ends_and_the_refusal_outlasts_a_frozen_server(realm, monkeypatch):
    rogue, host = await serve_rogue(realm), realm.issue(Role.HOST, "desk")
    async with follow(realm, host, realm.address).connect(rogue) as connection:
        await realm.ask(Revoke("rogue"))
        with trio.fail_after(30):
            await connection.closed.wait()
    await assert_refused(follow(realm, realm.issue(Role.HOST, "new"), realm.address), rogue)

    monkeypatch.setattr(masters, "ASKING_SECONDS", 0.1)
    with socket.create_server(("127.0.0.1", 0)) as frozen:
        restarted = follow(realm, host, f"127.0.0.1:{frozen.getsockname()[1]}")
        await assert_refused(restarted, rogue)
        assert await greet(restarted, realm.master_address) == b"desk"


async def test_a_client_without_the_security_server_hears_of_it_from_another_master(realm):
    rogue, finder = await serve_rogue(realm), follow(realm, realm.issue(Role.HOST, "desk"), "")
    async with finder.connect(realm.master_address), finder.connect(rogue) as connection:
        await realm.ask(Revoke("rogue"))
        with trio.fail_after(30):
            await connection.closed.wait()
    await assert_refused(finder, rogue)


async def test_a_login_knows_of_revoked_masters_from_the_start(realm):
    rogue = await serve_rogue(realm)
    await realm.ask(Revoke("rogue"))
    await realm.add("ana", 2001)
    await assert_refused(follow(realm, await realm.log_in("ana"), ""), rogue)


async def test_the_security_server_undoes_a_false_accusation_or_a_damaged_list(realm, monkeypatch):
    monkeypatch.setattr(masters, "ASKING_SECONDS", 30)
    host = realm.issue(Role.HOST, "desk")
    async with realm.at_master(host) as master:
        RevokedMasters(host).add([lineage_of(master.peer.serial)])
    assert await greet(follow(realm, host, realm.address), realm.master_address) == b"desk"
    (host.folder / revoked_masters.LIST_FILE).write_bytes(b"[12")
    assert await greet(follow(realm, host, realm.address), realm.master_address) == b"desk"


async def test_every_daemon_leaves_a_revoked_master_which_stops_once_it_hears():
    others = ("slave-1", "spe-1", "sphered", "mount")
    settings = {"master": {}}
    with Cluster(slaves=1, settings=settings) as cluster:
        wait_until_whole(cluster)
        cluster.stop(["master"])
        settings["master"]["security"] = f"127.0.0.1:{cluster._ports.choose(0)[0]}"
        cluster.configure()
        cluster.up()
        wait_for(lambda: all(value(cluster, each, "master_connected") for each in others))

        cluster.sector("cert", "revoke", "master")
        cluster.kill("security")
        wait_for(lambda: not any(value(cluster, each, "master_connected") for each in others))
        with refused("is revoked", Unreachable("").errno):
            async with cluster.client(patience=2):
                pass

        cluster.stop(["master"])
        cluster.start(["security"])
        settings["master"].clear()
        cluster.configure()
        for _ in range(2):  # the second time, it can only remember
            with pytest.raises(SectorError, match="is revoked"):
                cluster.start(["master"])
            cluster.stop(["security"])
