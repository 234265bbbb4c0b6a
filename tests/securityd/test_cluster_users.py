"""Users of a real cluster: by mount, library, `.replicas` and job, from a host and from a login."""

import errno
import functools
import itertools
import json
import os
import stat

import pytest
from msgspec.structs import replace

from sectorfs.auth import enrolment
from sectorfs.auth.credentials import read_ca
from sectorfs.base.config import ClientConfig
from sectorfs.client.paths import Paths
from sectorfs.client.session.client import open_client
from sectorfs.errors import SectorError
from sectorfs.protocol import cluster as steering
from sectorfs.protocol import security
from sectorfs.protocol.extents import OpenGrant
from sectorfs.protocol.files import Assemble, GetLayout, Open
from sectorfs.protocol.jobs import WatchRuns
from sectorfs.protocol.namespace import ROOT_INO, GetAttr, Link, ListFolder, ReadLink, SetAttr
from sectorfs.protocol.sessions import Caller, OpenSession
from sectorfs.securityd import ca
from sectorfs.wire.control import connect
from sectorfs.wire.identity import Role
from sectorfs.wire.tls import Credentials
from tests.support.cluster import Job
from tests.support.security import PASSWORD, refused
from tests.support.waiting import wait_for

pytestmark = pytest.mark.needs_root

SECRET = "the private text\n"
ROOT = Caller(0, 0)
_uids = itertools.count(40001)


def config_for(cluster, role, name):
    folder = cluster.home / f"{role}-{name}"
    ca.issue_credentials(cluster.folder / "security", role, name, folder)
    return replace(ClientConfig.load(cluster.client_config), credentials=folder)


async def administer(cluster, request):
    config = ClientConfig.load(cluster.client_config)
    async with connect(config.security, Credentials(config.credentials), Role.SECURITY) as server:
        return await server.call(request)


class Person:
    """A uid with a private folder, on a trusted host's mount."""

    def __init__(self, cluster, mount, folder):
        self.cluster = cluster
        self.uid = next(_uids)
        self.name = f"user{self.uid}"
        self.caller = Caller(self.uid, self.uid)
        self.mount = mount
        self.home = f"{folder.name}/{self.name}"
        (folder / self.name).mkdir(0o700)
        (folder / self.name / "diary").write_text(SECRET)
        for path in (folder / self.name, folder / self.name / "diary"):
            os.chown(path, self.uid, self.uid)

    def shell(self, script, check=True):
        ids = {"user": self.uid, "group": self.uid, "extra_groups": []}
        return self.cluster.shell(script, cwd=self.mount, check=check, **ids)

    def is_denied(self, script):
        done = self.shell(script, check=False)
        return done.returncode != 0 and "Permission denied" in done.stderr

    def submit(self, source, output, command="cat"):
        name = f"job-{next(_uids)}"
        spec = f"input = '{source}'\noutput = '{output}'\ncommand = '{command}'\n"
        self.shell(f"cat > .jobs/{name}.toml <<'END'\n{spec}END")
        return Job(self.cluster.jobs, name)

    async def log_in(self, **fields):
        account = security.Account(self.name, self.uid, self.uid, **fields)
        await administer(self.cluster, security.AddAccount(account, PASSWORD))
        admin = ClientConfig.load(self.cluster.client_config)
        folder = self.cluster.home / f"login-{self.name}"
        authority = read_ca(admin.credentials)
        await enrolment.log_in(admin.security, authority, self.name, PASSWORD, folder)
        return replace(admin, credentials=folder)


def failure_of(job):
    assert not job.wait()
    return job.read("failed")


@pytest.fixture(scope="module")
def host_config(shared_cluster):
    return config_for(shared_cluster, Role.HOST, "desk")


@pytest.fixture(scope="module")
def host_mount(shared_cluster, host_config):
    host_config.save(path := shared_cluster.home / "desk.toml")
    return shared_cluster.add_mount(config=path)


