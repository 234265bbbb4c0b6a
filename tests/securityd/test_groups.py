"""Named groups: what an admin may do to them, and whom they bind."""

import errno
import json
import os

import pytest

from sectorfs.auth.rules import AccessRules
from sectorfs.protocol.groups import AddGroup, ChangeGroup, Group, ListGroups, RemoveGroup
from sectorfs.protocol.security import Account, Event
from sectorfs.protocol.sessions import Caller
from sectorfs.wire.identity import Peer, Role
from tests.securityd.test_cluster_users import Person, administer, failure_of
from tests.support.security import policy, refused
from tests.support.waiting import wait_for


@pytest.fixture
async def lab(realm):
    await realm.add("ana", 2001, groups=(300, 7))
    await realm.add("ben", 2002)
    await realm.add("carl", 2003)
    assert (await realm.ask(AddGroup(Group("lab", 300, ("ben",))))).in_force
    return realm


async def test_each_change_reaches_the_master_and_the_audit_log(lab):
    def groups():
        return {account.name: account.groups for account in lab.authority.policy.accounts}

    assert await lab.ask(ListGroups()) == [Group("lab", 300, ("ana", "ben"))]
    await lab.ask(ChangeGroup("lab", joining=("carl", "ana"), leaving=("ben",)))
    assert groups() == {"ana": (300, 7), "ben": (), "carl": (300,)}
    await lab.ask(ChangeGroup("lab", new_name="sky", gid=301, members=("ana", "ben")))
    assert groups() == {"ana": (301, 7), "ben": (301,), "carl": ()}
    await lab.ask(RemoveGroup("sky"))
    assert groups() == {"ana": (7,), "ben": (), "carl": ()}
    assert [entry.partition(": ")[2] for entry in await lab.audit(Event.CHANGE)][3:] == [
        "added the group lab: gid 300, members ana, ben",
        "changed the group lab: added carl, removed ben",
        "changed the group lab: name sky, gid 301, added ben, removed carl",
        "removed the group sky: gid 301, members ana, ben",
    ]


async def test_a_refused_change_leaves_everything_as_it_was(lab):
    await lab.ask(AddGroup(Group("bens", 2002)))
    before = await lab.ask(ListGroups())
    for request, words, code in [
        (AddGroup(Group("LAB", 301)), "exists already", errno.EEXIST),
        (AddGroup(Group("other", 300)), "exists already", errno.EEXIST),
        (AddGroup(Group("root", 0)), "0 cannot be a group's gid", errno.EINVAL),
        (AddGroup(Group("301", 302)), "read as a gid", errno.EINVAL),
        (AddGroup(Group("a\nb", 302)), "is not a name", errno.EINVAL),
        (ChangeGroup("lab", joining=("carl", "nobody")), "no account 'nobody'", errno.ENOENT),
        (ChangeGroup("lab", leaving=("ana", "carl")), "'carl' is not a member", errno.ENOENT),
        (ChangeGroup("lab", gid=2003), "'carl' has the gid", errno.EEXIST),
        (ChangeGroup("lab"), "nothing to change", errno.EINVAL),
        (RemoveGroup("bens"), "primary group of 'ben'", errno.EBUSY),
        (RemoveGroup("LAB"), "did you mean lab", errno.ENOENT),
        (RemoveGroup("sky"), "no group 'sky'", errno.ENOENT),
    ]:
        with refused(words, code):
            await lab.ask(request)
    with refused("needs the role admin"):
        await lab.ask(ChangeGroup("lab", joining=("carl",)), await lab.log_in("carl"))
    assert await lab.ask(ListGroups()) == before


@pytest.mark.parametrize("role", [Role.HOST, Role.SPHERED])
def test_named_groups_bind_an_accounts_uid_on_hosts_and_in_running_jobs(role):
    ana = Account("ana", 2001, 2001, groups=(7, 300))
    rules = AccessRules(policy(ana, named_gids=[300, 301]))

    def acts_as(*ids):
        return rules.user(Peer(role), Caller(*ids), squash_root=True)

    assert acts_as(2001, 2001, (7, 301)) == Caller(2001, 2001, (7, 300))
    assert acts_as(2001, 301).gid != 301
    assert acts_as(2002, 2002, (301,)) == Caller(2002, 2002, (301,))  # has no account


@pytest.mark.needs_root
async def test_a_running_mount_and_jobs_gain_and_lose_a_group(cluster, folder):
    ana = Person(cluster, cluster.mount, folder)
    login = await ana.log_in()
    login.save(config := cluster.home / f"{ana.name}.toml")
    mount = cluster.add_mount(config=config)
    gid, name = ana.uid + 10_000, f"lab{ana.uid}"
    (folder / "lab").mkdir(0o750)
    (folder / "lab/plan").write_text("ours\n")
    os.chown(folder / "lab", 0, gid)
    plan = f"{folder.name}/lab/plan"

    def may_enter():
        return os.access((mount / plan).parent, os.X_OK)

    try:
        assert not may_enter()
        cluster.sector("group", "add", name, "--gid", gid, "--members", ana.name)
        assert (mount / plan).read_text() == "ours\n"
        wait_for(may_enter)
        assert ana.submit(plan, f"{ana.home}/copy").wait()
        listed = json.loads(cluster.sector("group", "list", "--json").stdout)
        assert {"name": name, "gid": gid, "members": [ana.name]} in listed

        cluster.sector("group", "remove-member", name, ana.name)
        with pytest.raises(PermissionError):
            (mount / plan).read_text()
        wait_for(lambda: not may_enter())
        ids = {"user": ana.uid, "group": ana.uid, "extra_groups": [gid]}  # as its host still says
        assert "Permission denied" in cluster.shell(f"cat {plan}", check=False, **ids).stderr
        assert "may not search" in failure_of(ana.submit(plan, f"{ana.home}/again"))
    finally:
        cluster.stop([mount.name])
        await administer(cluster, RemoveGroup(name))
