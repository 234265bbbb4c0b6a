import gzip
import shutil
import sysconfig
import time
from pathlib import Path


def test_word_counts_equal_those_of_coreutils(apps, cluster, folder):
    originals = Path(sysconfig.get_path("stdlib"), "json")
    shutil.copytree(originals, folder / "text", ignore=shutil.ignore_patterns("__pycache__"))
    output = apps.run("wordcount", folder / "text", {"merge": True, "segment_size": "10K"})
    expected = cluster.shell(
        r"""export LC_ALL=C; cat *.py | tr -s '[:space:]' '\n' | grep . | sort | uniq -c |
        awk '{print $2 "\t" $1}'""",
        cwd=originals,
    )
    assert output.read_text() == expected.stdout


def test_a_specs_buckets_reach_the_application_or_are_refused(apps, folder):
    (folder / "in").write_text("a b\n")
    assert len(list(apps.run("wordcount", folder / "in", {"buckets": 3}).iterdir())) == 3
    assert "no parameter 'buckets'" in apps.refusal("null", folder / "in", {"buckets": 3})


def test_the_null_udf_takes_its_time_over_every_record(apps, folder):
    (folder / "in").write_bytes(bytes(8 * 100))
    started = time.monotonic()
    output = apps.run("null", folder / "in", {"records": "fixed:8"}, seconds=0.005, sleep=True)
    assert time.monotonic() - started >= 100 * 0.005 * 0.9
    assert (output / "part-00000").read_text() == "100\n"


def test_words_count_alike_however_their_files_were_saved(apps, folder):
    text = "café\xa0au\rcafé\r"
    saved = {"a": text.encode("utf-16"), "b": text.encode("utf-8-sig"), "c": text.encode("cp1252")}
    for name, content in saved.items():
        (folder / f"in-{name}").write_bytes(gzip.compress(content) if name == "c" else content)
    output = apps.run("wordcount", folder / "in-*", {"merge": True, "encoding": "cp1252"})
    assert output.read_text() == "au\t3\ncafé\t6\n"


def test_a_word_has_one_spelling_in_latin_1_and_in_utf_8(apps, folder):
    text = "„groß“ café\xa0noir\n"
    (folder / "in-a").write_bytes(text.encode("cp1252") + text.encode())
    (folder / "in-b").write_text(text)
    output = apps.run("wordcount", folder / "in-*", {"merge": True})
    assert output.read_text() == "café\t3\nnoir\t3\n„groß“\t3\n"
