"""docs/install.md, followed on three hosts with a real systemd, the real units and the wheel.

The tests share the hosts, and each leaves them running.
"""

import json
import re

import pytest

from tests.support.guides import PREFIX, follow, page, states, three_hosts, upgrade_steps
from tests.support.waiting import wait_for

pytestmark = [pytest.mark.needs_root, pytest.mark.timeout(600)]

UNITS = "sector-security sector-master sphered sector-slave sector-spe sector-mount@sector"
AS_ANA = "setpriv --reuid 2001 --regid 2001 --clear-groups env HOME=/tmp/ana"
SLAVES = ("head", "node1", "node1:disk2", "node2")
ONE_COPY_EACH = """
mkdir /sector/home/ana/one && cd /sector/home/ana/one
setfattr -n user.sector.replication -v 1 . && setfattr -n user.sector.trash -v 0 .
for name in {1..24}; do seq 1000 >$name; done
"""
SCRAPE = r"exec 3<>/dev/tcp/127.0.0.1/{}; printf 'GET /metrics HTTP/1.0\r\n\r\n' >&3; cat <&3"


@pytest.fixture(scope="module")
def site(environment, tmp_path_factory):
    with three_hosts(tmp_path_factory.mktemp("hosts"), {environment: PREFIX}) as hosts:
        yield hosts, follow(page("install.md").partition("## Upgrading")[0], hosts)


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
    units = " ".join(f"{unit}.service" for unit in [*UNITS.split(), "sector-slave@disk2"])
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
    node2.run("mkdir /tmp/away; mv /var/lib/sector/slave/* /tmp/away")
    wait_for(lambda: node2.show("sector-slave", "ActiveState") == "failed")
    assert "has vanished" in node2.show("sector-slave", "StatusText")
    node2.run("cp -a /tmp/away/* /var/lib/sector/slave; systemctl start sector-slave")


def test_a_hosts_jobs_and_mount_find_its_second_disk_local(head, node1):
    node1.run(f"{AS_ANA} bash -e", input=ONE_COPY_EACH)
    holders = head.run("cd /sector; getfattr -n user.sector.replicas home/ana/one/*").stdout
    on_second = re.findall(r'file: (\S+)\n\S+="node1:disk2 ', holders)
    assert 0 < len(on_second) < 24
    spec = {"input": on_second, "output": "near", "command": "wc -l"}
    head.run("cat >/sector/.jobs/near.json; sphere wait near", input=json.dumps(spec))
    (stage,) = json.loads(head.run("cat /sector/.jobs/near.status").stdout)["stages"]
    assert stage["bytes_local"] > 0, stage

    def transports():
        links = json.loads(head.run("sector status --json").stdout)["links"]
        own = [link for link in links if link["source"].startswith("node1 at")]
        return {link["transport"] for link in own if link["slave"] == "node1:disk2"}

    assert wait_for(transports) == {"unix"}
    head.run("rm -r /sector/home/ana/one")


def test_a_dead_disk_costs_only_its_copies_and_is_replaced_as_the_page_says(site, head, node1):
    others = [node1.show(unit, "MainPID") for unit in ("sector-slave", "sector-spe")]
    assert "already in service" in node1.run("sector disk add /srv/disk2", check=False).stderr
    wait_for(lambda: not head.run("sector status --without node1:disk2", check=False).returncode)
    node1.run("rm /srv/disk2/store*.json")
    wait_for(lambda: node1.show("sector-slave@disk2", "ActiveState") == "failed")
    node1.run("rm -r /srv/disk2/*")
    assert states(head) == dict.fromkeys(SLAVES, "up") | {"node1:disk2": "down"}
    refused = node1.run("sector disk add /srv/disk2", check=False)
    assert "run `sector forget node1:disk2` first" in refused.stderr
    follow(page("disks.md").partition("## Replacing")[2].partition("\n##")[0], site[0])
    assert states(head) == dict.fromkeys(SLAVES, "up")
    head.run("sector fsck")
    assert others == [node1.show(unit, "MainPID") for unit in ("sector-slave", "sector-spe")]


