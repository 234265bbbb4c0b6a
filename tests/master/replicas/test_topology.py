import pytest

from sectorfs.errors import SectorError
from sectorfs.master.meta.store.database import Sqlite
from sectorfs.master.meta.store.store import Store
from sectorfs.master.replicas.topology import Topology, TopologyFile
from sectorfs.protocol.topology import PlacedSlave


@pytest.fixture
def store(tmp_path):
    opened = Store(Sqlite(tmp_path / "db"))
    yield opened
    opened.close()


def test_a_name_wins_over_an_address_and_a_narrow_range_over_a_wide_one():
    topology = Topology(
        "10.0.0.0/8 /a/wide\n10.1.2.0/24 /a/narrow\n10.1.2.3 /a/one\n"
        "node-7 /b/named\nfd00::/8 /c/six"
    )
    hosts = ["10.9.9.9", "10.1.2.4", "::ffff:10.1.2.3", "fd00::1", "192.168.0.1", "elsewhere"]
    found = [topology.locate(host) for host in hosts]
    assert [place and place.rack for place in found] == ["wide", "narrow", "one", "six", None, None]
    assert str(topology.locate("10.1.2.3", "node-7")) == "/b/named"


@pytest.mark.parametrize(
    "text",
    [
        "\ufeff10.1.0.0/16 /a/1\r\nnode /b/2\r\n",
        "# Our racks\n\n  10.1.0.7/16\t/a/1/  # the old room\n\nNODE   b/2",
        '"10.1.0.0/16","/a/1"\n,\nnode;/b/2;\n',
    ],
)
def test_a_file_is_read_as_people_save_it(tmp_path, store, text):
    (path := tmp_path / "topology").write_text(text, newline="")
    clean = Topology("10.1.0.0/16 /a/1\nnode /b/2")
    assert TopologyFile(path, store).topology.locations == clean.locations


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("address location", "start the line with #"),
        ("10.2.0.0/16 /b", "/site/rack"),
        ("10.2.0.0/16 /b/1/shelf", "/site/rack"),
        ("10.2.0.300 /b/1", "not an address"),
        ("10.2.*.* /b/1", "such as 10.1.0.0/16"),
        ("10.1.0.0/16 /b/1", "already at /a/1"),
        ("10.2.0.0/16 /A/2", "one spelling"),
    ],
)
def test_a_bad_line_is_named_with_its_cause(line, cause):
    with pytest.raises(ValueError, match=f"line 2: .*{cause}"):
        Topology(f"10.1.0.0/16 /a/1\n{line}")


@pytest.mark.parametrize(
    "bad", [b"node /b", b"", b"\xff\xfe", b"#" * (2 << 20), None], ids=range(5)
)
def test_a_bad_file_leaves_the_last_good_one_in_force_even_after_a_restart(tmp_path, store, bad):
    (path := tmp_path / "topology").write_text("node /a/1")
    followed = TopologyFile(path, store)
    path.unlink() if bad is None else path.write_bytes(bad)
    assert not followed.reload() and not followed.reload()
    for file in (followed, TopologyFile(path, store)):
        assert str(path) in file.warning
        assert file.topology.locate("", "node").site == "a"

    path.write_text("node /c/1")
    assert [followed.reload() for _ in range(3)] == [False, True, False]
    assert (followed.topology.locate("", "node").site, followed.warning) == ("c", "")


def test_what_is_in_force_can_be_saved_over_a_bad_file_again_and_again(tmp_path, store):
    (path := tmp_path / "topology").write_bytes(b"\xef\xbb\xbf# ours\r\n10.1.0.9/16, a/1")
    followed, slaves = TopologyFile(path, store), [PlacedSlave("node", "10.1.0.2", "/a/1")]
    path.write_text("node /b")
    followed.reload(settled=True)
    assert "#> Warning: " in followed.in_force(slaves).as_file()
    for _ in range(2):
        path.write_text(followed.in_force(slaves).as_file())
        followed.reload(settled=True)
    assert path.read_text() == "# ours\n10.1.0.9/16, a/1\n#> node (10.1.0.2) is at /a/1\n"
    assert (followed.in_force([]).lines, followed.warning) == ({"10.1.0.0/16": "/a/1"}, "")


def test_a_name_that_matches_no_slave_is_pointed_out(tmp_path, store):
    (path := tmp_path / "topology").write_text("NODE /a/1\nndoe /a/2\nbox /a/3\n10.9.0.1 /a/4")
    in_force = TopologyFile(path, store).in_force([PlacedSlave("node:b", "::1", "/a/1", "Box")])
    assert in_force.unused() == ["ndoe"]
    assert "#> no slave is called ndoe" in in_force.as_file()


def test_a_master_does_not_start_on_a_first_file_that_is_bad(tmp_path, store):
    with pytest.raises(SectorError, match="No such file"):
        TopologyFile(tmp_path / "misspelt", store)


def test_latin_1_in_a_comment_is_passed_over_and_utf_16_is_named(tmp_path, store):
    path, text = tmp_path / "topology", "node1 /zurich/r1  # Zürich\n"
    path.write_text(text, "latin-1")
    assert str(TopologyFile(path, store).topology.listed("node1")) == "/zurich/r1"
    path.write_text(text, "utf-16")
    assert "save it as UTF-8" in TopologyFile(path, store).warning
