"""The keys for software, sweeps and names, as people write them."""

import pytest

from sectorfs.wire.framing import pack
from sphered.model.parse import parse_spec
from sphered.model.spec import SpecError

JOB = 'output = "out"\ncommand = "cat"\n'


def parsed(text):
    return parse_spec(text.encode(), "job.toml")


def test_values_keep_their_spelling_and_names_their_case():
    text = JOB + "[ENV]\nDebug = true\n[Sweep]\nv = [3.10, 1e-3, 1_000, 'a b', 2026-01-02]\n"
    [stage] = parsed("\ufeff" + text.replace("\n", "\r\n")).stages
    assert stage.env == {"Debug": "true"}
    assert stage.sweep == {"v": ["3.10", "1e-3", "1000", "a b", "2026-01-02"]}


def test_parameters_stay_numbers():
    [stage] = parsed('tasks = 1\noutput = "o"\nudf = "m:f"\n[params]\nenv = [0.10]').stages
    assert pack(stage.params) == pack({"env": [0.1]})


def test_keys_at_the_top_reach_the_stages_that_they_are_for():
    first, last = parsed("""
        output = "out"
        tasks = 2
        keep = "*.bam"
        read = "a"
        environment = "venv"
        env = {A = "1", B = "1"}
        stage = [{command = "x", read = "b"}, {command = "y", env = {B = "2"}}]
    """).stages
    assert (first.tasks, first.keep, first.read) == (2, [], ["a", "b"])
    assert (last.tasks, last.keep, last.read) == (0, ["*.bam"], ["a"])
    assert (last.env, last.environment) == ({"A": "1", "B": "2"}, "venv")


@pytest.mark.parametrize(
    ("keys", "complaint"),
    [
        ("tasks = 0", "at least 1"),
        ("tasks = 250001", "from 0 to 250000"),
        ("tasks = 1\ninput = 'a'", "has no 'input'"),
        ("tasks = 1\nsweep = {a = [1]}", "not both"),
        ("sweep = {a = []}", "no values"),
        ("sweep = {a = 1}", "must be a list"),
        ("sweep = {a = [[1]]}", "neither text nor a number"),
        ("sweep = {learning-rate = [1]}", "cannot name a variable"),
        ("sweep = {UID = [1]}", "bash sets UID"),
        ("sweep = {a = [1]}\nenv = {a = 1}", "in both"),
        ("[sweep]\na = [1]\noverwrite = true", "move it above"),
        ("[sweep]\n" + "".join(f"a{n} = [1, 2]\n" for n in range(60)), "combinations"),
        ("tasks = 1\n[env]\nmemory = '4G'", "move it above"),
        ("tasks = 1\nenv = {SPHERE_TASK = 1}", "Sphere sets"),
        (f"tasks = 1\nenv = {{A = '{'x' * 200_000}'}}", "100,000 bytes"),
        ("tasks = 1\nenv = 'venv'", "in 'environment'"),
        ("tasks = 1\n[environment]\nA = 1", r"below an \[env\]"),
        ("tasks = 1\nkeep = '../x'", "leads out"),
        ("tasks = 1\nkeep = 'x'\nmerge = true", "remove one"),
        ("tasks = 1\nkeep = 'x'\nbuckets = 2", "buckets"),
        ("tasks = 1\npart_name = '../{number}'", "inside the output"),
        ("tasks = 1\npart_name = '/{number}'", "inside the output"),
        ("tasks = 1\npart_name = '{number'", "unmatched brace"),
        ("tasks = 1\npart_name = '{name.__class__}'", "may hold"),
        ("input = 'a'\nbuckets = 2\npart_name = '{name}'", "only {number}"),
        ("input = 'a'\nwith = 'b'\nrecords = 'csv'", "in step"),
    ],
    ids=lambda value: value[:30],
)
def test_a_mistake_is_named(keys, complaint):
    with pytest.raises(SpecError, match=complaint):
        parsed(JOB + keys)
