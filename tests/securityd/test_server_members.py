import errno
import ssl
import time

import pytest
import trio

from sectorfs.auth import enrolment, renewal
from sectorfs.auth.certificates import DAY
from sectorfs.auth.credentials import fingerprint, read_identity
from sectorfs.auth.recovery import RecoveryKey
from sectorfs.auth.revocations import Revocations
from sectorfs.auth.tokens import JOIN_ROLES, Token
from sectorfs.base.addresses import listen, port_of
from sectorfs.base.atomic import write_atomically
from sectorfs.base.locations import IDENTITY_FILE
from sectorfs.base.tasks import open_background
from sectorfs.errors import SectorError
from sectorfs.protocol import security as protocol
from sectorfs.protocol.security import Event, GetCa, MakeToken, Revoke
from sectorfs.securityd import ca, members
from sectorfs.securityd.ca import rebuild_state
from sectorfs.securityd.state import StateFile
from sectorfs.wire.control import connect, serve
from sectorfs.wire.identity import Role
from sectorfs.wire.rpc import Routes
from sectorfs.wire.tls import Credentials
from tests.support.security import PASSWORD, Realm, refused
from tests.support.slaves import until

ADMIN_REQUESTS = [
    protocol.AddAccount(protocol.Account("eve", 5, 5), PASSWORD),
    protocol.ChangeAccount("ana", jobs=True),
    protocol.RemoveAccount("ana"),
    protocol.ChangeRules(slave_ranges=[]),
    MakeToken(Role.ADMIN, "eve", 60),
    Revoke("admin"),
    protocol.GetOverview(),
    protocol.ReadAudit(10),
]
MASTER_REQUESTS = [protocol.WatchPolicy(), protocol.ReportAudit([])]


async def make_token(realm, role, name):
    secret = await realm.ask(MakeToken(role, name, 60))
    token = Token(realm.address, role, name, bytes.fromhex(fingerprint(realm.ca)), secret)
    return Token.parse(token.text())


async def join(realm, token):
    folders = [realm.folder / f"joined-{role}-{token.name}" for role in JOIN_ROLES[token.role]]
    assert await enrolment.join(token, folders) == ["master:1"]
    return [Credentials(folder) for folder in folders]


def issue_in_the_past(realm, monkeypatch, days):
    then = time.time() - days * DAY
    with monkeypatch.context() as patch:
        patch.setattr(time, "time", lambda: then)
        return realm.issue(Role.HOST, "old")


async def test_a_token_admits_one_slave_with_its_spe_host_once(realm):
    token = await make_token(realm, Role.SLAVE, "node1")
    slave, spe = await join(realm, token)
    assert [read_identity(one.folder).role for one in (slave, spe)] == [Role.SLAVE, Role.SPE]
    assert await realm.greet_master(slave) == b"node1"
    assert (slave.folder / IDENTITY_FILE).stat().st_mode & 0o777 == 0o600
    with refused("is used up"):
        await join(realm, token)


async def test_a_token_expires_and_is_stored_only_as_a_hash(realm):
    token = await make_token(realm, Role.HOST, "desk")
    state = StateFile(realm.data).read()
    assert members.find_invitation(state, token.secret, time.time()).name == "desk"
    assert token.secret.hex() not in state.invitations
    with refused("has expired"):
        members.find_invitation(state, token.secret, time.time() + 61)


async def test_editing_a_token_gains_no_role_and_no_name(realm):
    token = await make_token(realm, Role.HOST, "desk")
    (held,) = await join(
        realm, Token(token.security, Role.ADMIN, "x", token.ca_digest, token.secret)
    )
    identity = read_identity(held.folder)
    assert (identity.role, identity.name) == (Role.HOST, "desk")


async def test_a_name_is_free_again_only_once_it_is_revoked(realm):
    first, second = [await make_token(realm, Role.HOST, "desk") for _ in range(2)]
    await join(realm, first)
    with refused("has already joined", errno.EEXIST):
        await join(realm, second)
    await realm.ask(Revoke("desk"))
    with refused("is used up"):
        await join(realm, second)
    (again,) = await join(realm, await make_token(realm, Role.HOST, "desk"))
    assert await realm.greet_master(again) == b"desk"


