import os
import signal
import subprocess
from pathlib import Path

import psutil
import pytest

from tests.support.cluster import PROGRAMS

DEMO = Path(__file__).parents[2] / "contrib" / "demo.sh"


@pytest.mark.parametrize("interrupt_at", [None, "$ sector up", "$ mkdir python"])
def test_the_demo_leaves_nothing_behind(interrupt_at):
    environment = {**os.environ, "PATH": f"{PROGRAMS}:{os.environ['PATH']}"}
    options = {"stdout": subprocess.PIPE, "text": True, "start_new_session": True}
    shown, is_due = "", bool(interrupt_at)
    with subprocess.Popen(["bash", DEMO], env=environment, **options) as demo:
        for line in demo.stdout:
            shown += line
            if is_due and line.startswith(interrupt_at):
                os.killpg(demo.pid, signal.SIGINT)
                is_due = False
    assert demo.returncode == (130 if interrupt_at else 0), shown
    assert interrupt_at or ('"records": 1000000' in shown and "\nidentical\n" in shown)
    assert interrupt_at or " python/json/this.py\n" in shown

    home = shown.partition("--dir ")[2].partition("/cluster ")[0]
    assert "sector-demo" in home and not os.path.exists(home)
    assert home not in Path("/proc/mounts").read_text()
    assert not [each for each in psutil.process_iter(["cmdline"]) if home in str(each.info)]