@pytest.fixture
def ana(cluster, host_mount, folder):
    return Person(cluster, host_mount, folder)


@pytest.fixture
def bob(cluster, host_mount, folder):
    return Person(cluster, host_mount, folder)


def test_the_mount_keeps_users_and_squashed_root_out_of_a_private_folder(ana, bob, host_mount):
    assert ana.shell(f"cat {ana.home}/diary").stdout == SECRET
    assert ana.shell(f"cat .replicas/{ana.home}/diary/*").stdout.startswith(SECRET)
    for script in (
        f"cat {ana.home}/diary",
        f"ls {ana.home}",
        f"echo x >> {ana.home}/diary",
        f"ln {ana.home}/diary {bob.home}/link",
        f"ls .replicas/{ana.home}",
        f"cat .replicas/{ana.home}/diary/slave-1",
    ):
        assert bob.is_denied(script), script
    for path in (f"{ana.home}/diary", f".replicas/{ana.home}/diary/slave-1"):
        with pytest.raises(PermissionError):
            (host_mount / path).read_text()


def test_replicas_obey_the_mode_of_a_file_in_an_open_folder(ana, bob):
    ana.shell(f"chmod 755 {ana.home}; chmod 600 {ana.home}/diary")
    copy = ana.shell(f"set -- .replicas/{ana.home}/diary/*; echo $1").stdout.strip()
    assert bob.is_denied(f"cat {copy}")
    ana.shell(f"chmod 644 {ana.home}/diary")
    assert bob.shell(f"cat {copy}").stdout == SECRET


async def test_the_library_reaches_no_more_than_the_mount(ana, bob, host_config, cluster):
    diary = (cluster.mount / ana.home / "diary").stat()
    assert diary.st_mode & stat.S_IROTH
    for config, caller in (
        (host_config, bob.caller),
        (host_config, ROOT),
        (await bob.log_in(), ROOT),
    ):
        async with open_client(config) as client:
            with refused("may not search"):
                await Paths(client, caller).stat(f"{ana.home}/diary")
            for request in (
                Open(caller, diary.st_ino),
                GetAttr(caller, diary.st_ino),
                SetAttr(caller, diary.st_ino, mode=0o777),
                steering.ListReplicas(caller, diary.st_ino),
            ):
                with refused("may not search a folder above"):
                    await client.call(request)
    async with open_client(await ana.log_in()) as client:
        assert await Paths(client, bob.caller).read(diary.st_ino) == SECRET.encode()


async def test_bytes_need_a_ticket_at_the_slave_and_in_a_commit(ana, bob, cluster):
    diary = (cluster.mount / ana.home / "diary").stat().st_ino
    async with cluster.client() as admin:
        opened = await admin.call(Open(ROOT, diary))
    (piece,), size = opened.layout.slices, opened.attr.size
    over_tcp = [replace(slave, socket="") for slave in opened.layout.slaves]
    async with open_client(await bob.log_in()) as client:
        home = (await Paths(client).stat(bob.home)).ino
        own = await client.call(
            Open(bob.caller, (await Paths(client).stat(f"{bob.home}/diary")).ino)
        )
        with refused("not open in this session", errno.EBADF):
            await client.session.connection.call(GetLayout(opened.handle))
        for ticket in (None, own.layout.slices[0].ticket):
            stolen = [replace(piece, ticket=ticket)]
            for slaves in (opened.layout.slaves, over_tcp):
                with pytest.raises(SectorError, match="ticket"):
                    layout = replace(opened.layout, slices=stolen, slaves=slaves)
                    await client.extents.read(layout, 0, size)
            with refused("ticket"):
                await client.call(Assemble(bob.caller, home, b"copy", 0o600, size, stolen))
        for slaves in (opened.layout.slaves, over_tcp):
            layout = replace(opened.layout, slaves=slaves)
            assert bytes(await client.extents.read(layout, 0, size)) == SECRET.encode()


