import errno

import pytest
import trio

from sectorfs.auth import enrolment
from sectorfs.auth.credentials import fingerprint, read_identity
from sectorfs.auth.renewal import renew
from sectorfs.errors import SectorError
from sectorfs.protocol import security as protocol
from sectorfs.protocol.security import Account, AddAccount, ChangeAccount, Event, GetCa
from sectorfs.securityd import passwords, server
from sectorfs.wire.control import connect
from sectorfs.wire.identity import Role
from tests.support.security import PASSWORD, Realm, refused


async def test_a_login_is_known_to_the_master_as_soon_as_the_account_is_added(realm):
    applied = await realm.ask(AddAccount(Account("ana", 2001, 2001), PASSWORD))
    assert applied.in_force
    assert "ana" in [account.name for account in realm.authority.policy.accounts]
    login = await realm.log_in("ana")
    assert read_identity(login.folder).role is Role.ACCOUNT
    assert await realm.greet_master(login) == b"ana"


async def test_a_change_is_confirmed_only_after_the_master_has_waited_for_its_clients(realm):
    waited_under = []

    async def wait_for_clients():
        await trio.sleep(0.1)
        waited_under.append(realm.authority.policy.accounts_required)

    realm.authority.wait_for_clients = wait_for_clients
    assert (await realm.ask(protocol.ChangeRules(accounts_required=True))).in_force
    assert waited_under[-1]


async def test_a_wrong_password_and_an_unknown_name_look_alike(realm):
    await realm.add("ana", 2001)
    with refused("wrong password for 'ana', or no such account"):
        await realm.log_in("ana", "not the password")
    with refused("wrong password for 'eve', or no such account"):
        await realm.log_in("eve")


async def test_guesses_in_parallel_are_slowed_like_guesses_in_turn(realm):
    await realm.add("ana", 2001)
    codes = []

    async def guess(connection, number):
        with pytest.raises(SectorError) as caught:
            await connection.call(protocol.Login("ana", f"guess number {number}", b""))
        codes.append(caught.value.errno)

    async with (
        connect(realm.address, enrolment.Anonymous(realm.ca), Role.SECURITY) as connection,
        trio.open_nursery() as nursery,
    ):
        for number in range(8):
            nursery.start_soon(guess, connection, number)
    assert (codes.count(errno.EACCES), codes.count(errno.EAGAIN)) == (3, 5)


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (protocol.RemoveAccount("ana"), "has been removed"),
        (ChangeAccount("ana", password="another password"), "run `sector login`"),
        (ChangeAccount("ana", end_logins=True), "run `sector login`"),
        (ChangeAccount("ana", addresses=("10.0.0.0/8",)), "may not connect from 127.0.0.1"),
    ],
)
async def test_a_change_drops_live_connections_and_stops_renewal(realm, change, words):
    await realm.add("ana", 2001)
    await realm.add("bob", 2002)
    ana, bob = await realm.log_in("ana"), await realm.log_in("bob")
    async with realm.at_master(ana) as changed, realm.at_master(bob) as bystander:
        await changed.call(GetCa())
        await realm.ask(change)
        with pytest.raises(SectorError):
            await changed.call(GetCa())
        assert await bystander.call(GetCa()) == b"bob"
    with refused(words):
        await realm.greet_master(ana)
    with refused(words):
        await renew(ana, realm.book(ana))


async def test_an_old_login_is_nothing_to_a_new_account_of_that_name(realm):
    await realm.add("ana", 2001)
    old = await realm.log_in("ana")
    await realm.ask(protocol.RemoveAccount("ana"))
    await realm.add("ana", 2001)
    with refused("has ended"):
        await realm.greet_master(old)
    assert realm.authority.policy.barred_uids == []


async def test_an_account_logs_in_only_from_its_addresses(realm):
    await realm.add("ana", 2001, addresses=("10.0.0.0/8",))
    for password in (PASSWORD, "a wrong guess"):
        with refused("may not connect from 127.0.0.1"):
            await realm.log_in("ana", password)
    await realm.ask(ChangeAccount("ana", addresses=("10.0.0.0/8", "127.0.0.1")))
    assert await realm.greet_master(await realm.log_in("ana")) == b"ana"


