import gzip
import io
import struct
import tarfile
import zipfile
import zlib

import pytest

from sphered.records.formats import BadRecords

TEXT = "første\nline two\n城市\n"
LATIN = b"caf\xe9 ERROR disk\nINFO\nERROR na\xefve disk\n"


def read(bench, data, size=5, records="lines", **keys):
    return b"".join(bytes(each.buffer) for each in bench.segments(data, records, size, **keys))


def bgzf_block(data):
    packed = zlib.compress(data, wbits=-15)
    header = b"\x1f\x8b\x08\x04\0\0\0\0\0\xff\x06\0BC\x02\0" + struct.pack("<H", len(packed) + 25)
    return header + packed + struct.pack("<II", zlib.crc32(data), len(data))


def archived(kind):
    file = io.BytesIO()
    if kind == "zip":
        with zipfile.ZipFile(file, "w") as archive:
            archive.writestr("a.txt", TEXT)
    else:
        with tarfile.open(fileobj=file, mode=kind) as archive:
            archive.addfile(tarfile.TarInfo("a.txt"))
    return file.getvalue()


@pytest.mark.parametrize("size", [1, 5, 1000])
@pytest.mark.parametrize("pack", [bytes, gzip.compress])
@pytest.mark.parametrize("line_end", ["\n", "\r"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32"])
def test_text_reads_the_same_however_it_is_saved(bench, encoding, line_end, pack, size):
    assert read(bench, pack(TEXT.replace("\n", line_end).encode(encoding)), size) == TEXT.encode()


def test_bytes_are_recoded_only_by_a_mark_or_the_spec(bench):
    assert read(bench, LATIN) == LATIN
    assert read(bench, b"10%\r99%\nnext\r\n") == b"10%\r99%\nnext\r\n"
    for records in ("lines", "file"):
        assert read(bench, LATIN, 5, records, encoding="cp1252").decode() == LATIN.decode("cp1252")
    assert read(bench, TEXT.encode("utf-8-sig"), encoding="cp1252") == TEXT.encode()


@pytest.mark.parametrize(
    ("name", "given"),
    [("a.bgz", "a"), ("a.log.gz.1", "a.log.1"), ("part-0", "part-0"), ("a.xz", "a.xz")],
)
def test_packing_goes_by_content(bench, name, given):
    data = bgzf_block(b"1\n") + bgzf_block(b"2\n") + bgzf_block(b"")
    outcome = bench.command('cat; basename "$SPHERE_INPUT"', bench.input(data, name=name.encode()))
    assert bench.output(outcome).decode() == f"1\n2\n{given}\n"


def test_plain_text_may_have_any_name_and_any_start(bench):
    for text in (b"not compressed\n", b"BZh91 is a word\n", b"PAR1,PAR2\n", b"ORC\n"):
        assert read(bench, text, name=b"/a.gz") == text


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (archived("zip"), "zip archive"),
        (archived("w"), "tar archive"),
        (archived("w:gz"), "tar archive within gzip"),
        (archived("w:xz"), "tar archive within xz"),
        (bgzf_block(b"BAM\1rest") + bgzf_block(b""), "BAM file"),
        (bgzf_block(b"1\n") + bgzf_block(b"2\n"), "truncated: it is BGZF"),
        (TEXT.encode("utf-16")[:-1], "not UTF-16"),
        (TEXT.encode("utf-16-be"), "no byte-order mark: set encoding"),
    ],
    ids=range(8),
)
@pytest.mark.parametrize("records", ["lines", "csv"])
def test_what_is_not_whole_text_is_refused_by_name(bench, data, cause, records):
    with pytest.raises(BadRecords, match=f"'/data/in'.*{cause}"):
        read(bench, data, records=records)


@pytest.mark.parametrize("records", ["lines", "file"])
@pytest.mark.parametrize("above", [0, 100_000])
def test_a_command_matches_and_keeps_lines_of_latin_1(bench, records, above):
    given = bench.input(b"ascii\n" * above + LATIN, records)
    expected = LATIN.replace(b"INFO\n", b"")
    assert bench.output(bench.command("grep 'ERROR.* *disk'", given)) == expected


def test_utf_8_keeps_its_locale_and_a_stray_byte_loses_no_line(bench):
    assert bench.output(bench.command("grep -ci '^F.RSTE'", bench.input(TEXT.encode()))) == b"1\n"
    assert bench.output(bench.command("grep a", bench.input(b"a\0\0\0 b\na\n"))).count(b"a") == 2


def test_letters_that_could_not_match_are_refused(bench):
    assert "set `encoding`" in bench.command("grep café", bench.input(LATIN)).failure
    (given,) = bench.inputs(LATIN, "lines", 1000, encoding="latin-1")
    assert bench.output(bench.command("grep -c café", given)) == b"1\n"


def test_latin_1_far_down_a_pipe_loses_no_line(bench):
    given = bench.input(gzip.compress(b"ascii\n" * 400_000 + LATIN))
    assert bench.output(bench.command("grep ERROR", given)) == LATIN.replace(b"INFO\n", b"")
    assert "set `encoding`" in bench.command("grep 'ERROR.*disk'", given).failure


def test_all_joins_texts_in_one_form_and_leaves_the_files(bench):
    def run(command, *contents):
        inputs = [bench.input(data, "all", b"/d/%d" % n) for n, data in enumerate(contents)]
        return bench.output(bench.command(command, *inputs, folder=b"/d"))

    packed = gzip.compress(b"b\n")
    assert run("cat", b"\xe9t\xe9", packed, "c\r".encode("utf-16")) == b"\xe9t\xe9\nb\nc\n"
    assert run('cat "$SPHERE_INPUT/1"', b"a\n", packed) == packed
    assert run("zcat", packed, packed) == b"b\nb\n"


@pytest.mark.parametrize("records", ["lines", "csv", "fixed:4", "file"])
def test_a_whole_plain_file_reaches_a_command_in_one_fetch(bench, records, monkeypatch):
    data, fetches, fetch = b"a,b\n" * 100_000, [], bench.port.fetch
    monkeypatch.setattr(bench.port, "fetch", lambda *range: fetches.append(fetch(*range)))
    assert bench.output(bench.command("cat", bench.input(data, records))) == data
    assert len(fetches) == 1


@pytest.mark.parametrize("saved_as", ["cp1252", "utf-8"])
@pytest.mark.parametrize("above", [0, 20_000])
def test_an_encoding_that_is_meant_for_other_files_does_not_spoil_utf_8(bench, saved_as, above):
    text = "plain\n" * above + "café"
    assert read(bench, text.encode(saved_as), 1 << 30, encoding="cp1252") == f"{text}\n".encode()
