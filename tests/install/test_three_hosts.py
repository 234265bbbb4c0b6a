"""docs/install.md, followed on three hosts with a real systemd, the real units and the wheel.

The tests share the hosts, and each leaves them running.
"""

import contextlib
import json
import re
import sys
from pathlib import Path

import pytest

from contrib.testbed import Testbed
from tests.support.hosts import Host, own_cgroup
from tests.support.installing import ROOT, make_environment
from tests.support.waiting import wait_for

pytestmark = [pytest.mark.needs_root, pytest.mark.timeout(600)]

NAMES = ("head", "node1", "node2")
PREFIX = "/opt/sector-sphere"
UNITS = "sector-security sector-master sphered sector-slave sector-spe sector-mount@sector"
AS_ANA = "setpriv --reuid 2001 --regid 2001 --clear-groups env HOME=/tmp/ana"
SCRAPE = r"exec 3<>/dev/tcp/127.0.0.1/{}; printf 'GET /metrics HTTP/1.0\r\n\r\n' >&3; cat <&3"
PASSWORD = "correct horse battery\n"


def follow_the_page(hosts, bed):
    """The blocks that say where they run, but the first, which needs the network."""
    page = (ROOT / "docs/install.md").read_text().partition("## Upgrading")[0]
    page = page.replace("10.1.0.1", bed.address(1)).replace("10.1.0.0/16", "10.77.0.0/16")
    printed = ""
    for where, block in re.findall(r"```sh\n# On (\w+|every host)\n(.*?)```", page, re.DOTALL):
        for host in hosts.values() if where == "every host" else [hosts[where]]:
            for script in block.splitlines() if " ssh " in block else [block]:
                here, *there = re.split(r" \| ssh (\w+) ", script)
                output = host.run(here, input=PASSWORD).stdout
                printed += hosts[there[0]].run(there[1], input=output).stdout if there else output
    return printed


@pytest.fixture(scope="module")
def site(wheel, tmp_path_factory):
    if not own_cgroup() or "overlay" not in Path("/proc/filesystems").read_text():
        pytest.skip("needs overlayfs, and a cgroup that it may write")
    if sys.base_prefix != "/usr":
        pytest.skip("needs the system's Python")
    folder = tmp_path_factory.mktemp("hosts")
    make_environment(folder / "venv", wheel)
    for program in ("sector", "sphere", "mount.sector"):
        path = folder / "venv/bin" / program
        path.write_text(path.read_text().replace(str(folder / "venv"), PREFIX))
    with Testbed(len(NAMES)) as bed, contextlib.ExitStack() as stack:
        hosts = {}
        for number, name in enumerate(NAMES, 1):
            hosts[name] = Host(name, folder / name, bed.prefix(number), {folder / "venv": PREFIX})
            stack.callback(hosts[name].close)
        for host in hosts.values():
            host.wait_until_booted()
        yield hosts, follow_the_page(hosts, bed)
        for host in hosts.values():
            assert "Traceback" not in (journal := host.journal()), journal


@pytest.fixture
def head(site):
    return site[0]["head"]


@pytest.fixture
def node1(site):
    return site[0]["node1"]


def test_the_page_ends_in_three_copies_and_a_finished_job(site, head):
    assert "HELLO\n" in site[1]
    assert f"systemctl enable --now {UNITS.replace(' sector-slave sector-spe', '')}\n" in site[1]
    replicas = "getfattr --only-values -n user.sector.replicas /sector/hello.txt"
    wait_for(lambda: len(head.run(replicas).stdout.splitlines()) == 3, "the third copy")
    wait_for(lambda: "node2 /baltimore/rack-1 100%" in head.run(replicas).stdout, "the topology")
    head.run("sector fsck")


def test_systemd_finds_no_fault_in_the_units(head):
    units = " ".join(f"{unit}.service" for unit in UNITS.split())
    done = head.run(f"systemd-analyze verify --man=no {units}")
    assert not re.search("sector|sphered", done.stdout + done.stderr)


def test_each_service_has_its_own_account_and_feeds_the_watchdog(head):
    users = ["sector-security", "sector-master", "sector-sphered", "sector-slave", "root", "root"]
    for unit, user in zip(UNITS.split(), users, strict=True):
        assert head.run(f"stat -c %U /proc/{head.show(unit, 'MainPID')}").stdout.strip() == user
    secret = "runuser -u sector-slave cat /var/lib/sector/security/state.json"
    assert "Permission denied" in head.run(secret, check=False).stderr
    first = head.show("sector-master", "WatchdogTimestampMonotonic")
    wait_for(lambda: head.show("sector-master", "WatchdogTimestampMonotonic") != first)


def test_a_user_of_the_fstab_mount_runs_a_job_as_herself(node1):
    spec = {"input": "hello.txt", "output": "home/ana/id", "command": "id -u", "merge": True}
    node1.run(f"{AS_ANA} tee /sector/home/ana/hello.txt", input="hi\n")
    spec["input"] = "home/ana/hello.txt"
    node1.run(f"{AS_ANA} tee /sector/.jobs/id.json", input=json.dumps(spec))
    done = node1.run(
        f"{AS_ANA} sphere wait /sector/.jobs/id.json; {AS_ANA} cat /sector/home/ana/id"
    )
    assert done.stdout.endswith("2001\n")


