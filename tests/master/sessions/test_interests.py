"""What each client may have cached."""

from hypothesis import given
from hypothesis import strategies as st

from sectorfs.master.sessions.interests import Interests

READERS = "abc"


@given(st.lists(st.tuples(st.sampled_from(READERS), st.sampled_from([0, 0.3, 0.8, 1.5]))))
def test_a_reader_is_alone_just_when_nobody_else_has_anything_cached(replies):
    interests, now = Interests(), 10.0
    for reader, pause in replies:
        interests.note(reader, [1], now)
        now += pause
        for asker in (*READERS, None):
            assert interests.is_alone(asker, now) == (not interests.readers(1, now, asker))