async def test_changing_ones_own_password_takes_the_old_one(realm):
    await realm.add("ana", 2001)
    stranger = enrolment.Anonymous(realm.ca)
    with refused("wrong password"):
        await realm.ask(protocol.ChangePassword("ana", "a guess", "the new password"), stranger)
    await realm.ask(protocol.ChangePassword("ana", PASSWORD, "caf\u00e9 au lait"), stranger)
    with refused("wrong password"):
        await realm.log_in("ana")
    assert await realm.greet_master(await realm.log_in("ana", "cafe\u0301 au lait")) == b"ana"


@pytest.mark.parametrize(
    ("account", "password", "words", "code"),
    [
        (Account("root", 0, 5), PASSWORD, "from 1 to", errno.EINVAL),
        (Account("wheel", 5, 5, (0,)), PASSWORD, "from 1 to", errno.EINVAL),
        (Account("nobody", 65534, 5), PASSWORD, "squashed", errno.EINVAL),
        (Account("a b\n", 5, 5), PASSWORD, "is not a name", errno.EINVAL),
        (Account("ana", 5, 5), PASSWORD, "exists already", errno.EEXIST),
        (Account("twin", 2001, 5), PASSWORD, "exists already", errno.EEXIST),
        (Account("bob", 5, 5), "short", "from 8 to 1024 characters", errno.EINVAL),
        (Account("bob", 5, 5, read=("/a/../b",)), PASSWORD, "not a folder's path", errno.EINVAL),
        (Account("bob", 5, 5, addresses=("10.0.0.300",)), PASSWORD, "such as", errno.EINVAL),
        (Account("bob", 5, 5, tuple(range(1, 1026))), PASSWORD, "limit of 1024", errno.E2BIG),
    ],
)
async def test_a_bad_account_is_refused_and_nothing_changes(realm, account, password, words, code):
    await realm.add("ana", 2001)
    before = (realm.data / "state.json").read_bytes()
    with refused(words, code):
        await realm.ask(AddAccount(account, password))
    assert (realm.data / "state.json").read_bytes() == before


async def test_no_password_is_sent_to_another_clusters_server(realm, tmp_path):
    other = Realm(tmp_path / "other", realm.nursery)
    assert await enrolment.fetch_ca(realm.address, fingerprint(realm.ca).upper()) == realm.ca
    with refused("not the expected cluster's"):
        await enrolment.fetch_ca(realm.address, fingerprint(other.ca))
    with pytest.raises(SectorError):
        await enrolment.log_in(realm.address, other.ca, "ana", PASSWORD, tmp_path / "login")
    assert await realm.audit(Event.REFUSAL) == []


async def test_a_stranger_cannot_hold_a_connection_open(realm, monkeypatch):
    monkeypatch.setattr(server, "ANONYMOUS_SECONDS", 0.05)
    async with connect(realm.address, enrolment.Anonymous(realm.ca), Role.SECURITY) as connection:
        with trio.fail_after(30):
            await connection.closed.wait()


async def test_only_so_many_hashes_wait_their_turn(realm):
    hasher, outcomes = passwords.Passwords(), []

    async def check():
        try:
            outcomes.append(await hasher.matches("a password", None))
        except SectorError as error:
            outcomes.append(error.errno)

    room = passwords.HASHES_AT_ONCE + passwords.MAX_WAITING
    async with trio.open_nursery() as nursery:
        for _ in range(room + 5):
            nursery.start_soon(check)
    assert (outcomes.count(False), outcomes.count(errno.EBUSY)) == (room, 5)


async def test_the_audit_log_has_logins_refusals_and_changes_but_no_password(realm):
    await realm.add("ana", 2001)
    await realm.log_in("ana")
    with refused("wrong password"):
        await realm.log_in("ana", "a mistyped secret")
    (change,), (login,), (refusal,) = [
        await realm.audit(event) for event in (Event.CHANGE, Event.LOGIN, Event.REFUSAL)
    ]
    assert change.startswith("admin 'admin' at 127.0.0.1: added the account ana: uid 2001")
    assert login == "account 'ana' at 127.0.0.1: logged in"
    assert "wrong password for 'ana'" in refusal
    for path in realm.data.iterdir():
        assert path.stat().st_mode & 0o077 == 0
        assert PASSWORD.encode() not in path.read_bytes()
        assert b"mistyped" not in path.read_bytes()


async def test_a_change_that_no_master_has_confirmed_says_so(tmp_path, nursery):
    alone = Realm(tmp_path, nursery)
    await nursery.start(alone.serve)
    assert not (await alone.ask(protocol.ChangeRules(accounts_required=True))).in_force
    await nursery.start(alone.serve_master)
    assert alone.authority.policy.accounts_required