async def test_each_role_is_kept_to_its_own_requests_at_the_master(cluster, host_config, ana):
    async def call(config, request, with_session=True):
        credentials = Credentials(config.credentials)
        async with connect(config.masters[0], credentials, Role.MASTER) as master:
            if with_session:
                await master.call(OpenSession())
            return await master.call(request)

    slave, spe = (config_for(cluster, role, "intruder") for role in (Role.SLAVE, Role.SPE))
    with refused("needs the role"):
        await call(slave, OpenSession(), with_session=False)
    for request in (
        GetAttr(ROOT, ROOT_INO),
        ListFolder(ROOT, ROOT_INO),
        OpenGrant(serial=1, settled=1),
    ):
        with refused("needs the role"):
            await call(spe, request)
    registration = steering.Register(b"store", 1, steering.Vitals(1, 1))
    for config in (host_config, await ana.log_in(), spe):
        for request in (WatchRuns(), steering.Drain("slave-1"), registration):
            with refused("needs the role"):
                await call(config, request)
    assert (await call(host_config, GetAttr(ROOT, ROOT_INO))).ino == ROOT_INO


async def test_privileges_bind_a_login_and_change_on_its_live_session(ana, cluster, folder):
    for name in ("data", "other"):
        (folder / name).mkdir()
        (folder / name / "file").write_text(name)
        for path in (folder / name, folder / name / "file"):
            path.chmod(0o777)
    (folder / "other" / "link").symlink_to("somewhere private")
    data, other, link = (
        (folder / path).lstat().st_ino for path in ("data/file", "other/file", "other/link")
    )
    config = await ana.log_in(read=(f"/{folder.name}/data",), write=(f"/{ana.home}",))
    async with open_client(config) as client:
        paths = Paths(client)
        home = (await paths.stat(ana.home)).ino
        await paths.write(home, b"new", b"hers")
        assert await paths.read(data) == b"data"
        for request in (
            Open(ROOT, data, write=True),
            Open(ROOT, other),
            ReadLink(ROOT, link),
            Link(ROOT, data, home, b"now mine"),
            ListFolder(ROOT, folder.stat().st_ino),
        ):
            with refused("has no privilege|may not search a folder above"):
                await client.call(request)
        held = await client.call(Open(ROOT, data))
        change = security.ChangeAccount(ana.name, read=(f"/{folder.name}/other",))
        await administer(cluster, change)
        assert await paths.read(other) == b"other"
        with refused("has no privilege"):
            await client.call(GetLayout(held.handle))

        await administer(cluster, security.RemoveAccount(ana.name))
        with refused("has been removed"):
            await paths.read(other)


def test_an_accounts_limits_follow_its_uid_to_trusted_hosts_and_jobs(ana, cluster, folder):
    (folder / "public").write_text("for all\n")
    assert ana.shell(f"cat {folder.name}/public").stdout == "for all\n"
    add = ("user", "add", ana.name, "--uid", ana.uid, "--write", cluster.mount / ana.home)
    cluster.sector(*add, input=PASSWORD)
    assert ana.is_denied(f"cat {folder.name}/public")
    assert "no privilege" in failure_of(ana.submit(f"{folder.name}/public", f"{ana.home}/out"))
    assert ana.submit(f"{ana.home}/diary", f"{ana.home}/out").wait()

    running = ana.submit(f"{ana.home}/diary", f"{ana.home}/slow", "sleep 600")
    wait_for(lambda: running.path("status").exists() and running.status()["state"] == "running")
    cluster.sector("user", "set", ana.name, "--no-jobs")
    assert "may not run jobs" in failure_of(running)
    assert "may not run jobs" in failure_of(ana.submit(f"{ana.home}/diary", f"{ana.home}/more"))

    cluster.sector("user", "remove", ana.name)
    assert ana.is_denied(f"cat {ana.home}/diary")
    cluster.sector("user", "unbar", ana.uid)
    assert ana.shell(f"cat {ana.home}/diary").stdout == SECRET

    def is_logged(event, words):
        lines = cluster.sector("audit", "--json", "-n", 1000).stdout.splitlines()
        return any(one["event"] == event and words in one["what"] for one in map(json.loads, lines))

    for event, words in (
        ("change", f"removed the account {ana.name}"),
        ("refusal", f"{ana.name}' has no privilege to read"),
        ("job", f"{running.name}.toml': submitted"),
        ("job", f"{running.name}.toml': failed"),
    ):
        wait_for(functools.partial(is_logged, event, words), words)  # the master sends in batches


