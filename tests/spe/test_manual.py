"""The examples of docs/udfs.md, as they stand there."""

import random
import re
import tomllib
from collections import Counter
from pathlib import Path

import pytest

MANUAL = (Path(__file__).parents[2] / "docs" / "udfs.md").read_text()
FILES = {name: text for text, name in re.findall(r"```\w+\n((?:#|//) (\S+)\n.*?)```", MANUAL, re.S)}
TEXT = "The first line is a long one\nshort\nthe end is short\n"


@pytest.fixture
def example(jobs):
    for folder in ("lib", "texts"):
        (jobs.folder / folder).mkdir()
    for name, text in {**FILES, "texts/a.txt": TEXT, "words": "short"}.items():
        (jobs.folder / name).write_text(text)

    def run(udf, **keys):
        keys = {"input": f"{jobs.folder}/texts", "records": "lines", **keys}
        return jobs.run(udf=f"{jobs.folder}/lib/{udf}", **keys)

    return run


def run_spec(jobs, name):
    text = re.sub(r'"(?=texts|lib/|long"|counts")', f'"{jobs.folder}/', FILES[name])
    jobs.cluster.run_job(jobs.folder.name, text)
    return Path(tomllib.loads(text)["output"])


def test_keeping_long_lines(jobs, example):
    assert (run_spec(jobs, "long.toml") / "part-00000").read_text() == TEXT.splitlines(True)[0]


def test_counting_words_with_a_combiner(jobs, example):
    counts = dict(
        line.split("\t") for line in run_spec(jobs, "count.toml").read_text().splitlines()
    )
    assert {word: int(count) for word, count in counts.items()} == Counter(TEXT.split())


def test_records_groups_files_and_objects(jobs, example):
    assert example("each.py:shout") == TEXT.upper()
    assert example("each.py:longest") == TEXT.splitlines(True)[0]
    assert example("each.py:measure", records="file") == f"a.txt\t{len(TEXT)}\n"
    assert example("known.py:known_words", files=f"{jobs.folder}/words") == "short\n"


def test_spreading_whole_buffers(jobs, example):
    records = [random.Random(number).randbytes(100) for number in range(50)]
    (jobs.folder / "texts" / "a.txt").write_bytes(b"".join(records))
    output = example("spread.py:spread", records="fixed:100", buckets=2, merge=False)
    assert (output / "part-00001").read_bytes() == b"".join(r for r in records if r[0] >= 128)


def test_building_and_running_c(jobs, example):
    jobs.cluster.shell(re.search(r"```sh\n(gcc.*)", MANUAL)[1], cwd=jobs.folder)
    assert example("libupper.so:capitalised") == TEXT.splitlines(True)[0]
