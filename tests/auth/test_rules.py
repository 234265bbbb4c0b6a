import os

import pytest

from sectorfs.auth.rules import NOBODY, AccessRules, check_address
from sectorfs.protocol.security import Account
from sectorfs.protocol.sessions import Caller
from sectorfs.wire.identity import Peer, Role
from tests.support.security import policy, refused

ANA = Account("ana", 2001, 100, (200,), read=("/data",), write=("/home/ana",))
ROOT = Caller(0, 0, (0, 4))


def user(rules, role, caller, squash_root=True):
    return rules.user(Peer(role, "ana"), caller, squash_root=squash_root)


def test_root_is_squashed_on_trusted_hosts_unless_the_admin_says_otherwise():
    rules = AccessRules(policy())
    assert user(rules, Role.HOST, ROOT) == Caller(NOBODY, NOBODY, (4,))
    assert user(rules, Role.HOST, Caller(7, 0)) == Caller(7, NOBODY)
    assert user(rules, Role.HOST, ROOT, squash_root=False) == ROOT
    assert user(rules, Role.ADMIN, ROOT) == ROOT


def test_a_login_is_its_account_whatever_user_it_names():
    assert user(AccessRules(policy(ANA)), Role.ACCOUNT, ROOT) == Caller(2001, 100, (200,))


@pytest.mark.parametrize("role", [Role.SLAVE, Role.SPE, Role.MASTER, Role.SECURITY, Role.ANONYMOUS])
def test_other_roles_may_name_no_user(role):
    with refused("needs the role host"):
        user(AccessRules(policy()), role, Caller(7, 7))


def test_a_job_has_only_groups_that_both_its_submitter_had_and_its_account_has():
    rules = AccessRules(policy(ANA))
    assert user(rules, Role.SPHERED, Caller(2001, 100, (200, 300))) == Caller(2001, 100, (200,))
    assert user(rules, Role.SPHERED, Caller(2001, 300)) == Caller(2001, NOBODY)
    assert user(rules, Role.SPHERED, Caller(7, 300, (5,))) == Caller(7, 300, (5,))


def test_a_removed_accounts_uid_keeps_nothing():
    rules = AccessRules(policy(barred_uids=[2001]))
    with refused("uid 2001 has been removed"):
        user(rules, Role.HOST, Caller(2001, 100))
    assert "removed" in rules.job_refusal(2001)
    assert not rules.privileges(2001).allow((b"home",), os.R_OK)


def test_users_with_no_account_have_their_modes_unless_accounts_are_required():
    lenient, strict = AccessRules(policy(ANA)), AccessRules(policy(ANA, accounts_required=True))
    assert (lenient.privileges(7), lenient.job_refusal(7)) == (None, "")
    for caller in (Caller(7, 7), ROOT):
        with refused("has no account"):
            user(strict, Role.HOST, caller)
    assert "has no account" in strict.job_refusal(7)
    assert user(strict, Role.HOST, Caller(2001, 5)).uid == 2001
    assert user(strict, Role.ADMIN, ROOT) == ROOT


@pytest.mark.parametrize(
    ("path", "allowed"),
    [
        ("", "x"),
        ("home", "x"),
        ("home/ana", "rwx"),
        ("home/ana/a/b", "rwx"),
        ("home/anabel", ""),
        ("home/bob", ""),
        ("data", "rx"),
        ("data/a", "rx"),
        ("other/data", ""),
    ],
)
def test_privileges_cover_whole_folders_and_the_way_to_them(path, allowed):
    privileges = AccessRules(policy(ANA)).privileges(2001)
    names = tuple(path.encode().split(b"/")) if path else ()
    bits = {"r": os.R_OK, "w": os.W_OK, "x": os.X_OK}
    assert "".join(key for key, bit in bits.items() if privileges.allow(names, bit)) == allowed


def test_an_ipv4_peer_of_an_ipv6_listener_is_judged_by_its_ipv4_address():
    check_address("::ffff:10.1.2.3", ["10.1.0.0/16"], "a slave")
    with refused("may not connect"):
        check_address("::ffff:10.2.2.3", ["10.1.0.0/16", "2001:db8::/32"], "a slave")
