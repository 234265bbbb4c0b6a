import re
from pathlib import Path

from sphered.model.parse import JOB_KEYS, STAGE_KEYS
from sphered.model.status import JobStatus, StageStatus
from tests.support.manual import run_examples

PAGE = (Path(__file__).parents[2] / "docs" / "jobs.md").read_text()


def test_the_examples_give_the_output_that_is_shown(cluster, folder):
    text = PAGE.replace("/sector/.jobs/errors", f"{cluster.jobs}/{folder.name}")
    run_examples(cluster, folder, text.replace("wait errors", f"wait {folder.name}"))


def test_every_key_and_status_field_is_described():
    described = set(re.findall(r"`\[*(\w+)\]*`", PAGE))
    fields = {*JOB_KEYS, *STAGE_KEYS, *JobStatus.__struct_fields__, *StageStatus.__struct_fields__}
    assert fields <= described
