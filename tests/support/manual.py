"""Running the examples of a page of the manual, in a test's own folder."""

import re


def run_examples(cluster, folder, page):
    """Runs `sh` blocks, submits `toml` ones, and compares what a `console` one shows."""
    blocks = re.findall(r"```(\w+)\n(.*?)```", page.replace("/sector/", f"{folder}/"), re.DOTALL)
    assert {language for language, _ in blocks} == {"sh", "toml", "console"}
    for number, (language, code) in enumerate(blocks):
        if language == "toml":
            cluster.run_job(f"{folder.name}-{number}", code)
        elif language == "sh":
            cluster.shell(code)
        else:
            command, _, shown = code.removeprefix("$ ").partition("\n")
            assert cluster.shell(command).stdout == shown
