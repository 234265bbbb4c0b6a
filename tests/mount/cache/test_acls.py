from sectorfs.mount.cache.acls import KnownAcls
from sectorfs.protocol.namespace import Attr

PLAIN = Attr(7, 0o100644, 1, *[0] * 9)
CAPABLE = Attr(7, 0o100644, 1, *[0] * 9, capability=b"some")


def test_attributes_that_a_change_has_overtaken_do_not_end_the_doubt():
    known = KnownAcls()
    known.changed(7, is_open=True)
    known.note(PLAIN, is_current=False)
    assert known.attrs == {7: None}
    known.note(PLAIN, is_current=True)
    assert not known.attrs


def test_an_entry_goes_once_the_kernel_cannot_have_its_inode():
    known = KnownAcls()
    known.note(CAPABLE, is_current=True)
    known.forgotten(7)
    known.changed(8, is_open=False)
    known.changed(9, is_open=True)
    known.expire()
    assert known.attrs.keys() == {7, 8, 9}
    known.expire()
    assert known.attrs.keys() == {9}


def test_a_lookup_after_the_kernel_forgot_the_inode_keeps_its_entry():
    known = KnownAcls()
    known.note(CAPABLE, is_current=True)
    known.forgotten(7)
    known.expire()
    known.note(CAPABLE, is_current=True)
    known.expire()
    known.expire()
    assert known.attrs == {7: CAPABLE}
