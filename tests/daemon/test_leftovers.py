"""How long a job's finished segments are kept."""

from types import SimpleNamespace

import pytest

from sectorfs.protocol.jobs import SpecRun
from sectorfs.protocol.namespace import Attr, Entry
from sectorfs.protocol.sessions import Caller
from sphered.daemon.leftovers import UNFINISHED_SECONDS, SpoolFiles, expired_results
from sphered.jobs.kept_results import lasting_folder, results_folder

RUN = SpecRun(7, b"job.toml", b"job", 1, Caller(1000, 1000), 0)
LASTING, UNFINISHED = (
    Entry(name, 0, Attr(ino, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0))
    for ino, name in enumerate([lasting_folder(1000, b"job"), results_folder(RUN)])
)
LATER = UNFINISHED_SECONDS + 1
FAILED_LATER = SimpleNamespace(attr=SimpleNamespace(mtime=10**10))


@pytest.mark.parametrize(
    ("job", "now", "expired"),
    [
        (SpoolFiles(has_spec=True), 1, []),
        (SpoolFiles(has_spec=True), LATER, [UNFINISHED]),
        (SpoolFiles(has_spec=True, failed=FAILED_LATER), LATER, []),
        (SpoolFiles(has_spec=True, is_done=True), 1, [UNFINISHED]),
        (SpoolFiles(was_cancelled=True), 1, []),
        (SpoolFiles(was_cancelled=True), LATER, [UNFINISHED, LASTING]),
        (SpoolFiles(), 1, [UNFINISHED, LASTING]),
        (SpoolFiles(runs=[RUN]), LATER, []),
    ],
)
def test_results_go_with_their_spec_or_after_a_day(job, now, expired):
    assert expired_results([LASTING, UNFINISHED], job, now) == expired


def test_two_users_jobs_of_one_name_keep_their_results_apart():
    assert lasting_folder(1000, b"job") != lasting_folder(1001, b"job")
