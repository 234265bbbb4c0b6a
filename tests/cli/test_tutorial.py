"""docs/tutorial.md, followed in a home folder of its own."""

import re
from pathlib import Path

from tests.support.cluster import Cluster
from tests.support.waiting import wait_for

PAGE = (Path(__file__).parents[2] / "docs" / "tutorial.md").read_text()


class Terminal:
    """Each command gets a new shell, which first repeats the earlier `cd` and `export` lines."""

    def __init__(self, cluster):
        self._cluster = cluster
        self._preamble = "unset SECTOR_CONFIG\nexec 2>&1\n"

    def run(self, code, check=True):
        home = self._cluster.home
        environment = {**self._cluster.environment, "HOME": str(home)}
        done = self._cluster.shell(self._preamble + code, cwd=home, env=environment, check=check)
        self._preamble += "".join(re.findall(r"^(?:cd|export) .*\n", code, re.MULTILINE))
        return done

    def expect(self, command, shown):
        """Tries again, since a reader types more slowly than the cluster makes its copies."""
        pattern = re.escape(shown).replace("…", ".+")

        def prints_what_is_shown():
            done = self.run(command, check=False)
            print(f"$ {command}\n{done.stdout}")  # pytest shows these if the test fails
            return done.returncode == 0 and re.fullmatch(pattern, done.stdout)

        wait_for(prints_what_is_shown)


def test_the_commands_print_what_the_tutorial_shows():
    install, *blocks = re.findall(r"```(\w+)\n(.*?)```", PAGE, re.DOTALL)
    assert install[1].startswith("contrib/run setup")  # which the tests' own setup has done
    assert {language for language, _ in blocks} == {"sh", "console"}
    cluster = Cluster()  # not started: its folder is the tutorial's ~/cluster
    terminal = Terminal(cluster)
    try:
        for language, code in blocks:
            if language == "sh":
                terminal.run(code)
            else:
                for step in re.split(r"^\$ ", code, flags=re.MULTILINE)[1:]:
                    terminal.expect(*step.split("\n", 1))
        assert "Timeline" in (cluster.home / "levels.html").read_text()
        assert not list(cluster.processes())
        cluster.check()
    finally:
        cluster.remove()
