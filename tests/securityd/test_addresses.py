"""The security server's list of addresses, and how programs learn it and find a master by it."""

import errno
import socket

import click
import pytest
import trio

from sectorfs.auth.address_book import BOOK_FILE, AddressBook
from sectorfs.auth.masters import MasterFinder
from sectorfs.base.addresses import listen, port_of
from sectorfs.cli.addresses import parse_address
from sectorfs.errors import Unreachable
from sectorfs.protocol.addresses import (
    MAX_ADDRESSES,
    AddAddresses,
    AddressList,
    AnnounceMaster,
    ListedAddress,
    RemoveAddresses,
    WatchAddresses,
)
from sectorfs.protocol.security import Event, GetCa, Revoke
from sectorfs.securityd.addresses import AddressDirectory
from sectorfs.wire.control import serve
from sectorfs.wire.identity import Peer, Role
from sectorfs.wire.rpc import Routes
from tests.support.security import refused

HEAD, STANDBY, NEW = "10.1.0.1:7501", "10.1.0.2:7501", "10.2.0.1:7501"


def announce(directory, name, host, database=""):
    peer = Peer(Role.MASTER, name, host=host)
    return directory.announce(peer, AnnounceMaster("0.0.0.0", 7501, database))


def masters_at(*addresses, version=1, former=()):
    return AddressList(version, tuple(ListedAddress(Role.MASTER, at) for at in addresses), former)


@pytest.fixture
def directory(tmp_path):
    made = AddressDirectory(tmp_path, [HEAD])
    assert announce(made, "head", "10.1.0.1", "ours") == ""
    return made


def test_masters_are_listed_as_they_join_move_and_are_revoked(directory, tmp_path):
    assert announce(directory, "head2", "::ffff:10.1.0.2") == f"announced its address, {STANDBY}"
    assert directory.for_configs() == [HEAD]
    assert announce(directory, "head", "10.2.0.1", "ours") == f"moved from {HEAD} to {NEW}"
    restarted = AddressDirectory(tmp_path, [HEAD])
    assert restarted.current().version > directory.current().version
    assert set(restarted.for_configs()) == {NEW, STANDBY}
    restarted.keep_only({"head"})
    assert restarted.current().of(Role.MASTER) == [NEW]
    assert restarted.current().former == (HEAD, STANDBY)
    announce(restarted, "head2", "10.1.0.2")
    assert restarted.current().former == (HEAD,)


def test_a_new_master_on_a_database_of_its_own_is_not_listed(directory):
    with refused("serves another database than head", errno.EEXIST):
        announce(directory, "head2", "10.1.0.2", "empty")
    assert directory.current().of(Role.MASTER) == [HEAD]
    assert announce(directory, "head3", "10.2.0.1", "ours")  # it took over at its first start
    directory.add([ListedAddress(Role.MASTER, STANDBY)])
    announce(directory, "head2", "10.1.0.2", "empty")
    assert ListedAddress(Role.MASTER, STANDBY, "head2") in directory.current().listed


def test_other_hosts_are_not_sent_to_their_own_loopback(directory):
    announce(directory, "head", "127.0.0.1", "ours")
    assert directory.current().of(Role.MASTER) == [HEAD]


def test_a_copy_of_the_cluster_does_not_list_the_masters_of_the_original(directory, tmp_path):
    announce(directory, "head2", "10.1.0.2")
    assert AddressDirectory(tmp_path, [NEW]).current().of(Role.MASTER) == [NEW]


def test_an_admin_cannot_cut_hosts_off_or_overfill_the_list(directory):
    with refused("is running", errno.EBUSY):
        directory.remove([HEAD], running={"head"})
    with refused("no master's address", errno.EBUSY):
        directory.remove([HEAD], running=())
    with refused("give another port", errno.EEXIST):
        directory.add([ListedAddress(Role.SECURITY, HEAD)])
    with refused("over the limit", errno.E2BIG):
        directory.add([ListedAddress(Role.MASTER, f"m{n}:1") for n in range(MAX_ADDRESSES)])
    assert directory.current().of(Role.MASTER) == [HEAD]


def test_what_was_learned_outlasts_a_restart_but_not_an_edit_of_the_config(tmp_path):
    def started(masters=HEAD):
        return AddressBook(tmp_path, [masters], "old:7500")

    started().learn_from_security(masters_at(HEAD), "old:7500")
    assert not (tmp_path / BOOK_FILE).exists()  # the config says it all
    running = started()
    started().learn_from_security(masters_at(NEW, version=5, former=(HEAD,)), "new:7500")
    running.reread()
    for book in (running, started()):
        book.learn_from_master(masters_at(STANDBY, version=4))
        assert (book.masters(), book.security()) == ([NEW, HEAD], ["new:7500", "old:7500"])
    assert started(STANDBY).masters() == [STANDBY]
    (tmp_path / BOOK_FILE).write_bytes(b'{"configured":["\xff')
    assert started().masters() == [HEAD]


def test_a_running_mount_follows_what_is_learned_under_a_newer_config(tmp_path):
    mount = AddressBook(tmp_path, [HEAD], "old:7500")
    AddressBook(tmp_path, [NEW], "new:7500").learn_from_security(masters_at(STANDBY), "new:7500")
    mount.reread()
    assert (mount.masters(), mount.security()) == ([HEAD, STANDBY], ["new:7500", "old:7500"])


