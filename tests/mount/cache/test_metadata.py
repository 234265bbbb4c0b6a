from sectorfs.mount.cache.metadata import AttrAnswer, ExpiringMap, MetadataCache
from sectorfs.mount.cache.protocol import CONTENTION_SECONDS
from sectorfs.protocol.namespace import JOBS_INO, Attr, Entry
from sectorfs.protocol.sessions import CACHE_SECONDS

NAME, OTHER = (10, b"name"), (10, b"other")


def answer(asked, ino=20):
    return AttrAnswer(Attr(ino, 0o100644, 1, 0, 0, 0, 0, 0, 0, 0, 0, 1), asked)


def told(name=NAME):
    answers = MetadataCache()
    answers.note_attr(answer(100), 100)
    answers.note_name(name, answer(100), 100)
    return answers


def test_an_answer_is_trusted_from_when_it_was_asked_for():
    assert 0 < MetadataCache().note_attr(answer(100), 100.5) <= CACHE_SECONDS - 0.5
    assert told().lookup(NAME, 100.5).attr == answer(100).attr
    assert told().lookup(NAME, 100 + CACHE_SECONDS) is None


def test_an_answer_overtaken_by_a_change_is_not_kept():
    answers = MetadataCache()
    answers.changed(20, 100.1)
    answers.changed_elsewhere(NAME, 100.1)
    assert answers.note_attr(answer(100), 100.2) == 0
    assert answers.note_name(NAME, answer(100), 100.2) == 0
    assert answers.attr(20, 100.2) is None
    assert answers.note_attr(answer(100.2), 100.3) > 0


def test_names_in_the_spool_are_never_kept():
    name = (JOBS_INO, b"job.done")
    assert MetadataCache().note_name(name, answer(100), 100) == 0
    assert told(name).lookup(name, 100) is None


def test_a_folder_that_another_mount_changes_under_the_kernel_leaves_the_kernel_for_a_while():
    answers = told()
    assert answers.changed_elsewhere(NAME, 100.1) > 100.1
    assert answers.note_name(OTHER, answer(101), 101) == 0
    later = 101 + CONTENTION_SECONDS
    assert answers.note_name(OTHER, answer(later), later) > 0


def test_a_change_to_a_name_that_the_kernel_lacks_costs_nothing():
    answers = told()
    assert answers.changed_elsewhere(OTHER, 100.1) < 100.1
    assert answers.note_name(NAME, answer(100.2), 100.2) > 0


def test_a_rename_here_takes_the_kernels_time_out_to_the_new_name():
    answers = told()
    answers.moved_here([NAME, OTHER], [20, 0], 100.1)
    assert answers.lookup(NAME, 100.2) is answers.attr(20, 100.2) is None
    assert answers.changed_elsewhere(OTHER, 100.2) > 100.2


def test_removing_a_forgotten_name_outdates_every_answer():
    answers = told()
    answers.moved_here([OTHER], [0], 100.1)
    assert answers.attr(20, 100.2) is None


def test_a_folders_attributes_follow_a_child_made_here_and_older_ones_are_outdated():
    answers = told()
    child = Attr(30, 0o40755, 2, 0, 0, 0, 0, 0, 7, 7, 7, 1)
    answers.made_here((20, b"child"), child, 100.1)
    assert answers.note_attr(answer(100), 100.2) == 0
    for folder in (answers.attr(20, 100.2).attr, answers.lookup(NAME, 100.2).attr):
        assert (folder.nlink, folder.mtime, folder.ctime) == (2, 7, 7)
    assert answers.attr(20, 100 + CACHE_SECONDS) is None


def test_old_items_are_let_go():
    recent = ExpiringMap(1.0)
    for tick in range(100):
        recent.put(tick, True, tick / 10)
    kept = [tick for tick in range(100) if recent.get(tick, False)]
    assert set(range(90, 100)) <= set(kept) <= set(range(78, 100))


def test_a_listing_holds_until_one_of_its_own_entries_changes():
    entries = [Entry(NAME[1], 1, answer(100).attr)]
    for subject, holds in ((OTHER, True), (21, True), (NAME, False), (20, False)):
        answers = MetadataCache()
        answers.changed(subject, 100.1)
        assert bool(answers.trust_listed(NAME[0], entries, 100, 100.2)) == holds
        assert answers.trust_listed(NAME[0], entries, 100.2, 100.3) > 0
    answers.all_changed(100.3)
    assert answers.trust_listed(NAME[0], entries, 100.2, 100.4) == 0
