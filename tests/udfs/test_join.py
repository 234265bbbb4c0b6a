import csv
import random
import sqlite3

import pytest

NOTES = ["plain", "a, b", 'said "so"', "two\nlines", "Çé 簿", "", "#1", "x;y\tz"]


def save(path, rows, **dialect):
    with path.open("w", newline="", encoding="utf-8") as file:
        csv.writer(file, **dialect).writerows(rows)


def load(path):
    with path.open(newline="", encoding="utf-8") as file:
        return list(csv.reader(file))


@pytest.mark.parametrize("how", ["inner", "left"])
def test_the_join_equals_sqlites(apps, folder, how):
    choose = random.Random(1).choice
    keys = [*map(str, range(300)), *["hot"] * 40, *NOTES]
    orders = [(str(n), choose(keys), choose(NOTES)) for n in range(1500)]
    people = [(choose(NOTES), choose(keys)) for _ in range(400)]
    save(folder / "z-orders.csv", [("order", "Person", "note"), *orders])
    save(folder / "people.tsv", [("remark", "id"), *people], delimiter="\t")
    database = sqlite3.connect(":memory:")
    database.executescript("create table o(n, person, note); create table p(remark, id)")
    database.executemany("insert into o values (?, ?, ?)", orders)
    database.executemany("insert into p values (?, ?)", people)
    expected = database.execute(
        f"select o.*, ifnull(remark, '') from o {how} join p on person = nullif(id, '')"
    )

    tables = [folder / "z-orders.csv", folder / "people.tsv"]
    params = {"key": "person", "right_key": "id", "how": how, "buckets": 4}
    header, *rows = load(apps.run("join", tables, {"segment_size": "4K"}, **params))
    assert header == ["order", "Person", "note", "remark"]
    assert sorted(map(tuple, rows)) == sorted(expected)


def test_a_table_may_be_many_files_with_their_columns_in_any_order(apps, folder):
    (folder / "left-1").write_text("a,b,n\n1,2,x\n1,3,y\n")
    (folder / "left-2").write_text("N;B;A\nz;2;1\n")
    (folder / "right").write_text("b a\n2 1\n")
    output = apps.run("join", folder / "left-*", right=str(folder / "right"), key=["a", "b"])
    assert output.read_text() == "a,b,n\n1,2,x\n1,2,z\n"


def test_tables_without_headers_join_by_number(apps, folder):
    (folder / "left").write_text("# made by hand\n1 one\n2  two\n3 three\n")
    (folder / "right").write_text("zwei\t2\ndrei\t3\n")
    output = apps.run("join", [folder / "left", folder / "right"], key=1, right_key=2)
    assert output.read_text() == "2,two,zwei\n3,three,drei\n"


def test_one_table_is_not_enough(apps, folder):
    (folder / "left").write_text("id\n1\n")
    assert "name two tables" in apps.refusal("join", folder / "left", key="id")


def join(apps, folder, left, right, keys=None, outcome="run", **params):
    for name, text in (("left", left), ("right", right)):
        (folder / name).write_bytes(text.encode() if isinstance(text, str) else text)
    return getattr(apps, outcome)("join", [folder / "left", folder / "right"], keys, **params)


def test_blank_keys_match_nothing_and_equal_names_are_told_apart(apps, folder):
    left, right = "a,b,name\nx,,one\n ,y,two\nx,y,three\n", "a,b,name\nx,,uno\n,y,dos\nx,y,tres\n"
    output = join(apps, folder, left, right, key=["a", "b"], how="left")
    assert output.read_text() == "a,b,name,name_right\nx,,one,\n,y,two,\nx,y,three,tres\n"


def test_each_table_may_have_its_own_encoding_and_dialect(apps, folder):
    left, right = "k:a\né:'x:y'\n".encode("cp1252"), "k,b\né,ü\n"
    keys = {"encoding": "cp1252", "separator": ":", "quoting": "single"}
    own = {"separator": ",", "quoting": "double"}
    output = join(apps, folder, left, right, keys, key="k", right_options=own)
    assert output.read_text() == "k,a,b\né,x:y,ü\n"


@pytest.mark.parametrize(
    ("left", "key", "complaint"),
    [
        ("id,a\n1.0,x\n", "id", "keys such as 1.0"),
        ("id,a\n1,Пушкин\n".encode("cp1251"), "id", "set `encoding`"),
        ('id,a\n1,"open\n2,x\n', "id", "never closes"),
        ("id,a\n1,x\n2,y\n", 1, "looks like a header"),
    ],
)
def test_what_would_lose_or_invent_matches_is_refused(apps, folder, left, key, complaint):
    assert complaint in join(apps, folder, left, "id,b\n1,y\n", outcome="refusal", key=key)


def test_latin_1_meets_utf_8_and_the_log_says_how_it_was_read(apps, folder):
    left, right = "größe,a\ngroß,5 €\n".encode("cp1252"), "größe,b\ngroß,ü\n"
    output = join(apps, folder, left, right, key="größe")
    assert output.read_text() == "größe,a,b\ngroß,5 €,ü\n"
    assert "read as Latin-1" in apps.job.read("log")


@pytest.mark.parametrize(("name", "how"), [("Name", "inner"), ("person", "left")])
def test_a_header_above_words_is_not_joined_as_a_row(apps, folder, name, how):
    left, right = "name,town\nann,Oslo\nbo,Alta\n", f"{name},drink\nbo,tea\nann,milk\n"
    assert "may be a header" in join(apps, folder, left, right, None, "refusal", key=1, how=how)


@pytest.mark.parametrize("right", ["bo,tea\nann,x@y.no\n", "ann,x@y.no\nbo,z@y.no\n"])
def test_tables_of_words_with_no_header_join_by_number(apps, folder, right):
    output = join(apps, folder, "ann,Oslo\ncy,Alta\n", right, key=1, how="left")
    assert output.read_text() == "ann,Oslo,x@y.no\ncy,Alta,\n"
