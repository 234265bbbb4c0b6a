"""The masters, versions and certificates in `sector status`, and running it without credentials."""

import json
import os
import re

import pytest
from click.testing import CliRunner

from sectorfs.base.version import VERSION
from sectorfs.cli.status import status
from tests.support.metrics import value
from tests.support.waiting import wait_for

OTHER_USER = 1234


def run_as_other_user(*arguments):
    """In this process, since that user may be unable to read the interpreter or the source."""
    os.seteuid(OTHER_USER)
    try:
        return CliRunner().invoke(status, list(map(str, arguments)))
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
