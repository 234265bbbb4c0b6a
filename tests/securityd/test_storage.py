import contextlib
import errno
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from sectorfs.auth import refusals
from sectorfs.auth.certificates import DAY, new_key
from sectorfs.auth.recovery import RecoveryKey, seal
from sectorfs.auth.tokens import Token
from sectorfs.protocol.security import Event, ReadAudit
from sectorfs.securityd import audit, ca, members, state
from sectorfs.securityd.state import StateFile
from sectorfs.wire.identity import Role
from tests.support.damage import middle_leaf, zero_page
from tests.support.security import refused


@pytest.fixture
def file(tmp_path):
    ca.create_cluster(tmp_path)
    return StateFile(tmp_path)


def test_state_that_is_newer_damaged_or_missing_is_refused(file):
    file.path.write_text(json.dumps({"format": state.FORMAT + 1, "accounts": "another shape"}))
    with refused("newer release", errno.EPROTO):
        file.read()
    file.path.write_text("{")
    with refused("is damaged", errno.EIO):
        file.read()
    file.path.unlink()
    with refused("sector init", errno.ENOENT):
        file.read()


def test_a_full_state_takes_nothing_new_but_can_still_be_changed(file, monkeypatch):
    monkeypatch.setattr(state, "MAX_STATE_BYTES", 10)
    with refused("over the limit", errno.ENOSPC):
        ca.issue_credentials(file.path.parent, Role.HOST, "desk", file.path.parent / "desk")
    with file.change() as changing:
        changing.accounts_required = True
    assert (file.read().accounts_required, file.read().members) == (True, {})


def test_only_its_own_recovery_key_opens_a_seal_and_only_unchanged():
    key = RecoveryKey.generate()
    sealed = seal(key.public_key, b"metadata")
    assert key.unseal(sealed) == b"metadata"
    flipped = sealed[:-1] + bytes([sealed[-1] ^ 1])
    for opener, blob in ((RecoveryKey.generate(), sealed), (key, flipped), (key, b"")):
        with refused("damaged, or was sealed for another", errno.EBADMSG):
            opener.unseal(blob)


def test_a_mistyped_recovery_key_is_told_from_a_wrong_one():
    text = RecoveryKey(bytes(range(32))).text()
    for typo in (text[:-1], text[8:], "Z" + text[1:], "", "é"):
        with refused("typing mistakes", errno.EINVAL):
            RecoveryKey.parse(typo)


@given(st.integers(0, 100), st.text(max_size=5))
def test_a_token_cut_short_is_refused_as_such(length, junk):
    text = Token("head:7500", Role.SLAVE, "node1", bytes(range(32)), bytes(range(40, 56))).text()
    with refused("not a whole token", errno.EINVAL):
        Token.parse(text[: min(length, len(text) - 6)] + junk)


def test_a_flood_of_refusals_is_counted_rather_than_listed():
    budget = refusals.RefusalBudget()
    listed = [entry for n in range(1000) for entry in budget.entries("eve", f"no {n}", 100)]
    assert len(listed) == refusals.MOST_FROM_ONE
    assert [len(budget.entries("ana", "no", 101)) for _ in range(3)] == [1, 0, 0]
    listed += [entry for number in range(1000) for entry in budget.entries(f"{number}", "no", 102)]
    assert len(listed) == refusals.MOST_IN_ALL - 1
    assert [(entry.who, entry.what) for entry in budget.summaries(160)] == [
        ("eve", "940 more refusals within a minute"),
        ("ana", "2 more refusals within a minute"),
        ("others", "461 more refusals within a minute"),
    ]


def test_a_search_goes_on_through_pages_that_have_no_match(tmp_path, monkeypatch):
    monkeypatch.setattr(audit, "SEARCHED_AT_ONCE", 2)
    with contextlib.closing(audit.AuditLog(tmp_path)) as log:
        for what in ("needle 1", *["hay"] * 5, "needle 2"):
            log.record(Event.JOB, "uid 5", what)
        pages = [log.read(ReadAudit(9, containing="needle"))]
        while pages[-1].before:
            pages.append(log.read(ReadAudit(9, containing="needle", before=pages[-1].before)))
    found = [[entry.what for entry in page.entries] for page in pages]
    assert found == [["needle 2"], [], [], ["needle 1"]]


def test_refusals_push_no_change_out_of_the_audit_log(tmp_path, monkeypatch):
    monkeypatch.setattr(audit, "KEPT_OF_EACH_EVENT", 3)
    with contextlib.closing(audit.AuditLog(tmp_path)) as log:
        log.record(Event.CHANGE, "admin", "change")
        for number in range(10):
            log.refusal("eve", f"refusal {number}")
        first = log.read(ReadAudit(3))
        rest = log.read(ReadAudit(3, before=first.before))
        found = log.read(ReadAudit(3, containing="al 8"))
    assert [entry.what for entry in first.entries] == ["refusal 9", "refusal 8", "refusal 7"]
    assert ([entry.what for entry in rest.entries], rest.before) == (["change"], None)
    assert [entry.what for entry in found.entries] == ["refusal 8"]


def test_a_flipped_bit_anywhere_in_the_state_is_found_or_harmless(file):
    ca.issue_credentials(file.path.parent, Role.HOST, "desk", file.path.parent / "desk")
    sound, expected = file.path.read_bytes(), file.read()
    for place in range(len(sound)):
        flipped = bytearray(sound)
        flipped[place] ^= 1 << place % 8
        with contextlib.suppress(state.StateLost):
            assert state.decode_state(bytes(flipped), "it") == expected


def test_a_join_drops_the_members_that_expired_long_ago_and_no_others(file):
    def join(name, day):
        present = members.Liveness(day * DAY)
        secret = members.invite(changing, Role.HOST, name, 60, present)
        members.join(changing, secret, [new_key()[1]], present)
        return {member.name: member.revoked for member in changing.members.values()}

    with file.change() as changing:
        join("stolen", 20_000)
        join("retired", 20_000)
        members.revoke(changing, "stolen", None, members.Liveness(20_000 * DAY))
        assert join("second", 20_359) == {"stolen": True, "retired": False, "second": False}
        assert join("third", 20_361) == {"second": False, "third": False}


@pytest.mark.parametrize("part", ["sqlite_schema", "entries", "by_event"])
def test_a_damaged_audit_log_is_set_aside_and_the_next_says_so(tmp_path, part):
    with contextlib.closing(audit.AuditLog(tmp_path)) as log:
        log.record(Event.JOB, "uid 5", "before")
    path = tmp_path / audit.AUDIT_FILE
    zero_page(path, 1 if part == "sqlite_schema" else middle_leaf(path, part))
    with contextlib.closing(audit.AuditLog(tmp_path)) as log:
        log.record(Event.JOB, "uid 5", "after")
        after, notice = log.read(ReadAudit(9)).entries
    (aside,) = tmp_path.glob("audit.db.damaged-*")
    assert after.what == "after" and str(aside) in notice.what
