"""The comparisons of two inodes, against trying every user with every set of groups."""

import itertools
import os
import random

from msgspec.structs import replace

from sectorfs.auth.acls import access_value, checked_value, plain_mode, split_value
from sectorfs.auth.audience import narrowed, rights_beyond
from sectorfs.auth.permissions import UserRights
from sectorfs.protocol.namespace import Attr
from sectorfs.protocol.sessions import Caller
from tests.support.acls import random_acl

GROUPS = [1001, 1003, 2000, 2001]
EVERYONE = [
    UserRights(Caller(uid, 9, groups))
    for uid in (1002, 1003, 1004)
    for count in range(len(GROUPS) + 1)
    for groups in itertools.combinations(GROUPS, count)
]


def pairs():
    chance = random.Random(1)

    def folder():
        bits, acl = split_value(random_acl(chance))
        return Attr(5, 0o40000 | bits, 2, 1001, chance.choice(GROUPS), *[0] * 7, acl=acl)

    return [(folder(), folder()) for _ in range(300)]


def test_rights_beyond_are_exactly_those_that_somebody_gains():
    for one, other in pairs():
        gained = {
            bit
            for user, bit in itertools.product(EVERYONE, (1, 2, 4))
            if user.may(one, bit) and not user.may(other, bit)
        }
        assert rights_beyond(one, other) == sum(gained)


def test_a_narrowed_inode_admits_only_whom_both_admit():
    for one, other in pairs():
        mode, acl = narrowed(one, other)
        assert checked_value(access_value(mode, acl)) == access_value(mode, acl)
        result = replace(one, mode=mode, acl=acl)
        for user, want in itertools.product(EVERYONE, range(1, 8)):
            assert not user.may(result, want) or (user.may(one, want) and user.may(other, want))
        mode, acl = narrowed(one, one)
        assert not rights_beyond(one, replace(one, mode=mode, acl=acl)) & os.R_OK


def test_a_plain_mode_admits_nobody_new():
    for one, _ in pairs():
        assert not rights_beyond(replace(one, mode=plain_mode(one.mode, one.acl), acl=b""), one)