async def test_slaves_join_and_stay_only_within_their_ranges(realm):
    slave, spe = await join(realm, await make_token(realm, Role.SLAVE, "node1"))
    waiting = await make_token(realm, Role.SLAVE, "node2")
    async with realm.at_master(slave) as connection:
        await connection.call(GetCa())
        await realm.ask(protocol.ChangeRules(slave_ranges=["10.1.0.0/16"]))
        with pytest.raises(SectorError):
            await connection.call(GetCa())
    for attempt in (realm.greet_master(slave), realm.greet_master(spe), join(realm, waiting)):
        with refused("may not connect from 127.0.0.1"):
            await attempt
    await realm.ask(protocol.ChangeRules(slave_ranges=["10.1.0.0/16", "127.0.0.0/8"]))
    assert await realm.greet_master(slave) == b"node1"
    await join(realm, waiting)


@pytest.mark.parametrize("role", [role for role in Role if role is not Role.ANONYMOUS])
async def test_each_role_is_kept_to_its_own_requests(realm, role):
    await realm.add("ana", 2001)
    holder = await realm.log_in("ana") if role is Role.ACCOUNT else realm.issue(role, "holder")
    for needed, requests in ((Role.ADMIN, ADMIN_REQUESTS), (Role.MASTER, MASTER_REQUESTS)):
        for request in requests if role is not needed else ():
            with refused(f"needs the role {needed}"):
                await realm.ask(request, holder)


async def test_a_stranger_may_only_log_in_or_join_and_only_at_the_security_server(realm):
    stranger = enrolment.Anonymous(realm.ca)
    for request in (*ADMIN_REQUESTS, *MASTER_REQUESTS, protocol.Renew(b"")):
        with refused("needs the role"):
            await realm.ask(request, stranger)
    with refused("rejects our certificate"):
        await realm.greet_master(stranger)


async def test_a_server_of_another_role_is_not_taken_for_the_security_server(realm):
    realm.address = realm.master_address
    with refused("needs the role security"):
        await realm.ask(GetCa())


async def test_another_clusters_admin_is_nobody_here(realm, tmp_path):
    other = Realm(tmp_path / "other", realm.nursery)
    (other.admin.folder / "ca.pem").write_bytes(realm.ca)
    with refused("rejects our certificate"):
        await realm.ask(protocol.GetOverview(), other.admin)


async def test_certificates_pass_strict_verification(realm):
    assert realm.admin.client_context().verify_flags & ssl.VERIFY_X509_STRICT
    assert await realm.greet_master(realm.admin) == b"admin"


async def test_a_certificate_renews_itself_when_due_and_not_before(realm, monkeypatch):
    fresh = (realm.admin.folder / IDENTITY_FILE).read_bytes()
    await renewal.renew_if_due(realm.admin, realm.book(realm.admin))
    assert (realm.admin.folder / IDENTITY_FILE).read_bytes() == fresh

    host = issue_in_the_past(realm, monkeypatch, days=40)
    old_key = (host.folder / IDENTITY_FILE).read_text().splitlines()[2:4]
    realm.nursery.start_soon(renewal.keep_renewed, host, realm.book(host))
    with trio.fail_after(30):
        while read_identity(host.folder).renew_after < time.time():
            await trio.sleep(0.01)
    assert (host.folder / IDENTITY_FILE).read_text().splitlines()[2:4] != old_key
    assert (host.folder / IDENTITY_FILE).stat().st_mode & 0o777 == 0o600
    assert await realm.greet_master(host) == b"old"
    assert await realm.audit(Event.CHANGE) == ["host 'old' at 127.0.0.1: renewed its certificate"]


async def test_an_expired_certificate_is_refused_until_it_is_issued_again(realm, monkeypatch):
    host = issue_in_the_past(realm, monkeypatch, days=181)
    with refused("has expired"):
        await realm.greet_master(host)
    assert await realm.greet_master(realm.issue(Role.HOST, "old")) == b"old"


async def test_revoking_covers_every_renewal_and_stops_further_ones(realm, tmp_path):
    host = realm.issue(Role.HOST, "desk")
    copy = tmp_path / "copy"
    copy.mkdir()
    for file in host.folder.iterdir():
        (copy / file.name).write_bytes(file.read_bytes())
    await renewal.renew(host, realm.book(host))
    assert (await realm.ask(Revoke("desk"))).in_force
    for credentials in (host, Credentials(copy), realm.issue(Role.HOST, "desk")):
        with refused("is revoked"):
            await realm.greet_master(credentials)
        with refused("is revoked"):
            await renewal.renew(credentials, realm.book(credentials))


