import tracemalloc

from hypothesis import given
from hypothesis import strategies as st

from sphered.records.keys import bucket_of, key_of, sorted_by_key


def test_a_key_is_the_text_before_any_tab():
    assert {key_of(line) for line in (b"a b\t1\t2\n", b"a b\n", b"a b\r\n", b"a b")} == {b"a b"}


def test_the_hash_is_xxh3():
    assert bucket_of(b"", 1 << 64) == 0x2D06800538D394C2
    assert bucket_of("é", 97) == bucket_of("é".encode(), 97)


@given(st.lists(st.text("ab\t\x01", max_size=4)), st.integers(0, 2000))
def test_sorting_is_stable_in_any_memory(bench, texts, memory):
    records = [f"{text}\t{number}\n".encode() for number, text in enumerate(texts)]
    assert list(sorted_by_key(records, memory, bench.folder)) == sorted(records, key=key_of)


def test_far_more_than_memory_is_sorted_within_it(tmp_path):
    count, memory = 20_000, 1 << 20
    records = (b"%05d\t%b\n" % (number * 7919 % count, bytes(1000)) for number in range(count))
    tracemalloc.start()
    try:
        keys = enumerate(map(key_of, sorted_by_key(records, memory, tmp_path)))
        assert sum(int(key) == number for number, key in keys) == count
        assert tracemalloc.get_traced_memory()[1] < 3 * memory
    finally:
        tracemalloc.stop()