def test_mount_a_passes_over_what_is_mounted_and_options_reach_the_kernel(node1):
    assert node1.run("mount -a; grep -c fuse.sector /proc/mounts").stdout == "1\n"
    node1.run("mkdir /mnt/ro; mount -t sector -o ro,noexec sector /mnt/ro")
    assert "Read-only" in node1.run("touch /mnt/ro/new", check=False).stderr
    node1.run("umount /mnt/ro")
    refused = node1.run("mount -t sector -o rwx sector /mnt/ro", check=False)
    assert (refused.returncode, "unknown mount option 'rwx'" in refused.stderr) == (32, True)


def test_systemd_mounts_and_unmounts_the_fstab_line_as_at_boot(node1):
    node1.run("umount /sector")
    wait_for(lambda: node1.show("sector.mount", "ActiveState") == "inactive")
    for _ in range(2):
        assert (
            node1.run("systemctl restart sector.mount; cat /sector/hello.txt").stdout == "hello\n"
        )


def test_drivers_and_the_memory_limit_work_under_the_spe_hosts_confinement(head):
    def run(name, **spec):
        head.run(f"cat >/sector/.jobs/{name}.json", input=json.dumps({"output": name, **spec}))
        return head.run(f"sphere wait {name}", check=False)

    assert run("made", app="teragen", params={"records": 1000}).returncode == 0
    hold = "python -c 'import os, time; held = os.urandom(8 * 10**7); time.sleep(60)'"
    hog = f"{hold} & " * 4 + "wait"
    assert "memory" in run("hog", input="hello.txt", command=hog, memory="200M").stderr


def test_every_daemon_answers_on_the_port_in_the_docs(head):
    own = ["accounts", "extents", "disk_free_bytes", "spe_slots", "jobs", "open_files"]
    for port, name in enumerate(own, 7510):
        assert f"# TYPE sector_{name} " in head.run(SCRAPE.format(port)).stdout


def test_a_bad_config_is_reported_once_with_its_fix(node1):
    node1.run("echo 'slot = 2' >>/etc/sector/spe.toml")
    assert node1.run("systemctl restart sector-spe", check=False).returncode
    reason = "/etc/sector/spe.toml: unknown key 'slot': did you mean 'slots'?"
    wait_for(lambda: reason in node1.journal("-p err -t sector-spe"), "the journal")
    assert node1.show("sector-spe", "ActiveState") == "failed"
    node1.run("sed -i '/^slot /d' /etc/sector/spe.toml; systemctl start sector-spe")


def test_a_slave_whose_disk_vanishes_is_not_restarted_on_an_empty_one(site):
    node2 = site[0]["node2"]
    node2.run("mv /var/lib/sector/slave /var/lib/sector/away")
    wait_for(lambda: node2.show("sector-slave", "ActiveState") == "failed")
    assert "has vanished" in node2.show("sector-slave", "StatusText")
    node2.run("mv -T /var/lib/sector/away /var/lib/sector/slave; systemctl start sector-slave")


def test_a_killed_master_and_mount_come_back_by_themselves(head):
    head.run("systemctl kill -s KILL --kill-who=main sector-master sector-mount@sector")
    wait_for(lambda: head.run("cat /sector/hello.txt", check=False).stdout == "hello\n")
    assert head.show("sector-master", "NRestarts") == "1"


def test_the_services_take_over_a_database_that_root_restored(site, head):
    (key,) = re.findall(r"^  ([A-Z2-7-]{63})$", site[1], re.MULTILINE)
    wait_for(lambda: "sector_backup_lag_commits 0.0" in head.run(SCRAPE.format(7511)).stdout)
    head.run("systemctl stop sector-master sector-security; rm /var/lib/sector/{master,security}/*")
    head.run("sector restore 10.77.1.1 --slave 10.77.2.1", input=key)
    head.run("systemctl start sector-master sector-security")
    assert head.run("sector get /hello.txt /tmp/back >&2; cat /tmp/back").stdout == "hello\n"


def test_the_restart_after_an_upgrade_reaches_every_unit(head):
    before = {head.show(unit, "MainPID") for unit in UNITS.split()}
    head.run(
        (ROOT / "docs/install.md").read_text().rpartition("# On every host")[2].split("```")[0]
    )
    assert before.isdisjoint(head.show(unit, "MainPID") for unit in UNITS.split())
    assert head.run("cat /sector/hello.txt").stdout == "hello\n"


def test_a_stop_is_clean_and_keeps_what_an_open_file_had_buffered(head, node1):
    head.run(f"exec 3>/sector/open; printf kept >&3; systemctl stop {UNITS}; exec 3>&- || true")
    assert "fuse.sector" not in head.run("cat /proc/mounts").stdout
    assert {head.show(unit, "Result") for unit in UNITS.split()} == {"success"}
    head.run(f"systemctl start {UNITS}")
    assert node1.run("cat /sector/open").stdout == "kept"
