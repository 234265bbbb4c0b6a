import pytest

from sectorfs.base import locations
from sectorfs.base.config import BadConfig
from sectorfs.master.config import MasterConfig
from sectorfs.slave.config import SlaveConfig

SLAVE = {"masters": '["head:7501"]', "credentials": '"keys"', "data": '"/data"'}
MASTER = {"listen": '"[::]:1"', "credentials": '"k"', "security": '"a:1"', "database": '"db"'}


def text_of(keys):
    return "".join(f"{key} = {value}\n" for key, value in keys.items() if value)


@pytest.mark.parametrize(
    ("key", "value", "fix"),
    [
        ("Capacity", '"1G"', "did you mean 'capacity'"),
        ("data", None, "is missing: add it"),
        ("data", '""', "write a path in quotes"),
        ("data", "/data", "straight quotes"),
        ("data", "\u201c/data\u201d", "straight quotes"),
        ("masters", '"head:7501"', "write a list in [brackets]"),
        ("masters", "[7501]", "write text in quotes"),
        ("masters", '["head"]', "write HOST:PORT"),
        ("masters", '["a:1, b:1"]', "write HOST:PORT"),
        ("masters", "[]", "list the master's HOST:PORT"),
        ("listen", '"0.0.0.0:70000"', "write HOST:PORT"),
        ("metrics", "false", "write text in quotes"),
        ("metrics", '"http://localhost:7512"', "write HOST:PORT"),
        ("capacity", '"lots"', "such as 512K"),
        ("capacity", '""', "such as 512K"),
        ("capacity", "1.5", "write a whole number or text in quotes"),
        ("squash_root", '"no"', "write true or false"),
        ("wan_transport", '"udp"', '"srt" or "parallel-tcp"'),
        ("repair_rate", '"fast"', "such as 512K"),
    ],
)
def test_a_bad_key_is_named_with_its_file_and_its_fix(tmp_path, key, value, fix):
    only_masters = (
        key in MasterConfig.__struct_fields__ and key not in SlaveConfig.__struct_fields__
    )
    kind, keys = (MasterConfig, MASTER) if only_masters else (SlaveConfig, SLAVE)
    (path := tmp_path / "bad.toml").write_text(text_of(keys | {key: value}))
    with pytest.raises(BadConfig) as refusal:
        kind.load(path)
    assert all(part in str(refusal.value) for part in (str(path), repr(key), fix))


@pytest.mark.parametrize(
    ("content", "reason"),
    [
        (text_of(SLAVE).encode("utf-16"), "not UTF-8"),
        (b"[slave]\n" + text_of(SLAVE).encode(), "remove its heading"),
        (b"#" * (2 << 20), "too large"),
        (b"data = " + b"[" * 100_000, "at the key 'data'"),
    ],
    ids=["utf-16", "section", "huge", "deep"],
)
def test_a_file_that_is_no_config_says_why(tmp_path, content, reason):
    (tmp_path / "bad.toml").write_bytes(content)
    with pytest.raises(BadConfig, match=reason):
        SlaveConfig.load(tmp_path / "bad.toml")


def test_a_syntax_error_does_not_repeat_a_password(tmp_path):
    (tmp_path / "bad.toml").write_text("database = postgresql://me:secret@db/sector\n")
    with pytest.raises(BadConfig) as refusal:
        MasterConfig.load(tmp_path / "bad.toml")
    assert "secret" not in str(refusal.value)


def test_a_file_saved_on_windows_reads_the_same_and_paths_start_from_its_folder(tmp_path):
    (tmp_path / "a.toml").write_text(text_of(SLAVE), encoding="utf-8-sig", newline="\r\n")
    config = SlaveConfig.load(tmp_path / "a.toml")
    assert (config.masters, config.credentials) == (["head:7501"], tmp_path / "keys")


def test_a_user_finds_roots_local_cluster_only_for_want_of_another(tmp_path, monkeypatch):
    monkeypatch.delenv("SECTOR_CONFIG", raising=False)
    monkeypatch.setattr("os.geteuid", lambda: 2001)
    for variable in ("XDG_CONFIG_HOME", "XDG_DATA_HOME"):
        monkeypatch.setenv(variable, str(tmp_path))
    for name in ("ROOTS_LOCAL_FOLDER", "SYSTEM_CONFIG_FOLDER"):
        monkeypatch.setattr(locations, name, tmp_path / name)
    for name in ("ROOTS_LOCAL_FOLDER", "SYSTEM_CONFIG_FOLDER", "sector-local", "sector"):
        (tmp_path / name).mkdir()
        (tmp_path / name / "client.toml").touch()
        assert locations.find_client_config() == tmp_path / name / "client.toml"
