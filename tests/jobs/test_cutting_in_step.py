"""The planner and the runner together, on pairs of files in memory."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from sphered.jobs.planning.segments import StageInput
from sphered.jobs.planning.stage import StagePlanner, SurveyPlanner
from sphered.jobs.streams import StoredPart, StoredStream
from sphered.model.protocol import Command, Task
from sphered.model.spec import Stage
from sphered.records import plan
from sphered.records.boundaries import survey
from sphered.records.formats import Format
from tests.support.runner import Bench

lengths = st.integers(1, 30)


@pytest.fixture(scope="module")
def bench(tmp_path_factory):
    return Bench(tmp_path_factory.mktemp("bench"))


def segments_of(bench, texts, count, size):
    """Each segment's records, and those of its companion."""
    data = {StoredPart(b"%d" % n, len(text), list): text for n, text in enumerate(texts)}
    first, second = data
    first.companions = [second]
    stage = Stage("cat", records=f"lines:{count}", segment_size=size)
    planner = StagePlanner(stage, [StageInput(StoredStream("", [first]))], 1)
    for part in planner.heads_wanted()[0]:
        planner.see_head(part, data[part])
    segments = planner.plan().segments

    def contents(segment):
        task = segment.task(Task(Command("")), 0, lambda part, *_: bench.source(data[part]))
        return [bench.content(each) for each in (*task.inputs, *task.companions)]

    surveys = SurveyPlanner(segments)
    surveys.apply(survey(c.given, c.stored) for each in surveys.surveys for c in contents(each))
    assert not any(segment.failure for segment in segments)
    pairs = [pair for pair in map(contents, segments) if pair[0].is_wanted]
    return [[list(content.records()) for content in pair] for pair in pairs]


@settings(max_examples=150, deadline=None)
@given(
    st.lists(st.tuples(lengths, lengths), max_size=12),
    st.integers(1, 4),
    st.integers(1, 200),
    st.sampled_from([b"\n", b"\r\n"]),
    st.sampled_from([b"", b"\xef\xbb\xbf"]),
    st.booleans(),
)
def test_every_segment_has_the_same_records_of_both_files(
    bench, sizes, count, size, end, mark, cut
):
    records = [
        [(b"%d" % n * each[side] + end) * count for n, each in enumerate(sizes)] for side in (0, 1)
    ]
    first, second = (b"".join(side) for side in records)
    second = (
        mark + (second.removesuffix(b"\n") if cut and end == b"\n" else second) if sizes else b""
    )
    segments = segments_of(bench, [first, second], count, size)
    assert all(len(own) == len(other) for own, other in segments)
    assert [[record for pair in segments for record in pair[side]] for side in (0, 1)] == records


@given(st.text("a\n", min_size=1, max_size=60), st.integers(1, 20))
def test_cutting_at_lines_drops_just_the_cuts_of_ranges_without_a_line(text, size):
    starts = {0} | {at + 1 for at, letter in enumerate(text) if letter == "\n"}
    nominal = plan.cut(Format.parse("lines"), b"", len(text), size)
    wanted = [start for start, end in nominal if starts & set(range(start, end))]
    assert plan.cut_at_lines(text.encode(), size) == list(
        zip(wanted, [*wanted[1:], len(text)], strict=True)
    )
