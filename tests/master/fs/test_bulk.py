import errno

import pytest
import trio

from sectorfs.protocol.bulk import (
    BULK_HANDLES,
    MAX_BULK_FILES,
    MAX_BULK_SIZE,
    MAX_BULK_SLICES,
    OpenMany,
)
from sectorfs.protocol.files import GetLayout, GetLayouts
from sectorfs.protocol.sessions import CACHE_SECONDS
from sectorfs.wire.identity import Role
from tests.support.master import ALICE, on_both_stores, refused

FIRST = BULK_HANDLES.start


def spans(slices):
    return [(one.position, one.length, one.extent, one.offset, one.slaves) for one in slices]


@on_both_stores
async def test_each_file_comes_with_its_own_handle_and_map(alice):
    inos = [(await alice.write(name, length)).ino for name, length in [("a", 5), ("b", 7)]]
    opened = await alice.ask(OpenMany, inos[::-1], FIRST)
    alone = await alice.ask(GetLayouts, inos[::-1])
    assert [(file.attr, spans(file.slices)) for file in opened.files] == [
        (each.attr, spans(each.layout.slices)) for each in alone
    ]
    assert [(file.handle.ino, file.handle.writable) for file in opened.files] == [
        (ino, False) for ino in inos[::-1]
    ]
    again = await alice.ask(OpenMany, inos[::-1], FIRST)
    assert [file.handle for file in again.files] == [file.handle for file in opened.files]


async def test_what_may_not_be_read_or_is_not_small_is_left_out(alice, bob):
    folder = await bob.mkdir("private", 0o700)
    fragmented = await alice.create("fragmented")
    for number in range(MAX_BULK_SLICES + 1):
        await alice.commit(fragmented, 20 * number)
    await alice.close(fragmented)
    left_out = [
        folder,
        fragmented.attr,
        await bob.write("private/file"),
        await bob.write("secret", mode=0o600),
        await alice.write("large", MAX_BULK_SIZE + 1),
    ]
    plain = await bob.write("plain")
    opened = await alice.ask(
        OpenMany, [*(each.ino for each in left_out), 1 << 40, plain.ino], FIRST
    )
    assert [file.attr.ino for file in opened.files] == [plain.ino]


async def test_a_file_outlives_its_name_while_its_handle_is_held(alice, root):
    ino = (await alice.write("file")).ino
    [file] = (await alice.ask(OpenMany, [ino], FIRST)).files
    await root.remove("file")
    assert spans((await alice.call(GetLayout(file.handle))).layout.slices) == spans(file.slices)


async def test_a_change_of_any_right_that_the_master_checked_is_announced(master, alice):
    folder = await alice.mkdir("folder")
    ino = (await alice.write("folder/file")).ino
    reader = await master.visit(ALICE, Role.HOST, caches=True)
    assert (await reader.ask(OpenMany, [ino], FIRST)).folders == []  # its kernel checks the path
    await alice.change("folder/file", mode=0o600)
    assert [notice.inos for notice in reader.told] == [[ino]]
    assert folder.ino in (await alice.ask(OpenMany, [ino], FIRST)).folders
    master.set_policy()
    await alice.stat("folder")
    await reader.ask(OpenMany, [], FIRST)
    assert [notice.inos for notice in reader.told] == [[ino], [ino]]


@pytest.mark.parametrize(("answer_after", "waited"), [(0.25, 0.25), (60, CACHE_SECONDS)])
async def test_a_policy_is_in_force_only_once_what_was_opened_ahead_is_void(
    master, alice, answer_after, waited
):
    ino = (await alice.write("file")).ino
    reader = await master.visit(ALICE, Role.HOST, caches=True)
    await reader.ask(OpenMany, [ino], FIRST)
    reader.answer_after, began = answer_after, trio.current_time()
    master.set_policy()
    await master.term.authority.wait_for_clients()
    assert trio.current_time() - began == pytest.approx(waited)


async def test_too_many_files_or_other_handles_numbers_are_refused(alice):
    with refused(errno.E2BIG):
        await alice.ask(OpenMany, [1] * (MAX_BULK_FILES + 1), FIRST)
    with refused(errno.EINVAL):
        await alice.ask(OpenMany, [1], 1)
