import contextlib
import json
import tracemalloc

import pytest
import tomli_w
from hypothesis import given
from hypothesis import strategies as st

from sectorfs.wire.framing import pack, unpack
from sphered.model.parse import JOB_KEYS, MAX_SPEC_BYTES, STAGE_KEYS, parse_spec
from sphered.model.spec import Spec, SpecError, Stage

PATHS = 'input = "in"\noutput = "out"\n'
CLEAN = PATHS + 'command = "cat"\nrecords = "lines:4"\nsegment_size = "16M"\n'


def parse(text, name="job.toml"):
    return parse_spec(text if isinstance(text, bytes) else text.encode(), name)


def test_a_spec_with_no_stages_is_one_stage():
    stage = Stage(command="cat", records="lines:4", segment_size=16 << 20)
    assert parse(CLEAN) == Spec([stage], "out", ["in"])


@pytest.mark.parametrize(
    "variant",
    [
        "\ufeff" + CLEAN,
        CLEAN.encode("utf-16"),
        CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        "# nightly\n\n" + CLEAN.replace("\n", "  \n\n"),
        CLEAN.replace("input", "Input").replace("segment_size", "Segment-Size"),
        CLEAN.replace("lines:4", "Lines: 4").replace("16M", "16 MiB"),
        CLEAN.replace('"16M"', "16_777_216").replace('"in"', '["in"]'),
    ],
)
def test_a_spec_as_people_save_it_means_the_same(variant):
    assert parse(variant) == parse(CLEAN)


def test_json_means_the_same_as_toml():
    table = {"input": "in", "output": "out", "command": "cat", "records": "lines:4", "with": None}
    assert parse(json.dumps({**table, "segment_size": 16 << 20}), "job.JSON") == parse(CLEAN)


def test_stages_inherit_limits_and_files_and_the_first_gets_records():
    first, second = parse(
        PATHS + 'records = "csv"\ntimeout = "2m"\nmemory = "1G"\nfiles = "a"\n[params]\nx = 1\n'
        '[[stage]]\ncommand = "one"\nfiles = ["b"]\n'
        '[[stage]]\nudf = "m:f"\ntimeout = 5\nparams.y = 2026-01-02\n'
    ).stages
    assert (first.records, first.timeout, first.files) == ("csv", 120, ["a", "b"])
    assert (second.records, second.timeout, second.files) == ("", 5, ["a"])
    assert (second.memory, second.params) == (1 << 30, {"x": 1, "y": "2026-01-02"})


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (PATHS + 'comand = "cat"', "unknown key 'comand': did you mean 'command'"),
        (PATHS + '[[stage]]\ncommand = "a"\nbukets = 2', "stage 1: .*did you mean 'buckets'"),
        (PATHS + '[[stages]]\ncommand = "a"', "did you mean 'stage'"),
        (PATHS + '[stage]\ncommand = "a"', r"start each one with \[\[stage\]\]"),
        (PATHS + '[[stage]]\ncommand = "a"\nmerge = true', "move it above"),
        (PATHS + 'buckets = 2\n[[stage]]\ncommand = "a"', "move it below"),
        ('input = "a"\ncommand = "b"\n[params]\noutput = "c"', r"under \[params\]"),
        (PATHS + "command = cat", r"line 3.*Text goes in quotes"),
        (PATHS + "command = \u201ccat\u201d", "curly quotes"),
        (PATHS + 'command = "cat\u201d', "curly quotes"),
        (PATHS + "# Ana\u2019s\nname = '\xa0'\ncommand = cat", "Text goes in quotes"),
        (PATHS + r'command = "grep \d"', "backslashes"),
        ('{"input": "a"}', "ends in .json"),
        (CLEAN.encode("utf-16-le"), "Save it as UTF-8"),
        (CLEAN + "separator = ';;'", "one ASCII character"),
        (CLEAN + 'Output = "other"', "'output' is given twice"),
        (CLEAN + "[params]\nmerge = true", "takes no .params.: if 'merge'"),
        (PATHS, "nothing to run"),
        (CLEAN + 'udf = "m:f"', "not both"),
        (PATHS + 'udf = "mine.py"', "names no function"),
        ('input = "a"\ncommand = "b"', "'output' is missing"),
        ('output = "a"\ncommand = "b"', "'input' is missing"),
        (CLEAN.replace("lines:4", "fixed:0"), "not a record format"),
        (CLEAN.replace("16M", "large"), "segment_size: 'large' is not a size"),
        (CLEAN + "memory = 512", "is in bytes"),
        ('app = "bfs"\npairs = [[1, 2]]', r"'pairs'.*below a \[params\] line"),
        ('app = "teragen"\nrecords = 1000', r"below a \[params\] line"),
        (CLEAN + "buckets = -1", "'buckets' must be from"),
        (CLEAN + "buckets = true", "'buckets' has the wrong type"),
        (CLEAN + "timeout = nan", "'timeout' must be from"),
        (CLEAN + "replication = 0", "at least 1"),
        (CLEAN + "replication = 33", "to 32, not 33"),
        (CLEAN + "ok_exit = []", "ok_exit"),
        (CLEAN.replace("lines:4", "csv") + 'with = "*_R2.fq"', "pairs whole files"),
        (CLEAN + 'engine = "spark"', "'spark' is unknown: write 'sphere' or 'dask'"),
        (CLEAN + "params.n = 99999999999999999999", "64 bits"),
        (PATHS + r'command = "a\u0000"', "NUL"),
    ],
)
def test_a_bad_spec_is_refused_with_its_cause(text, cause):
    with pytest.raises(SpecError, match=cause):
        parse(text)


