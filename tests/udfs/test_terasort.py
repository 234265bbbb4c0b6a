import json

import numpy as np
import pytest

from udfs import terasort
from udfs.teravalidate import checksum

COUNT = 20_000


def records_with(keys):
    rows = np.random.default_rng(1).integers(0, 256, (COUNT, 100), np.uint8)
    key = rows[:, :10]
    match keys:
        case "equal":
            key[:] = 7
        case "zero":
            key[:] = 0
        case "skewed":
            key[rows[:, 50] < 200] = key[0]
        case "common prefix":
            key[:, :9] = 0xFF
        case "few bits":
            key &= 0x80
        case "sorted" | "reversed":
            return b"".join(in_order(rows.tobytes())[:: 1 if keys == "sorted" else -1])
    return rows.tobytes()


def in_order(data):
    return sorted((data[at : at + 100] for at in range(0, len(data), 100)), key=lambda r: r[:10])


def parts_of(output):
    return [part.read_bytes() for part in sorted(output.iterdir())]


@pytest.mark.parametrize(
    "keys", ["random", "equal", "zero", "skewed", "common prefix", "few bits", "sorted", "reversed"]
)
def test_any_keys_sort_stably_into_buckets_of_like_size(apps, folder, keys):
    data = records_with(keys)
    (folder / "in").mkdir()
    for name, content in {"a": data[:700_000], "b": b"", "c": data[700_000:]}.items():
        (folder / "in" / name).write_bytes(content)
    parts = parts_of(apps.run("terasort", folder / "in", {"segment_size": "500K"}, buckets=8))
    assert b"".join(parts) == b"".join(in_order(data))
    assert len(parts) == 8
    assert max(map(len, parts)) < 2 * len(data) / 8


@pytest.mark.parametrize("gigabytes", [1, 10, 100])
def test_the_largest_bucket_does_not_grow_with_the_input(gigabytes):
    size = gigabytes * 10**9
    buckets = terasort.count_buckets(size)
    sampled = terasort.RUNS_PER_BUCKET * terasort.RECORDS_IN_RUN
    keys = np.sort(np.random.default_rng(0).random(buckets * sampled))
    largest = size * np.diff([*keys[::sampled], 1]).max()
    assert 0.8 * terasort.LARGEST_BUCKET < largest < terasort.LARGEST_BUCKET


@pytest.mark.parametrize("count", [0, 1, 3])
def test_fewer_records_than_buckets_sort(apps, folder, count):
    data = records_with("random")[: 100 * count]
    (folder / "in").write_bytes(data)
    assert b"".join(parts_of(apps.run("terasort", folder / "in", buckets=5))) == b"".join(
        in_order(data)
    )


def test_generated_records_validate_only_once_sorted(apps):
    generated = apps.run("teragen", records=5000, seed=3, ascii=True)
    (data,) = parts_of(generated)
    assert len(set(data.splitlines())) == 5000 and len(data) == 500_000
    assert parts_of(apps.run("teragen", size=500_000, seed=3, ascii=True)) == [data]
    assert "is not sorted" in apps.refusal("teravalidate", generated)

    report = apps.run("teravalidate", apps.run("terasort", generated), original=str(generated))
    assert json.loads(report.read_text()) == {
        "sorted": True,
        "records": 5000,
        "checksum": f"{checksum(memoryview(data)):016x}",
    }


def test_validation_finds_disorder_between_parts_and_altered_records(apps, folder):
    records = in_order(records_with("common prefix"))
    (folder / "a").write_bytes(b"".join(records[9000:]))
    (folder / "b").write_bytes(b"".join(records[:9000]))
    reason = apps.refusal("teravalidate", folder / "[ab]")
    assert "/b' is not sorted: the key at byte 0 " in reason

    records[5], records[6] = records[5][:50] + records[6][50:], records[6][:50] + records[5][50:]
    (folder / "swapped").write_bytes(b"".join(records))
    reason = apps.refusal("teravalidate", folder / "swapped", original=str(folder / "[ab]"))
    assert "but the original has" in reason


def test_a_ragged_file_is_refused_by_name(apps, folder):
    (folder / "ragged").write_bytes(bytes(250))
    assert "ragged' has 250 bytes" in apps.refusal("terasort", folder / "ragged")


@pytest.mark.parametrize(
    ("app", "params", "complaint"),
    [
        ("teragen", {}, "give either `records"),
        ("teragen", {"size": "much"}, "'much' is not a size"),
        ("teragen", {"recrods": 5}, "did you mean 'records'?"),
        ("terasort", {}, "the key 'input' is missing"),
    ],
)
def test_bad_params_are_explained(apps, app, params, complaint):
    assert complaint in apps.refusal(app, **params)


def test_a_sort_may_stand_between_other_stages(cluster, folder):
    stages = [
        {"app": "teragen", "params": {"records": 3000, "ascii": True}},
        {"command": "cat", "records": "lines", "segment_size": "100K"},
        {"app": "terasort", "params": {"buckets": 3}},
        {"command": "cut -c -10"},
    ]
    cluster.run_job(folder.name, {"output": str(folder / "keys"), "merge": True, "stage": stages})
    keys = (folder / "keys").read_bytes().splitlines()
    assert len(keys) == 3000 and keys == sorted(keys)
