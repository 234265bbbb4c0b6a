"""Joining and revoking without systemd, with real processes and a folder for each host."""

import contextlib
import json
import os
import re
import shlex
import subprocess
import time
import types

import pytest

from sectorfs.auth.certificates import DAY
from sectorfs.auth.recovery import RecoveryKey
from sectorfs.cli import processes
from sectorfs.cli.ports import Ports
from sectorfs.securityd import ca
from sectorfs.wire.identity import Role
from tests.support.cluster import PROGRAMS, Job
from tests.support.waiting import wait_for


class Hosts:
    def __init__(self, folder):
        self.folder = folder
        self.mount = folder / "mount"
        self.launches = {}
        self.ports = Ports()

    def sector(self, *arguments, check=True, **options):
        environment = {**os.environ, "SECTOR_CONFIG": str(self.folder / "head/etc/client.toml")}
        command = [PROGRAMS / "sector", *map(str, arguments)]
        done = subprocess.run(
            command, env=environment, text=True, capture_output=True, timeout=120, **options
        )
        assert done.returncode == (0 if check else 1), done.stderr
        assert "Traceback" not in done.stderr
        return done.stdout if check else done.stderr

    def places(self, host):
        folders = [
            "--config-dir",
            self.folder / host / "etc",
            "--data-dir",
            self.folder / host / "var",
        ]
        return [*folders, "--mount", self.mount, "--listen", "127.0.0.1"]

    def join(self, host, token, **options):
        ports = ["--port", "slave=0", "--port", "spe=0"]
        return self.sector("join", *self.places(host), *ports, input=token, **options)

    def start(self, host, advice, *services):
        """Runs those of the commands that `init` or `join` printed."""
        started = []
        for service in services:
            (line,) = re.findall(rf"^  sector (serve {service} .*)$", advice, re.MULTILINE)
            started.append(self.launch(f"{host}-{service}", ["sectorfs.cli", *shlex.split(line)]))
        processes.wait_until_ready(started)

    def launch(self, name, arguments):
        self.launches[name] = processes.Launch(name, arguments, self.folder / f"{name}.log")
        return self.launches[name]

    def stop(self):
        for launch in reversed(self.launches.values()):
            launch.process.terminate()
            with contextlib.suppress(subprocess.TimeoutExpired):
                launch.process.wait(30)
            launch.process.kill()
            launch.process.wait()
        subprocess.run(["fusermount3", "-uzq", self.mount], check=False)


@pytest.fixture
def hosts(tmp_path):
    made = Hosts(tmp_path)
    made.mount.mkdir()
    yield made
    made.stop()


def replicas(path):
    """The hosts that hold a copy."""
    lines = os.getxattr(path, "user.sector.replicas").splitlines()
    return sorted(line.split()[0].partition(b":")[0] for line in lines)


