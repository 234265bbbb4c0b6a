"""Runs the pages' blocks in turn, with the test's folder for /sector."""

import json
import re
import sys
from pathlib import Path

import pytest

DOCS = Path(__file__).parents[2] / "docs"


def run_page(page, cluster, folder):
    text = (DOCS / page).read_text().replace('connect("/sector")', "connect()")
    blocks = re.findall(r"```(\w+)\n(.*?)```", text.replace("/sector/", f"{folder}/"), re.DOTALL)
    for number, (language, code) in enumerate(blocks):
        if language == "toml":
            cluster.run_job(f"{folder.name}-{number}", code)
        elif language == "sh":
            cluster.shell(code)
        elif language == "console":
            command, _, shown = code.removeprefix("$ ").partition("\n")
            assert cluster.shell(command).stdout == shown
        elif "def main(" in code:
            (folder / "lib").mkdir()
            (folder / "lib" / "longest.py").write_text(code)
        else:
            cluster.run(sys.executable, "-c", code)


def test_the_examples_of_the_api_run(cluster, folder):
    run_page("api.md", cluster, folder)
    kept = "".join(part.read_text() for part in sorted((folder / "longest").iterdir()))
    assert kept.splitlines() == (folder / "scores").read_text().splitlines()[100:]


def test_the_examples_of_the_applications_run(cluster, folder):
    fits = pytest.importorskip("astropy.io.fits")
    (folder / "sdss").mkdir()
    wcs = {"CTYPE1": "RA---TAN", "CTYPE2": "DEC--TAN", "CDELT1": -1e-4, "CDELT2": 1e-4}
    for band in "gi":
        image = fits.PrimaryHDU([[0.0] * 20] * 20, fits.Header({"FILTER": band, **wcs}))
        image.writeto(folder / "sdss" / band)
    run_page("applications.md", cluster, folder)
    assert json.loads((folder / "tera" / "report.json").read_text())["records"] == 10_000
    assert "7;Ann\t1\n" in (folder / "words.tsv").read_text()
    assert (folder / "red-sources.tsv").read_text().count("\n") == 1