@pytest.mark.parametrize(
    ("name", "text", "cause"),
    [
        ("a.toml", "#" * (MAX_SPEC_BYTES + 1), "over the limit of 1.0 MiB"),
        ("a.toml", "a = " + "[" * 100_000, "nested deeper"),
        ("a.toml", "a" + ".a" * 100_000 + " = 1", "nested deeper"),
        ("a.toml", "[" + '"a".' * 100_000 + "a]", "nested deeper"),
        ("a.toml", "a = " + '"""\\' * 20_000, "not valid TOML"),
        ("a.json", '{"a":' * 50_000, "nested deeper"),
        ("a.json", '{"a":' + "9" * 100_000 + "}", "not valid JSON"),
    ],
    ids=lambda value: value[:12],
)
def test_a_spec_past_a_limit_is_refused_in_little_memory(name, text, cause):
    tracemalloc.start()
    try:
        with pytest.raises(SpecError, match=cause):
            parse(text, name)
        assert tracemalloc.get_traced_memory()[1] < 16 * MAX_SPEC_BYTES
    finally:
        tracemalloc.stop()


def test_brackets_and_dots_in_text_are_not_nesting():
    command = "[" * 100 + "." * 100 + "\\\"'#"
    assert parse(PATHS + tomli_w.dumps({"command": command})).stages[0].command == command


values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=8),
    lambda inner: (
        st.lists(inner, max_size=3)
        | st.dictionaries(st.sampled_from([*STAGE_KEYS, "other"]), inner, max_size=3)
    ),
    max_leaves=6,
)


@given(st.dictionaries(st.sampled_from([*JOB_KEYS, *STAGE_KEYS]), values, max_size=2))
def test_any_values_give_a_refusal_or_a_spec_that_can_be_sent(changes):
    table = {"input": "in", "output": "out", "command": "cat", **changes}
    with contextlib.suppress(SpecError):
        spec = parse(json.dumps(table), "job.json")
        assert pack(unpack(pack(spec), Spec)) == pack(spec)


@given(st.integers(0, len(CLEAN)), st.integers(0, 9), st.binary(max_size=9), st.booleans())
def test_damaged_text_gives_a_spec_or_a_refusal_that_can_be_written(at, cut, junk, as_json):
    text = CLEAN.encode()[:at] + junk + CLEAN.encode()[at + cut :]
    try:
        assert parse(text, "a.json" if as_json else "a.toml").stages
    except SpecError as refusal:
        assert str(refusal).encode()
