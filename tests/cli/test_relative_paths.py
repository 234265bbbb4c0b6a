import sys

import pytest

from tests.support.jobs import read_files, write_files

SPEC = """
input = "./data/*_1"
with = "../mates/*_2"
files = ["./note"]
output = "../out"
udf = "./mine.py:joined"
"""
UDF = """
def joined(segment, out):
    return b"".join([*segment.inputs, open("note", "rb").read()])
"""
SCRIPT = """
from sphered.api import connect

with connect() as job:
    job.publish(job.command("cat", job.open("./data")), path="./copy", merge=True)
"""


@pytest.fixture
def project(folder):
    files = {"data/a_1": "1", "../mates/a_2": "2", "note": "3", "mine.py": UDF}
    (folder / "project").mkdir()
    write_files(folder / "project", {**files, f"{folder.name}.toml": SPEC})
    return folder / "project"


def test_every_dotted_path_is_relative_to_the_specs_folder(cluster, folder, project):
    spec = project / f"{folder.name}.toml"
    assert cluster.sphere("try", spec, cwd="/").stdout == "123"
    cluster.sphere("run", spec, cwd="/")
    assert read_files(folder / "out") == {"a_1.out": b"123"}


def test_the_specs_folder_is_no_glob(cluster, folder):
    spec = 'input = "./*.log"\noutput = "./out"\ncommand = "cat"'
    name = f"run[1]/{folder.name}.toml"
    write_files(folder, {name: spec, "run[1]/a.log": "right", "run1/a.log": "wrong"})
    cluster.sphere("run", folder / name)
    assert read_files(folder / "run[1]/out") == {"a.log.out": b"right"}


def test_a_dotted_path_in_a_spec_outside_sector_is_refused(cluster, folder, tmp_path):
    write_files(folder, {"in": "1"})
    spec = tmp_path / f"{folder.name}.toml"
    spec.write_text(f'input = "./{folder.name}/in"\noutput = "{folder}/out"\ncommand = "cat"')
    refused = cluster.sphere("run", spec, check=False)
    assert refused.returncode == 1 and f"relative to '{tmp_path}'" in refused.stderr


def test_a_bare_path_that_is_only_beside_the_spec_is_told_its_dot(cluster, folder, project):
    spec = project / f"{folder.name}.toml"
    spec.write_text('input = "data/a_1"\noutput = "./out"\ncommand = "cat"')
    assert "write './data/a_1'" in cluster.sphere("run", spec, check=False).stderr


def test_a_scripts_dotted_paths_are_relative_to_its_current_folder(cluster, project):
    cluster.run(sys.executable, "-c", SCRIPT, cwd=project)
    assert (project / "copy").read_text() == "1"