def test_looking_at_files_in_a_folder_that_may_not_be_listed_is_no_refusal(ana, cluster, folder):
    def refusals():
        lines = cluster.sector("audit", "--json", "-n", 1000).stdout.splitlines()
        entries = [one for one in map(json.loads, lines) if one["event"] == "refusal"]
        return [one["what"] for one in entries if ana.name in one["what"]]

    add = ("user", "add", ana.name, "--uid", ana.uid, "--write", cluster.mount / ana.home)
    cluster.sector(*add, input=PASSWORD)
    for number in range(20):
        (folder / f"file-{number}").touch()
    ana.shell(f"stat {folder.name}/file-{{0..19}}")
    assert ana.is_denied(f"cat {folder.name}/file-0")  # the log has all that came before this
    wait_for(lambda: any(what.startswith("Open") for what in refusals()))
    assert not [what for what in refusals() if what.startswith("ListFolder")]


def test_a_job_reads_and_writes_only_what_its_submitter_may(ana, bob, cluster):
    own = ana.submit(f"{ana.home}/diary", f"{ana.home}/out", "cat; id -u")
    assert own.wait()
    assert ana.shell(f"cat {ana.home}/out/*").stdout == f"{SECRET}{ana.uid}\n"
    for suffix in ("status", "log", "done"):
        assert bob.is_denied(f"cat .jobs/{own.name}.{suffix}")

    bob.shell(f"ln -s ../{ana.name}/diary {bob.home}/link")
    for source, output in (
        (f"{ana.home}/diary", f"{bob.home}/out"),
        (f"{bob.home}/link", f"{bob.home}/out"),
        (f"{bob.home}/diary", f"{ana.home}/planted"),
    ):
        assert f"uid {bob.uid} may not" in failure_of(bob.submit(source, output))
    assert sorted(os.listdir(cluster.mount / bob.home)) == ["diary", "link"]
    assert sorted(os.listdir(cluster.mount / ana.home)) == ["diary", "out"]


def test_a_job_sees_no_mount_store_or_key(bob, cluster):
    places = f"{cluster.mount} {bob.mount} {cluster.folder}/slave-1 {cluster.folder}/keys"
    command = f"for p in /usr {places}; do test ! -e $p || echo $p; done"
    assert bob.submit(f"{bob.home}/diary", f"{bob.home}/out", command).wait()
    assert bob.shell(f"cat {bob.home}/out/*").stdout == "/usr\n"


def test_links_and_planted_files_in_the_spool_gain_nothing(ana, bob, cluster, folder):
    name, drop = f"bait-{ana.uid}", f"{folder.name}/drop"
    (folder / "drop").mkdir()
    (folder / "drop").chmod(0o777)
    spec = f"input = '{ana.home}/diary'\noutput = '{drop}/stolen'\ncommand = 'cat'\n"
    ana.shell(f'for n in 1 2; do echo "{spec}" > {drop}/$n; chmod 666 {drop}/$n; done')

    bob.shell(f"ln -s ../{drop}/1 .jobs/{name}-symlink.toml; ln {drop}/1 .jobs/{name}-link.toml")
    bob.shell(f"mv {drop}/2 .jobs/{name}-moved.toml")
    assert "hard link" in failure_of(Job(cluster.jobs, f"{name}-link"))
    assert f"belongs to uid {ana.uid}" in failure_of(Job(cluster.jobs, f"{name}-moved"))

    ana.shell(f"touch {drop}/3; chmod 666 {drop}/3")
    bob.shell(f'echo "{spec}" > {drop}/3')
    ana.shell(f"mv {drop}/3 .jobs/{name}-edited.toml")
    assert "other than its owner" in failure_of(Job(cluster.jobs, f"{name}-edited"))

    for plant in (f"ln -s ../{ana.home}/diary", "touch", "mkdir", f"mv {bob.home}/diary"):
        done = bob.shell(f"{plant} .jobs/{name}.log", check=False)
        assert "Operation not permitted" in done.stderr, plant
    assert not Job(cluster.jobs, f"{name}-symlink").path("status").exists()
    assert not (folder / "drop" / "stolen").exists()


