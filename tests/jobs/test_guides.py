"""The guides' examples, with the real tools."""

from pathlib import Path

import pytest

from tests.support.manual import run_examples

DOCS = Path(__file__).parents[2] / "docs"


@pytest.mark.parametrize(
    "page", ["environments.md", "paired-reads.md", "from-slurm.md", "daily-logs.md"]
)
def test_a_guide_gives_the_output_that_it_shows(cluster, folder, page):
    run_examples(cluster, folder, (DOCS / page).read_text())
