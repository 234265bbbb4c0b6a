from sphered.api.history import MAX_BYTES, MAX_STEPS, History, PastRequest


def add(history, stream, *sources, size=1):
    history.add(PastRequest(stream, bytes(size), frozenset(sources)))


def test_a_released_stream_is_kept_only_while_another_is_made_from_it():
    history = History()
    add(history, "input")
    add(history, "first", "input")
    add(history, "second", "first", "input")
    history.release("first")
    assert list(history.steps) == ["input", "first", "second"]
    history.release("second")
    assert list(history.steps) == ["input"] and not history.has_forgotten


def test_a_long_session_keeps_what_it_uses_and_the_latest_of_the_rest():
    history = History()
    add(history, "input")
    add(history, "table", "input")
    for number in range(2 * MAX_STEPS):
        history.use("table")
        add(history, f"stage {number}")
    latest = [f"stage {number}" for number in range(MAX_STEPS + 2, 2 * MAX_STEPS)]
    assert list(history.steps) == ["input", "table", *latest]


def test_a_chain_of_large_requests_stays_within_the_limit_and_can_be_repeated():
    history = History()
    add(history, "0")
    for number in range(1, 40):
        add(history, str(number), str(number - 1), size=4 << 20)
    assert history.has_forgotten
    assert sum(len(step.request) for step in history.steps.values()) <= MAX_BYTES
    assert all(step.sources <= history.steps.keys() for step in history.steps.values())
