import errno

import pytest
from msgspec.structs import replace

from sectorfs.auth.tickets import TICKET_SECONDS, MasterSigner, Signer
from sectorfs.protocol.extents import NewExtent
from tests.support.security import refused

EXTENT = bytes(range(16))


@pytest.fixture
def master():
    return MasterSigner(b"s" * 32)


def test_a_ticket_covers_only_its_extent_range_and_time(master):
    slave, ticket = Signer(master.slave_key), master.ticket(EXTENT, 10, 20, now=0)
    slave.check_ticket(ticket, EXTENT, 10, 20, TICKET_SECONDS)
    with refused("no ticket covers"):
        slave.check_ticket(ticket, EXTENT, 10, 21, 0)
    with refused("expired", errno.EKEYEXPIRED):
        slave.check_ticket(ticket, EXTENT, 10, 20, TICKET_SECONDS + 1)
    with refused("not valid"):
        slave.check_ticket(ticket, bytes(16), 10, 20, 0)
    for edit in ({"start": 0}, {"start": -1}, {"end": 99}, {"expires": 999}, {"signature": b""}):
        with refused("not valid"):
            slave.check_ticket(replace(ticket, **edit), EXTENT, 10, 20, 0)


def test_a_slave_cannot_sign_a_handle(master):
    claims = (b"session", 1, 2, True, True, 0)
    master.check_handle(master.handle(*claims), b"session")
    with refused("not valid"):
        master.check_handle(Signer(master.slave_key).handle(*claims), b"session")
    with refused("not valid"):
        master.check_handle(master.handle(*claims), b"another")


def test_a_new_generation_voids_the_old_key_but_no_open_file_or_write(master):
    revoked = Signer(master.slave_key)
    handle = master.handle(b"session", 1, 2, True, True, 0)
    written = NewExtent(EXTENT, 5, 6, True, [revoked.receipt(1, EXTENT, 5, 6, True)])
    master.use_generation(1)
    slave = Signer(master.slave_key)
    forged = revoked.ticket(EXTENT, 0, 5, 0)
    for checker in (master, slave):
        with refused("replaced key", errno.EKEYEXPIRED):
            checker.check_ticket(forged, EXTENT, 0, 5, 0)
    with refused("replaced key", errno.EKEYEXPIRED):
        slave.check_grant(revoked.grant(EXTENT[:8], 0), EXTENT, 0)
    relabelled = Signer(b"\0\1" + revoked.slave_key[2:]).ticket(EXTENT, 0, 5, 0)
    with refused("not valid"):
        slave.check_ticket(relabelled, EXTENT, 0, 5, 0)
    master.check_handle(handle, b"session")
    master.check_receipts(written)
    with refused("not valid"):
        master.check_receipts(replace(written, length=50))
