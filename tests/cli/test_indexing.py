import gzip
import struct

import pytest

from sphered.cli.indexing import check_index, write_index
from sphered.records.formats import BadRecords, Format


@pytest.mark.parametrize(
    ("content", "records", "offsets"),
    [
        (b"", "lines", [0]),
        (b"a\n\nbc", "lines", [0, 2, 3, 5]),
        (b"a\nb\nc\nd", "lines:2", [0, 4, 7]),
        (b"a\nb\nc\nd\n\n", "lines:2", [0, 4, 9]),
        (b'\xef\xbb\xbfa,b\n1,"\n"\n2,3', "csv", [0, 7, 13, 16]),
        (b"abcdef", "fixed:3", [0, 3, 6]),
    ],
)
def test_an_index_runs_from_record_to_record(tmp_path, content, records, offsets):
    (path := tmp_path / "data").write_bytes(content)
    assert write_index(path, Format.parse(records)) == check_index(path) == len(offsets) - 1
    assert (tmp_path / "data.idx").read_bytes() == struct.pack(f"<{len(offsets)}q", *offsets)


@pytest.mark.parametrize(
    ("name", "records"), [("a", "lines:2"), ("a", "fixed:4"), ("a.gz", "lines")]
)
def test_a_refusal_leaves_no_file(tmp_path, name, records):
    (path := tmp_path / name).write_bytes(
        (gzip.compress if name == "a.gz" else bytes)(b"1\n2\n3\n")
    )
    with pytest.raises(BadRecords, match=name):
        write_index(path, Format.parse(records))
    assert list(tmp_path.iterdir()) == [path]
