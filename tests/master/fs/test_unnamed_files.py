"""Files that are made with no name, as by O_TMPFILE."""

import errno

import trio

from sectorfs.protocol.namespace import GetAttr, Link
from tests.support.master import on_both_stores, refused


@on_both_stores
async def test_an_unnamed_file_outlasts_a_restart_and_is_linked_once(master, alice):
    await alice.mkdir("d")
    folder = await alice.stat("/")
    opened = await alice.create("/", unnamed=True)
    await alice.commit(opened)
    assert opened.attr.nlink == 0 and await alice.stat("/") == folder
    await master.restart()
    await alice.connect([opened.handle])
    await trio.sleep(2)
    linked = await alice.ask(Link, opened.attr.ino, *await alice.place("d/f"))
    assert (linked.nlink, linked.size, master.count("orphans")) == (1, 10, 0)
    await alice.remove("d/f")
    with refused(errno.ENOENT):
        await alice.ask(Link, opened.attr.ino, *await alice.place("d/again"))


async def test_one_that_gets_no_name_goes_at_its_close_and_not_to_the_trash(master, alice):
    opened = await alice.create("/", unnamed=True)
    await alice.commit(opened)
    await alice.close(opened)
    with refused(errno.ESTALE):
        await alice.ask(GetAttr, opened.attr.ino)
    assert (master.count("slices"), master.count("orphans"), master.count("trashed")) == (0, 0, 0)


async def test_only_its_maker_links_it_and_not_if_it_is_exclusive(alice, bob):
    await alice.mkdir("d")
    with refused(errno.EACCES):
        await bob.create("d/", unnamed=True)
    for linker, exclusive in ((bob, False), (alice, True)):
        opened = await alice.create("/", 0o666, unnamed=True, exclusive=exclusive)
        with refused(errno.ENOENT):
            await linker.ask(Link, opened.attr.ino, *await linker.place("f"))
