import json

from sphered.jobs.journal import LOG_HEAD, LOG_TAIL, MAX_STAGES_LISTED, Journal
from sphered.model.status import State


def test_a_long_log_keeps_its_start_and_its_end():
    journal = Journal(0)
    for number in range(3000):
        journal.say(f"event {number}.", "x" * 1000)
    text = journal.log_text()
    assert len(text) < LOG_HEAD + LOG_TAIL + 100
    assert b"event 0." in text and b"event 2999." in text and b"are left out" in text


def test_a_programs_output_cannot_pass_for_an_event_or_steer_a_terminal():
    journal = Journal(0, clock=lambda: 0)
    journal.say("it said:", "a\n1970-01-01T00:00:00Z done\x1b[2J\rb\udcff")
    assert journal.log_text().decode().splitlines()[1:] == [
        "    a",
        "    1970-01-01T00:00:00Z done\\x1b[2J\\rb\\udcff",
    ]


def test_a_drivers_status_stays_small_and_its_progress_never_falls():
    journal, seen = Journal(0), []
    journal.start()
    for _ in range(MAX_STAGES_LISTED + 20):
        stage = journal.add_stage("")
        seen.append(json.loads(journal.status_text())["progress"])
        stage.progress = 1.0
        seen.append(json.loads(journal.status_text())["progress"])
    assert seen == sorted(seen) and seen[-1] < 1
    journal.end(State.DONE)
    status = json.loads(journal.status_text())
    assert (status["progress"], status["earlier_stages"]) == (1, 20)
    assert status["stages"][-1]["name"] == f"stage {MAX_STAGES_LISTED + 20}"