def test_a_program_that_cannot_store_addresses_still_uses_them(tmp_path, caplog):
    book = AddressBook(tmp_path / "absent", [HEAD])
    book.learn_from_master(masters_at(HEAD, STANDBY))
    assert book.masters() == [HEAD, STANDBY]
    assert "cannot keep the cluster's addresses" in caplog.text


async def test_only_masters_announce_and_only_admins_change_the_list(realm):
    host, master = realm.issue(Role.HOST, "desk"), realm.issue(Role.MASTER, "second")
    adding = AddAddresses([ListedAddress(Role.SECURITY, "new:7500")])
    for request in (AnnounceMaster("10.1.0.2", 7501), adding, RemoveAddresses(["master:1"])):
        with refused("needs the role"):
            await realm.ask(request, host)
    await realm.ask(AnnounceMaster("10.1.0.2", 7501), master)
    await realm.ask(adding)
    assert (await realm.ask(WatchAddresses(), host)).of(Role.MASTER) == ["master:1", STANDBY]
    await realm.ask(Revoke("second"))
    await realm.ask(RemoveAddresses(["new:7500"]))
    assert (await realm.ask(WatchAddresses())).listed == masters_at("master:1").listed
    assert [entry.partition(": ")[2] for entry in await realm.audit(Event.CHANGE)] == [
        f"announced its address, {STANDBY}",
        "added the address new:7500 for the security server",
        "revoked second: master",
        "removed the address new:7500",
    ]


async def start(realm, credentials, routes=None, host="127.0.0.1"):
    listener = await listen(f"{host}:0")
    realm.nursery.start_soon(serve, listener, credentials, routes or Routes())
    return f"{host}:{port_of(listener)}"


async def find_master(realm, book, credentials):
    """Returns the address at which a master served, and the failures until then."""
    finder, found, failures = MasterFinder(credentials, book), [], []

    async def use(connection, address):
        found.append(address)
        nursery.cancel_scope.cancel()

    with trio.fail_after(30):
        async with trio.open_nursery() as nursery:
            nursery.start_soon(finder.follow)
            await finder.keep_connected(Routes(), lambda to: to.call(GetCa()), use, failures.append)
    return found[0], failures


async def test_a_host_gets_past_old_addresses_that_are_silent_or_a_strangers(realm):
    host = realm.issue(Role.HOST, "desk")
    stranger = await start(realm, realm.issue(Role.SLAVE, "node"))
    await realm.ask(AddAddresses([ListedAddress(Role.MASTER, realm.master_address)]))
    with socket.create_server(("127.0.0.1", 0)) as frozen:
        silent = f"127.0.0.1:{frozen.getsockname()[1]}"
        book = AddressBook(host.folder, [stranger], silent)
        book.learn_from_master(AddressList(1, (ListedAddress(Role.SECURITY, realm.address),)))
        address, failures = await find_master(realm, book, host)
    assert address == realm.master_address
    assert all(isinstance(failure, Unreachable) for failure in failures)  # so calls wait
    assert AddressBook(host.folder, [stranger], silent).security()[0] == realm.address


async def test_a_master_with_two_addresses_is_used_once_and_at_the_configured_one(realm):
    host = realm.issue(Role.HOST, "desk")
    second = await start(realm, realm.issue(Role.MASTER, "master"))
    book = AddressBook(host.folder, [realm.master_address])
    book.learn_from_master(masters_at(second))
    finder = MasterFinder(host, book)
    await finder.follow()
    with pytest.raises(Unreachable, match="at another address"):
        async with finder.connect(second):
            pass
    async with finder.connect(realm.master_address):
        with pytest.raises(Unreachable, match="at another address"):
            async with finder.connect(realm.master_address):
                pass


async def test_a_master_passes_the_list_on_unless_it_is_revoked(realm, tmp_path):
    its_book, routes = AddressBook(tmp_path), Routes()
    its_book.learn_from_security(masters_at("standby:1", version=1 << 62), "")
    routes.add(WatchAddresses, its_book.watch)
    address = await start(realm, realm.issue(Role.MASTER, "other"), routes)
    host = realm.issue(Role.HOST, "desk")
    finder = MasterFinder(host, book := AddressBook(host.folder, [address]))
    await finder.follow()
    with trio.fail_after(30):
        async with finder.connect(address):
            while book.masters() != [address, "standby:1"]:
                await book.changed.wait()

    await realm.ask(Revoke("other"))
    finder = MasterFinder(host, book := AddressBook(host.folder, [address], realm.address))
    realm.nursery.start_soon(finder.follow)
    with pytest.raises(Unreachable, match="is revoked"):
        async with finder.connect(address):
            pass
    assert book.masters() == [address, "master:1"]


@pytest.mark.parametrize(
    ("typed", "meant"),
    [
        (" Head.Example.org\r", ("head.example.org", None)),
        ("10.2.0.1:7501", ("10.2.0.1", 7501)),
        ("FD00:0::1", ("fd00::1", None)),
        ("[fd00::1]:7501", ("fd00::1", 7501)),
    ],
)
def test_an_address_is_read_as_people_type_it(typed, meant):
    assert parse_address(typed) == meant


@pytest.mark.parametrize(
    "typed", ["", "10.2.0.300", "10.2.0", "0.0.0.0", "a:0", "a:70000", "a,b", "http://a", "a/16"]
)
def test_what_is_no_address_is_refused(typed):
    with pytest.raises(click.UsageError, match="is not a host's address"):
        parse_address(typed)
