"""The planners, driven with bytes in memory."""

import gzip

import pytest

from sphered.jobs.planning.program import ProgramPlanner
from sphered.jobs.planning.segments import StageInput
from sphered.jobs.planning.stage import StagePlanner, SurveyPlanner
from sphered.jobs.streams import StoredPart, StoredStream
from sphered.model.errors import JobFailure
from sphered.model.spec import Stage


def part(name, size=1):
    return StoredPart(name, size, list, name.rpartition(b"/")[2], name)


def plan(files, **keys):
    stream = StoredStream("", [part(name, len(data)) for name, data in files.items()])
    planner = StagePlanner(Stage("cat", **keys), [StageInput(stream)], 8 << 20)
    parts, size = planner.heads_wanted()
    for each in reversed(parts):
        planner.see_head(each, files[each.name][:size])
    return planner.plan()


def test_plain_text_is_cut_and_compressed_text_is_not():
    packed = gzip.compress(b"line\n" * 4)
    made = plan({b"a": b"line\n" * 4, b"b": packed}, records="lines", segment_size=10)
    ranges = [(each.part.name, each.inputs[0].start, each.inputs[0].end) for each in made.segments]
    assert ranges == [(b"a", 0, 10), (b"a", 10, 20), (b"b", 0, len(packed))]
    assert made.uncut == [b"b"]
    assert [note.partition(",")[0] for note in made.notes] == ["'b' is one segment"]


def test_a_refusal_names_the_first_files_whatever_order_their_heads_came_in():
    packed = gzip.compress(b"x\n")
    with pytest.raises(JobFailure, match="'a' is compressed and 'c' is not"):
        plan({b"a": packed, b"b": packed, b"c": b"x\n", b"d": b"x\n"})


def test_the_first_segments_of_a_file_can_be_surveyed_without_the_rest():
    def states(surveyed):
        segments = plan({b"a": b"x\n" * 20}, records="lines:4", segment_size=10).segments
        survey = SurveyPlanner(segments[:surveyed])
        survey.apply((5).to_bytes(8, "little") for _ in survey.surveys)
        return [(each.inputs[0].state, each.inputs[0].end_state) for each in segments[:2]]

    assert states(3) == states(4) == [(0, 1), (1, 2)]


def test_code_that_is_attached_already_is_not_looked_up_again():
    stage = Stage(udf="lib/mine.py:count", combiner="mine.py:add", buckets=2, files=["ref/words"])
    planner, asked = ProgramPlanner(stage, bytes, {}), []
    for key, pattern in planner.files_wanted():
        asked.append(pattern)
        planner.attach(key, pattern, [part(pattern.encode())])
    task = planner.task()
    assert asked == ["ref/words", "lib/mine.py"]
    assert list(planner.files) == [b"words", b"mine.py"]
    assert (task.program.function, task.combiner) == ("mine.py:count", "mine.py:add")
