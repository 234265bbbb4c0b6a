"""The masters, versions and certificates in `sector status`, and running it without credentials."""

import json
import os
import re

import pytest
from click.testing import CliRunner

from sectorfs.base.version import VERSION
from sectorfs.cli import status_source
from sectorfs.cli.admin import shrink
from sectorfs.cli.groups import group
from sectorfs.cli.status import status
from sectorfs.cli.topology import topology
from sectorfs.errors import SectorError
from sectorfs.protocol.services import STATUS_FILE, MountedStatus
from sectorfs.wire.framing import pack
from tests.support.metrics import value
from tests.support.waiting import wait_for

OTHER_USER = 1234


def run_as_other_user(*arguments, command=status):
    """In this process, since that user may be unable to read the interpreter or the source."""
    os.seteuid(OTHER_USER)
    try:
        return CliRunner().invoke(command, list(map(str, arguments)))
    finally:
        os.seteuid(0)


def test_it_shows_the_master_and_each_services_version(cluster):
    def running():
        found = json.loads(cluster.sector("status", "--json").stdout)
        return all(each["version"] == VERSION for each in found["services"]) and found

    found = wait_for(running, "every service to reach the security server")
    assert sorted(each["role"] for each in found["services"]) == [
        "master", "security", *["slave"] * 3, *["spe"] * 3, "sphered"
    ]  # fmt: skip
    [master] = found["masters"]
    assert (master["state"], found["ending_certificates"]) == ("active", [])
    text = cluster.sector("status").stdout
    assert re.search(rf"^{master['name']} +active +{master['address']} +{VERSION}$", text, re.M)
    assert re.search(rf"^slave +{VERSION} +slave-1, slave-2, slave-3$", text, re.M)
    assert value(cluster, "master", "masters", state="active") == 1
    assert value(cluster, "master", "service_info", version=VERSION) == 9


@pytest.mark.needs_root
def test_a_user_without_credentials_is_answered_through_the_mount(cluster, tmp_path):
    shown = run_as_other_user("--config", cluster.client_config, "--json")
    assert shown.exit_code == 0, shown.exception
    assert [slave["state"] for slave in json.loads(shown.output)["slaves"]] == ["up"] * 3
    refused = run_as_other_user("--config", cluster.client_config, "--without", "slave-1")
    assert "run this with sudo" in str(refused.exception)

    other = cluster.home / "another-cluster.toml"
    other.write_text(f'masters = ["127.0.0.1:1"]\ncredentials = "{tmp_path}"\n')
    assert "not mounted here" in str(run_as_other_user("--config", other).exception)


@pytest.mark.needs_root
def test_other_commands_tell_such_a_user_what_to_do(cluster, caplog):
    for command, words in ((shrink, []), (group, ["list"]), (topology, [])):
        refused = run_as_other_user(*words, "--config", cluster.client_config, command=command)
        assert "run this with sudo" in str(refused.exception)
    assert ".cluster/topology" in str(refused.exception) and not caplog.text


def test_without_a_config_several_mounts_will_do_if_they_are_of_one_cluster(
    cluster, second_mount, tmp_path, monkeypatch
):
    def no_config(_):
        raise SectorError(2, "there is no client.toml")

    mounts = [cluster.mount, second_mount]
    monkeypatch.delenv("SECTOR_CONFIG", raising=False)
    monkeypatch.setattr(status_source, "load_client_config", no_config)
    monkeypatch.setattr(status_source, "_mounts", lambda: mounts)
    assert len(status_source.get_report(None).cluster.slaves) == 3
    (tmp_path / ".cluster").mkdir()
    (tmp_path / ".cluster" / STATUS_FILE).write_bytes(pack(MountedStatus(["127.0.0.1:1"], None)))
    mounts.append(tmp_path)
    with pytest.raises(SectorError, match="there is no client"):
        status_source.get_report(None)