def test_a_disks_unit_mounts_it_first_and_stops_after_the_hosts_mounts(node1):
    assert "srv-disk2.mount" in node1.show("sector-slave@disk2", "Requires")
    assert node1.show("sector-slave@disk2", "UnitFileState") == "enabled"
    assert "sector-slaves.target" in node1.show("sector.mount", "After")
    before = node1.show("sector-slaves.target", "After").split()
    assert {"sector-slave.service", "sector-slave@disk2.service"} <= set(before)
    assert node1.show("sector-slaves.target", "ActiveState") == "active"


def test_a_killed_master_and_mount_come_back_by_themselves(head):
    head.run("systemctl kill -s KILL --kill-who=main sector-master sector-mount@sector")
    wait_for(lambda: head.run("cat /sector/hello.txt", check=False).stdout == "hello\n")
    assert head.show("sector-master", "NRestarts") == "1"


def test_hosts_are_upgraded_one_at_a_time_while_the_others_mounts_stay(head, node1):
    def pids(host):
        units = "'sector-*.service' sphered"
        return set(host.run(f"systemctl show --value -p MainPID {units}").stdout.split()) - {"0"}

    unmount, stop, put_in, start, _ = upgrade_steps()
    for host, other, services in ((head, node1, 6), (node1, head, 3)):
        before, others = pids(host), pids(other)
        follow(put_in + unmount + stop, {"this": host})
        assert "fuse.sector" not in host.run("cat /proc/mounts").stdout
        follow(start, {"this": host})
        assert len(before) == len(pids(host)) == services and before.isdisjoint(pids(host))
        wait_for(lambda: states(head) == dict.fromkeys(SLAVES, "up"), "its slaves")
        assert pids(other) == others
        for each in (host, other):
            assert each.run("cat /sector/hello.txt").stdout == "hello\n"


def test_a_lost_head_is_restored_with_its_topology_and_its_own_slave(site, head):
    (key,) = re.findall(r"^  ([A-Z2-7-]{63})$", site[1], re.MULTILINE)
    topology = head.run("cat /etc/sector/topology").stdout
    wait_for(lambda: "sector_backup_lag_commits 0.0" in head.run(SCRAPE.format(7511)).stdout)
    head.run(
        f"systemctl disable --now {UNITS}; umount /var/lib/sector/slave; rm /etc/fstab\n"
        "rm -r /etc/sector /var/lib/sector; sector install"
    )
    mounting = page("install.md").partition("## Slaves")[2].partition("A host joins")[0]
    follow(mounting, {"head": head})
    restoring = page("metadata.md").partition("## Restoring a lost master")[2].partition("\n##")[0]
    services, own_slave = restoring.split("If the host also ran a slave")
    follow(services, site[0], typed=key)
    wait_for(lambda: states(head) == dict.fromkeys(SLAVES, "up") | {"head": "down"})
    follow(own_slave, site[0])
    assert head.run("cat /etc/sector/topology").stdout == topology
    assert re.search("^node2 +up +/baltimore", head.run("sector status").stdout, re.MULTILINE)
    assert states(head) == dict.fromkeys(SLAVES, "up")
    assert head.run("cat /sector/hello.txt").stdout == "hello\n"


def test_a_stop_is_clean_and_keeps_what_an_open_file_had_buffered(head, node1):
    head.run(f"exec 3>/sector/open; printf kept >&3; systemctl stop {UNITS}; exec 3>&- || true")
    assert "fuse.sector" not in head.run("cat /proc/mounts").stdout
    assert {head.show(unit, "Result") for unit in UNITS.split()} == {"success"}
    head.run(f"systemctl start {UNITS}")
    assert node1.run("cat /sector/open").stdout == "kept"


def test_a_disk_is_removed_as_the_page_says(site, head, node1):
    assert "sector drain" in node1.run("sector disk remove disk2", check=False).stderr
    follow(page("disks.md").partition("## Removing")[2].partition("\n##")[0], site[0])
    assert "node1:disk2" not in states(head)
    left = "find /etc/sector /etc/systemd/system /var/lib/sector/credentials -name '*disk2*'"
    assert not node1.run(left).stdout
    assert node1.run("cat /sector/hello.txt").stdout == "hello\n"
