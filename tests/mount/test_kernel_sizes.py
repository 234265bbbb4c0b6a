from sectorfs.mount.sizes import Sizes

INO = 7


def test_a_read_that_ends_where_the_kernel_expects_is_answered():
    sizes = Sizes()
    sizes.told(INO, 300, now=0, is_open=False)
    assert not sizes.must_refuse(INO, 300, began=1, now=1)
    assert sizes.quiet_until(INO) < 0


def test_reads_that_meet_a_truncation_are_refused_but_not_their_repeats():
    sizes = Sizes()
    sizes.told(INO, 9000, now=0, is_open=False)
    assert sizes.must_refuse(INO, 300, began=1, now=2)
    assert sizes.must_refuse(INO, 8192, began=1.5, now=2.1)
    assert sizes.quiet_until(INO) > 2.1
    assert not sizes.must_refuse(INO, 300, began=2.2, now=2.3)


def test_notices_wait_for_an_open_files_size_to_be_taken_in():
    sizes = Sizes()
    sizes.told(INO, 300, now=1, is_open=True)
    assert 1 < sizes.quiet_until(INO) < 1.1
