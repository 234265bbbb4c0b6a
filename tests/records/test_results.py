import pytest

from sphered.jobs.merging import one_header
from sphered.model.errors import JobFailure
from sphered.records.keys import bucket_of

TABLE = b'id,town,fare\n1,Oslo,5\n2,"Oslo",7\n3,Alta,9\n'


def shuffle(bench, command, key, data=TABLE, output_header=None):
    given = bench.input(data, "csv")
    return bench.command(command, given, buckets=50, key=key, output_header=output_header)


@pytest.mark.parametrize(
    ("command", "key", "header"),
    [
        ("cat", "town", b"id,town,fare\n"),
        ("tail -n +2", "town", b""),
        ("cut -d, -f2,3", "town", b"town,fare\n"),
        ("cut -d, -f2,3", 1, b"town,fare\n"),
        ("tail -n +2 | tr , '\\t'", 2, b""),
        ("sed 1s/town/place/", "place", b"id,place,fare\n"),
    ],
)
def test_the_key_is_a_column_of_the_result(bench, command, key, header):
    outcome = shuffle(bench, command, [key])
    assert outcome.header == header
    assert bench.output(outcome, bucket_of("Oslo", 50)).count(b"Oslo") == 2


@pytest.mark.parametrize(
    ("command", "key", "cause"),
    [
        ("cat", [], "set `key`"),
        ("tail -n +2", [], "set `key`"),
        ("cat", ["city"], "no column is named 'city'"),
        ("cat", [4], "columns 1 to 3"),
        ("tail -n +2 | cut -d, -f2,3", ["town"], "there is no header"),
        ("sed 1s/town/place/", [2], "output_header = true"),
    ],
)
def test_a_key_is_never_guessed(bench, command, key, cause):
    assert cause in shuffle(bench, command, key).failure


def test_without_a_key_the_rows_of_tsv_go_whole_by_their_first_cell(bench):
    for command in ("cat", "tail -n +2"):
        outcome = shuffle(bench, command, [], b'k\tv\na\t"x\ny"\n')
        assert bench.output(outcome, bucket_of("a", 50)) == b'a\t"x\ny"\n'


@pytest.mark.parametrize(
    ("command", "is_doubtful"),
    [
        ("cat", False),
        ("cut -d, -f2", False),
        ("sed '1s/$/,tip/; 2,$s/$/,x/'", False),
        ("echo total; echo 21", False),
        ("tail -n +2", True),
        ("wc -l", True),
        ("echo town,Oslo; echo town,Alta", True),
    ],
)
def test_a_first_row_is_surely_a_header_only_if_it_shows_so(bench, command, is_doubtful):
    outcome = bench.command(command, bench.input(TABLE, "csv"), output_header=None)
    assert (outcome.failure, outcome.shape.doubtful_header) == ("", is_doubtful)


def test_both_rows_of_a_header_are_kept_out_of_the_rows(bench):
    (given,) = bench.inputs(b"t,v\ns,m/s\n1,2\n", "csv", 100, header_rows=2)
    assert bench.command("cut -d, -f2", given, output_header=None).header == b"v\nm/s\n"


@pytest.mark.parametrize("command", ["cat", "sed '1!s/^[^,]*,//'", "sed 1s/^/id,/", "tail -n +2"])
def test_the_key_of_an_r_table_is_found_past_the_rows_names(bench, command):
    outcome = shuffle(bench, command, ["town"], TABLE.removeprefix(b"id,"))
    assert bench.output(outcome, bucket_of("Oslo", 50)).count(b"Oslo") == 2


def test_headers_that_differ_only_in_needless_quotes_are_one():
    assert one_header([("a", b'"id","a,b"\r\n'), ("b", b'id,"a,b"\n')]) == b'"id","a,b"\r\n'
    with pytest.raises(JobFailure, match="headers differ"):
        one_header([("a", b'id,"a,b"\n'), ("b", b"id,a,b\n")])
