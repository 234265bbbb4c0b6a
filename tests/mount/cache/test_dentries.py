from sectorfs.mount.cache.dentries import DentryTracker
from sectorfs.mount.cache.protocol import HOLD_TICKS
from sectorfs.protocol.namespace import Attr

OLD, NEW = (10, b"old"), (11, b"new")


def attr(nlink=1, ctime=1):
    return Attr(20, 0o100644, nlink, 0, 0, 0, 0, 0, 0, 0, ctime, 1)


def holding(found=None):
    held = DentryTracker()
    assert held.note(OLD, found or attr())
    return held


def wait(held, ticks):
    for _ in range(ticks):
        held.tick()


def test_a_name_is_held_for_a_while_and_no_rival_of_its_own():
    held = holding()
    wait(held, HOLD_TICKS)
    assert (list(held.suspect_aliases(NEW, attr())), list(held.suspect_aliases(OLD, attr()))) == (
        [OLD],
        [],
    )
    held.tick()
    assert not any(held.suspect_aliases(NEW, attr()))


def test_a_lookup_that_takes_long_is_judged_by_when_it_arrived():
    held = holding()
    arrived = held.snapshot
    wait(held, 10 * HOLD_TICKS)
    assert list(held.suspect_aliases(NEW, attr(), arrived)) == [OLD]


def test_the_kernel_may_not_cache_a_name_beside_a_rival():
    assert not holding().note(NEW, attr(ctime=2))


def test_links_are_rivals_only_if_the_file_or_one_of_them_has_changed():
    held = holding(attr(nlink=2))
    assert held.note(NEW, attr(nlink=2))
    assert list(held.suspect_aliases(NEW, attr(nlink=2, ctime=2))) == [OLD]
    held.confirm(attr(nlink=2, ctime=2))
    assert not any(held.suspect_aliases(NEW, attr(nlink=2, ctime=2)))
    held.mark_changed(OLD, 20)
    assert list(held.suspect_aliases(NEW, attr(nlink=2, ctime=2))) == [OLD]


def test_a_dropped_name_is_let_go_unless_the_kernel_has_learnt_it_again():
    held = holding()
    first = held.mark_changed(OLD, 20)
    held.note(OLD, attr())
    held.dropped(OLD, 20, first)
    assert list(held.suspect_aliases(NEW, attr())) == [OLD]
    held.dropped(OLD, 20, held.mark_changed(OLD, 20))
    assert not any(held.suspect_aliases(NEW, attr()))


def test_a_rename_here_leaves_only_the_new_name():
    held = holding()
    held.moved(20, OLD, NEW)
    assert (list(held.suspect_aliases(NEW, attr())), list(held.suspect_aliases(OLD, attr()))) == (
        [],
        [NEW],
    )
