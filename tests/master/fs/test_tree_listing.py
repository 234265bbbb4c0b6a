import errno

from sectorfs.master.fs import tree_listing
from sectorfs.protocol.trees import ListEntries
from tests.support.master import on_both_stores, refused


@on_both_stores
async def test_pages_give_every_entry_of_several_folders_once(alice, monkeypatch):
    monkeypatch.setattr(tree_listing, "MAX_ENTRIES", 2)
    one, two = [(await alice.mkdir(path)).ino for path in ("one", "two")]
    for path in ("two/b", "one/z", "one/y", "one/x"):
        await alice.write(path)
    await alice.symlink("../one", "two/a")
    found, after, more = [], (0, b""), True
    while more:
        page = await alice.ask(ListEntries, [two, one], after=after)
        found += [(each.folder, each.name, each.target) for each in page.entries]
        after, more = found[-1][:2], page.more
    assert found == [
        *((one, name, b"") for name in (b"x", b"y", b"z")),
        (two, b"a", b"../one"),
        (two, b"b", b""),
    ]


async def test_it_keeps_to_the_callers_rights(alice, bob):
    plain, unlisted, closed = [
        (await bob.mkdir(name, mode)).ino
        for name, mode in (("p", 0o755), ("u", 0o711), ("c", 0o744))
    ]
    await bob.write("p/open")
    await bob.write("p/private", mode=0o600)
    await bob.write("u/known")
    entries = (await alice.ask(ListEntries, [plain])).entries
    assert {each.name: each.is_readable for each in entries} == {b"open": True, b"private": False}
    assert len((await alice.ask(ListEntries, [unlisted], b"known")).entries) == 1
    for folders, name in (([plain, unlisted], b""), ([closed], b""), ([closed], b"x")):
        with refused(errno.EACCES):
            await alice.ask(ListEntries, folders, name)
