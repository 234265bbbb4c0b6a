import errno

import pytest
import trio
from hypothesis import given
from hypothesis import strategies as st

from sectorfs.master.fs.lease_table import LONGEST_FLUSH, HeldLease, LeaseTable, RecallStep
from sectorfs.protocol.files import RecallLease, ReleaseLease, TakeLease
from sectorfs.protocol.sessions import EndSession
from tests.support.master import RECALL_TIMEOUT, on_both_stores, refused

SESSIONS = [b"a", b"b", b"c"]


@given(st.lists(st.tuples(st.sampled_from(["ask", "release", "quit"]), st.sampled_from(SESSIONS))))
def test_one_session_writes_at_a_time_in_the_order_of_asking(events):
    table, waiting, holder = LeaseTable(10), [], None
    for event, session in events:
        if event == "ask" and session != holder and session not in waiting:
            table.join_queue(1, session)
            waiting.append(session)
        elif event == "quit" and session in waiting:
            table.leave_queue(1, session)
            waiting.remove(session)
        elif event == "release" and session == holder:
            del table.held[1]
            holder = None
        allowed = [one for one in SESSIONS if table.may_write(1, one)]
        assert allowed == ([holder] if holder else waiting[:1] or SESSIONS)
        if waiting and not holder:
            table.held[1] = HeldLease(holder := waiting.pop(0), 1)
            table.leave_queue(1, holder)


@given(st.lists(st.floats(0.1, 15), max_size=40))
def test_a_lease_is_revoked_only_after_silence_or_an_endless_flush(pauses):
    table = LeaseTable(10)
    table.held[1] = HeldLease(b"a", 1)
    now = last_commit = 0.0
    commits = [sum(pauses[: count + 1]) for count in range(len(pauses))]
    while (pressed := table.next_recall_step(1, now))[0] is not RecallStep.REVOKE:
        assert now < min(last_commit + 10, 10 * LONGEST_FLUSH)
        now = min([pressed[1], *commits[:1]])
        if commits and now == commits[0]:
            table.committed(1, last_commit := commits.pop(0))
    assert now == min(last_commit + 10, 10 * LONGEST_FLUSH)


async def test_the_lease_on_a_closed_file_does_not_outlast_its_session(master, alice, root):
    await alice.write("f")
    await alice.call(EndSession())
    await master.restart()
    await root.connect()
    assert (await root.commit(await root.open("f", write=True), 10)).size == 20


def test_a_holder_is_asked_afresh_by_a_waiter_who_comes_much_later():
    table = LeaseTable(10)
    table.held[1] = HeldLease(b"a", 1)
    assert [table.next_recall_step(1, now)[0] for now in (0, 3600)] == [
        RecallStep.RECALL,
        RecallStep.RECALL,
    ]


async def test_a_holder_that_ignores_the_recall_is_fenced(alice, bob):
    first = await alice.create("f", 0o666)
    second = await bob.open("f", write=True)
    began = trio.current_time()
    lease = await bob.call(TakeLease(second.handle))
    assert trio.current_time() - began == pytest.approx(RECALL_TIMEOUT)
    assert set(alice.told) == {RecallLease(first.attr.ino, first.lease.fence)}
    assert lease.fence > first.lease.fence
    with refused(errno.ENOLINK):
        await alice.commit(first, lease=first.lease)


async def test_a_holder_that_is_flushing_keeps_its_lease_to_the_end(alice, bob, nursery):
    async def flush():
        for number in range(4):
            await trio.sleep(RECALL_TIMEOUT - 0.5)
            await alice.commit(first, 10 * number, lease=first.lease)
        await alice.call(ReleaseLease(first.attr.ino, first.lease.fence))

    first = await alice.create("f", 0o666)
    second = await bob.open("f", write=True)
    nursery.start_soon(flush)
    assert (await bob.call(TakeLease(second.handle))).attr.size == 40


@pytest.mark.parametrize("change", [{"size": 3}, {"mtime": 5}, {"atime": 5}, {"uid": 7}])
async def test_attributes_are_set_only_after_the_holders_flush(alice, root, nursery, change):
    async def flush():
        await trio.sleep(1)
        await alice.commit(opened, lease=opened.lease)
        await alice.close(opened)

    opened = await alice.create("f")
    nursery.start_soon(flush)
    await root.change("f", **change)
    attr = await root.stat("f")
    assert attr.allocated and {key: getattr(attr, key) for key in change} == change


async def test_closing_needs_no_commit_and_leaves_no_lease_for_long(master, alice):
    opened = await alice.create("f")
    before = master.term.store.committed
    await alice.close(opened)
    assert master.term.store.committed == before
    await trio.sleep(1)
    assert master.count("leases") == 0


async def test_a_lease_taken_right_after_a_close_is_stored(master, alice, bob):
    await alice.close(await alice.create("f", 0o666))
    opened = await bob.open("f", write=True)
    lease = await bob.call(TakeLease(opened.handle))
    await trio.sleep(1)
    await master.restart()
    await bob.connect([opened.handle])
    assert (await bob.commit(opened, lease=lease)).size == 10


@on_both_stores
async def test_a_lease_and_its_handle_hold_after_a_restart(master, alice):
    opened = await alice.create("f")
    await alice.commit(opened, lease=opened.lease)
    await master.restart()
    await alice.connect([opened.handle])
    assert (await alice.commit(opened, 10, lease=opened.lease)).size == 20