def test_hosts_join_run_a_job_and_one_is_revoked(hosts):
    ports = map("--port={}={}".format, ("security", "master"), hosts.ports.choose(0, 0))
    init = ["init", "127.0.0.1", "--name", "head", *hosts.places("head"), *ports]
    advice = hosts.sector(*init)
    (recovery_key,) = re.findall(r"^  ([A-Z2-7-]{63})$", advice, re.MULTILINE)
    assert RecoveryKey.parse(recovery_key).cluster
    assert "may belong to a cluster" in hosts.sector(*init, check=False)
    hosts.start("head", advice, "security", "master", "sphered")

    tokens = {host: hosts.sector("token", "slave", host) for host in ("head", "node1", "node2")}
    assert "not a whole token" in hosts.join("node1", tokens["node1"][:-9], check=False)
    for host, token in tokens.items():
        services = ["slave", "spe"] if host == "node1" else ["slave"]
        hosts.start(host, hosts.join(host, token), *services)
    assert "used up" in hosts.join("node3", tokens["node1"], check=False)

    config = hosts.folder / "head/etc/client.toml"
    mount = ["sectorfs.cli", "mount", "--config", str(config), str(hosts.mount)]
    processes.wait_until_ready([hosts.launch("mount", mount)])
    before, after = hosts.mount / "before", hosts.mount / "after"
    before.write_text("hello\n")
    wait_for(lambda: replicas(before) == [b"head", b"node1", b"node2"])

    # A further disk renews its host's certificate, as that is made due just before it starts.
    (disk := hosts.folder / "disk").mkdir()
    added = hosts.sector("disk", "add", disk, "--force", "--config-dir", hosts.folder / "node2/etc")
    identity = hosts.folder / "node2/var/credentials/slave/identity.pem"
    due = re.sub(r'"renew_after":\d+', '"renew_after":1', identity.read_text())
    identity.write_text(due)
    hosts.start("node2-disk", added, "slave")
    wait_for(lambda: identity.read_text() != due, "the renewal")

    with before.open() as still_open, after.open("w") as being_written:
        being_written.write("world\n")
        hosts.sector("cert", "revoke", "node2")
        assert b"node2" not in replicas(before)
        shut_out = re.findall(r"^(\S+) +revoked", hosts.sector("status"), re.MULTILINE)
        assert shut_out == ["node2", "node2:disk"]
        assert still_open.read() == "hello\n"
    wait_for(lambda: replicas(after) == [b"head", b"node1"])
    spec = f"input = ['{before}', 'after']\noutput = 'out'\ncommand = 'tr a-z A-Z'\nmerge = true"
    (hosts.mount / ".jobs/loud.toml").write_text(spec)
    job = Job(hosts.mount / ".jobs", "loud")
    assert job.wait(), job.read("failed")
    assert sorted((hosts.mount / "out").read_text().split()) == ["HELLO", "WORLD"]

    listed = json.loads(hosts.sector("cert", "list", "--json"))
    revoked = [(one["role"], one["name"]) for one in listed if one["state"] == "revoked"]
    assert revoked == [("slave", "node2"), ("spe", "node2")]
    wait_for(lambda: "is revoked" in (hosts.folder / "node2-slave.log").read_text())
    hosts.join("node2", hosts.sector("token", "slave", "node2"))
    wait_for(lambda: b"node2" in replicas(before))
    wait_for(lambda: len(re.findall(r"^node2\S* +up", hosts.sector("status"), re.MULTILINE)) == 2)

    secrets = [recovery_key, *(token.strip() for token in tokens.values())]
    for path in [*hosts.folder.glob("*/*/**/*"), *hosts.folder.glob("*.log")]:
        if path.is_file() and hosts.mount not in path.parents:
            text = path.read_text(errors="replace")
            assert not any(secret in text for secret in secrets), path
            assert "Traceback" not in text, text
            if "PRIVATE KEY" in text or "ca_key" in text:
                assert path.stat().st_mode & 0o777 == 0o600, path


def test_a_cluster_whose_certificates_have_expired_comes_back(hosts, monkeypatch):
    def expire(host, role):
        with monkeypatch.context() as patch:
            patch.setattr(ca, "time", types.SimpleNamespace(time=lambda: time.time() - 200 * DAY))
            ca.reissue_credentials(data, role, host, hosts.folder / host / "var/credentials" / role)

    def issue(role):
        hosts.sector(
            "cert", "issue", role, "head", data.parent / "credentials" / role, "--data", data
        )

    ports = map("--port={}={}".format, ("security", "master"), hosts.ports.choose(0, 0))
    advice = hosts.sector("init", "127.0.0.1", "--name", "head", *hosts.places("head"), *ports)
    data = hosts.folder / "head/var/security"
    for role in (Role.SECURITY, Role.ADMIN, Role.MASTER):
        expire("head", role)
    hosts.start("head", advice, "security")
    assert "sector cert issue" in hosts.sector("token", "master", "head", check=False)
    issue("admin")
    assert "database" not in hosts.join("head", hosts.sector("token", "master", "head"))
    hosts.start("head", advice, "master")
    assert "stop that master" in hosts.sector("token", "master", "head", check=False)

    hosts.join("node1", hosts.sector("token", "slave", "node1"))
    expire("node1", Role.SLAVE)
    hosts.start("node1", hosts.join("node1", hosts.sector("token", "slave", "node1")), "slave")

    expire("head", Role.MASTER)
    assert "certificate has expired" in hosts.sector("status", check=False)
    issue("master")
    assert re.search(r"^node1 +up", hosts.sector("status"), re.MULTILINE)


@pytest.mark.parametrize("address", ["127.0.0.1:7500", "two words"])
def test_init_refuses_what_is_no_address_and_writes_nothing(hosts, address):
    command = [PROGRAMS / "sector", "init", address, *hosts.places("head")]
    done = subprocess.run(command, text=True, capture_output=True, timeout=120)
    assert (done.returncode, "host name or an IP address" in done.stderr) == (2, True)
    assert not (hosts.folder / "head").exists()