async def test_revoking_a_slave_changes_the_key_and_has_the_others_fetch_it(realm):
    _, spe = await join(realm, await make_token(realm, Role.SLAVE, "node1"))
    other = realm.issue(Role.SLAVE, "node2")
    key = realm.authority.signer.slave_key
    async with realm.at_master(other) as connection:
        await connection.call(GetCa())
        await realm.ask(Revoke("node1", Role.SLAVE))
        with pytest.raises(SectorError):
            await connection.call(GetCa())
    assert realm.authority.signer.slave_key != key
    assert realm.authority.policy.revoked_slaves == ["node1"]
    assert await realm.greet_master(other) == b"node2"
    with refused("is revoked"):
        await realm.greet_master(spe)


async def test_services_without_a_policy_hear_of_a_revocation_from_the_master(realm):
    spe, sphered = realm.issue(Role.SPE, "spe"), realm.issue(Role.SPHERED, "sphered")
    revocations, listener = Revocations(), await listen("127.0.0.1:0")
    address = f"127.0.0.1:{port_of(listener)}"
    async with realm.at_master(spe) as master, open_background() as nursery:
        nursery.start_soon(revocations.follow, master.call)
        nursery.start_soon(
            lambda: serve(listener, spe, Routes(), handle=revocations.run_connection)
        )
        async with connect(address, sphered, Role.SPE) as connection:
            with refused("not a request that is answered", errno.EPROTO):
                await connection.call(GetCa())
            await realm.ask(Revoke("sphered"))
            with trio.fail_after(30):
                await connection.closed.wait()
        async with connect(address, sphered, Role.SPE) as connection:
            with refused("is revoked"):
                await connection.call(GetCa())


async def test_the_only_admin_and_the_only_master_cannot_be_revoked(realm):
    for name in ("admin", "master"):
        with refused(f"is the only {name}", errno.EBUSY):
            await realm.ask(Revoke(name))
    with refused("no certificate or token", errno.ENOENT):
        await realm.ask(Revoke("typo"))


async def test_the_recovery_key_and_a_policy_bring_everything_back(realm, tmp_path):
    await realm.add("ana", 2001)
    key = RecoveryKey.parse(f" {realm.recovery_key.lower().replace('-', ' ')}\r\n")
    key.issue_credentials(Role.MASTER, "restore", tmp_path / "restore")
    assert await realm.greet_master(Credentials(tmp_path / "restore")) == b"restore"

    sealed = realm.authority.policy.sealed_state
    assert b"argon2" not in sealed
    rebuild_state(key, sealed, tmp_path / "rebuilt")
    assert StateFile(tmp_path / "rebuilt").read() == StateFile(realm.data).read()
    with refused("already holds a cluster", errno.EEXIST):
        rebuild_state(key, sealed, realm.data)
    assert ca.create_cluster(realm.data) is None


async def test_the_masters_refusals_and_jobs_reach_the_audit_log(realm):
    realm.authority.audit(Event.JOB, "uid 5", "submitted \udcff\n\x1b[2Jforged")
    realm.authority.audit_refusal("uid 5", "may not read that")
    with trio.fail_after(30):
        while len(lines := await realm.audit()) < 2:
            await trio.sleep(0.05)
    assert lines == [r"uid 5: submitted \udcff\n\x1b[2Jforged", "uid 5: may not read that"]


async def test_the_master_warns_and_keeps_admitting_while_the_security_server_is_down(
    realm, monkeypatch
):
    monkeypatch.setattr("sectorfs.master.sessions.authority.QUIET_FAILURES", 1)
    await realm.add("ana", 2001)
    ana = await realm.log_in("ana")
    realm.serving.cancel()
    with pytest.raises(SectorError):
        await realm.ask(GetCa())
    await until(lambda: "renewals fail" in realm.store.warnings.get("security", ""))
    assert await realm.greet_master(ana) == b"ana"


async def test_an_old_copy_of_the_state_lets_no_revoked_host_in_again(realm):
    desk, file = realm.issue(Role.HOST, "desk"), StateFile(realm.data)
    old = file.path.read_bytes()
    assert (await realm.ask(Revoke("desk"))).in_force
    write_atomically(file.path, old)
    with trio.fail_after(30), refused("is an old copy", errno.ESTALE):
        while await realm.ask(GetCa()):
            await trio.sleep(0.05)
    with refused("is revoked", errno.EACCES):
        await realm.greet_master(desk)

    file.path.unlink()
    key = RecoveryKey.parse(realm.recovery_key)
    rebuild_state(key, realm.authority.policy.sealed_state, realm.data)
    members = (await realm.ask(protocol.GetOverview())).members
    assert [member.name for member in members if member.revoked] == ["desk"]
