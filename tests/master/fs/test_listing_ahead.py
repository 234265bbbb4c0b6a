import errno

from sectorfs.protocol.changes import LeaseFolders
from sectorfs.protocol.namespace import DURABILITY_XATTR, ROOT_INO, ListFolder, ListFolders
from sectorfs.wire.identity import Role
from tests.support.master import ALICE, on_both_stores, refused


async def make_tree(visitor, *paths):
    return [(await visitor.mkdir(path)).ino for path in paths]


@on_both_stores
async def test_folders_come_in_the_order_of_a_walk_and_as_each_lists_alone(alice):
    later, top, second, first, deep = await make_tree(alice, "z", "t", "t/b", "t/a", "t/a/deep")
    await alice.write("t/a/file")
    listings = await alice.ask(ListFolders, top, [later], 1000)
    assert list(listings) == [top, first, deep, second, later]
    assert listings == {ino: await alice.ask(ListFolder, ino) for ino in listings}


async def test_it_stops_when_the_room_is_used(alice):
    top, *_ = await make_tree(alice, "t", *(f"t/{number}" for number in range(100)))
    assert list(await alice.ask(ListFolders, top, [], 50)) == [top]
    assert 1 < len(await alice.ask(ListFolders, top, [], 150)) < 50


async def test_what_cannot_be_listed_at_once_is_left_out(alice, bob):
    [plain] = await make_tree(bob, "plain")
    private = (await bob.mkdir("private", 0o700)).ino
    [hidden] = await make_tree(bob, "private/hidden")
    leased = (await bob.mkdir("leased")).ino
    assert (await bob.ask(LeaseFolders, leased, 100, write_through=True)).folders
    listings = await alice.ask(ListFolders, ROOT_INO, [hidden, 1 << 40], 1000)
    assert plain in listings and not {private, hidden, leased} & listings.keys()
    assert bob.told == []
    with refused(errno.EACCES):
        await alice.ask(ListFolders, private, [], 1000)


async def test_a_change_to_what_came_ahead_is_announced(master, alice):
    top, below = await make_tree(alice, "t", "t/below")
    file = await alice.write("t/below/file")
    walker = await master.visit(ALICE, Role.HOST, caches=True)
    await walker.ask(ListFolders, top, [], 1000)
    await alice.change("t/below/file", mode=0o600)
    await alice.write("t/below/new")
    assert [told.inos for told in walker.told] == [[file.ino], [below]]


async def test_a_folder_in_which_the_client_may_have_unsent_changes_is_left_out(alice):
    top, through, back = await make_tree(alice, "t", "t/through", "t/back")
    await alice.set_xattr("t/back", DURABILITY_XATTR, b"fsync")
    for folder in (through, back):
        assert (await alice.ask(LeaseFolders, folder, 100, write_through=True)).folders
    assert list(await alice.ask(ListFolders, top, [back], 1000)) == [top, through]
