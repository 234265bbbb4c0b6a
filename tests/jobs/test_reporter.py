import json

from sphered.jobs.reporter import LOG_HEAD, LOG_TAIL, MAX_STAGES_LISTED, JobReporter
from sphered.model.status import JobState


def test_a_long_log_keeps_its_start_and_its_end():
    reporter = JobReporter(0)
    for number in range(3000):
        reporter.say(f"event {number}.", "x" * 1000)
    text = reporter.log_text()
    assert len(text) < LOG_HEAD + LOG_TAIL + 100
    assert b"event 0." in text and b"event 2999." in text and b"are left out" in text


def test_a_programs_output_cannot_pass_for_an_event_or_steer_a_terminal():
    reporter = JobReporter(0, clock=lambda: 0)
    reporter.say("it said:", "a\n1970-01-01T00:00:00Z done\x1b[2J\rb\udcff")
    assert reporter.log_text().decode().splitlines()[1:] == [
        "    a",
        "    1970-01-01T00:00:00Z done\\x1b[2J\\rb\\udcff",
    ]


def test_a_drivers_status_stays_small_and_its_progress_never_falls():
    reporter, seen = JobReporter(0), []
    reporter.start()
    for _ in range(MAX_STAGES_LISTED + 20):
        stage = reporter.add_stage("")
        seen.append(json.loads(reporter.status_text())["progress"])
        stage.progress = 1.0
        seen.append(json.loads(reporter.status_text())["progress"])
    assert seen == sorted(seen) and seen[-1] < 1
    reporter.end(JobState.DONE)
    status = json.loads(reporter.status_text())
    assert (status["progress"], status["earlier_stages"]) == (1, 20)
    assert status["stages"][-1]["name"] == f"stage {MAX_STAGES_LISTED + 20}"