def test_a_logins_mount_acts_as_the_account_and_ends_with_it(ana, bob, cluster):
    said = cluster.sector("user", "add", ana.name, "--uid", ana.uid, input=PASSWORD).stdout
    command, folder = said.splitlines()[-1].split()[1:], cluster.home / f"desk-of-{ana.name}"
    wrong = cluster.sector(*command, "--dir", folder, input="a wrong guess\n", check=False)
    assert (wrong.returncode, wrong.stderr.count("\n")) == (1, 1)
    assert "wrong password" in wrong.stderr
    (saved := cluster.home / "password").write_bytes(f"\ufeff{PASSWORD}\r\n".encode())
    cluster.sector(*command, "--dir", folder, "--password-file", saved)

    mount = cluster.add_mount(config=folder / "client.toml")
    (mount / ana.home / "new").write_text("hers")
    assert (cluster.mount / ana.home / "new").stat().st_uid == ana.uid
    with pytest.raises(PermissionError):
        (mount / bob.home / "diary").read_text()
    assert bob.is_denied(f"ls {mount}")
    bob.shell(f"setfacl -m u:{ana.uid}:rwx,d:u:{bob.uid}:rwx {bob.home}")
    assert os.access(mount / bob.home, os.W_OK)
    script = f"echo > {bob.home}/reply; echo > {ana.home}/own; setfacl -m u:7:r {ana.home}/own"
    shown = cluster.shell(f"{script}; getfacl -cn {ana.home}/own", cwd=mount, umask=0o077).stdout
    assert shown.split() == ["user::rw-", "user:7:r--", "group::---", "mask::r--", "other::---"]
    bob.shell(f"echo >> {bob.home}/reply")

    cluster.sector("passwd", "--dir", folder, input=f"{PASSWORD}\nher second password\n")
    wait_for(lambda: cluster.run("cat", mount / ana.home / "new", check=False).stdout == "hers")
    cluster.sector("user", "logout", ana.name)
    with pytest.raises(PermissionError):
        (mount / ana.home / "new").read_text()
    cluster.stop([mount.name])
    cluster.sector("logout", "--dir", folder)
    assert sorted(path.name for path in folder.rglob("*.*")) == ["ca.pem", "logged-out.toml"]
    alone = {**cluster.environment, "SECTOR_CONFIG": str(folder / "client.toml")}
    cluster.sector("login", ana.name, "--dir", folder, input="her second password", env=alone)
    assert "slave-1" in cluster.sector("status", env=alone).stdout


def test_setting_one_kind_of_folder_leaves_the_other_but_ends_the_whole_tree(cluster):
    def folders_after(*options):
        cluster.sector("user", "set", f"user{uid}", *options)
        accounts = json.loads(cluster.sector("user", "list", "--json").stdout)["accounts"]
        return next((one["read"], one["write"]) for one in accounts if one["uid"] == uid)

    uid = next(_uids)
    cluster.sector("user", "add", f"user{uid}", "--uid", uid, input=PASSWORD)
    assert folders_after("--read", "/data") == (["/data"], [])
    assert folders_after("--write", "/home") == (["/data"], ["/home"])
    assert folders_after("--read", "/sky", "--no-jobs") == (["/sky"], ["/home"])
    assert folders_after("--write", "none") == (["/sky"], [])
