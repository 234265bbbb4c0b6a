"""Writes docs/commands.md from the commands' help, and docs/configuration.md from the examples.

python -m contrib.reference
"""

import inspect
import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import click

from sectorfs.cli.common import config_option
from sectorfs.cli.main import main as sector
from sphered.cli.main import main as sphere

ROOT = Path(__file__).parents[1]
EXAMPLES = ROOT / "contrib/systemd/examples"
CONFIGS = ("client", "security", "master", "slave", "spe", "sphered")

COMMANDS_INTRODUCTION = """\
# Commands

`--help` prints the same text as this page, and `--version` the release. `sector install` sets up
Tab completion for a host; `sector completion` and `sphere completion` print the scripts.

| Exit status | Means |
|---|---|
| 0 | Success |
| 1 | A refusal or a failure, with the reason on standard error |
| 2 | A mistake in the command line |
| 70, 78 | From `sector serve`: a bug, and a bad config |

A command with `[--config FILE]` finds the cluster through that `client.toml`. Without it, it takes
`$SECTOR_CONFIG`, or the first in `~/.config/sector`, the default folder of `sector up`,
`/etc/sector`, and the default folder of root's `sector up`.
"""

CONFIGURATION_INTRODUCTION = """\
# Configuration

Each service reads one TOML file when it starts. `sector init` and `sector join` write them to
`/etc/sector`, and `sector up` to `DIR/config`, where it keeps the keys that you add. Commented
examples are in `contrib/systemd/examples`, and `sector install` copies them to
`/usr/local/share/doc/sector-sphere`.

- An address is `"HOST:PORT"`, or `"[fd00::1]:7501"` for IPv6.
- A size is a number of bytes, or such as `"16M"`. Units are powers of 1024.
- A relative path starts from the file's folder.
- `sector up` writes `repair_grace = 5` and `session_timeout = 10`, and shares the cores out as
  `slots`.

An unknown key is an error. To check a file before a restart:

```console
$ sector serve master --check
… /etc/sector/master.toml: unknown key 'repair_grase': did you mean 'repair_grace'?
```

| Variable | Sets |
|---|---|
| `SECTOR_CONFIG` | The `client.toml` of commands and mounts |
| `SECTOR_LOG` | What a daemon logs: `debug`, `info` (the default), `warning` or `error` |
"""


class Key(NamedTuple):
    name: str
    value: str  # as TOML
    required: bool
    meaning: str
    default: str  # in words, where `value` is only an example


def keys_of(config: str) -> Iterator[Key]:
    for paragraph in (EXAMPLES / f"{config}.toml").read_text().strip().split("\n\n")[1:]:
        *comments, setting = paragraph.splitlines()
        name, value = setting.removeprefix("#").split(" = ")
        meaning, _, default = " ".join(line[2:] for line in comments).partition(" Default: ")
        yield Key(name, value, not setting.startswith("#"), meaning, default.rstrip("."))


def configuration_page() -> str:
    lines = [CONFIGURATION_INTRODUCTION]
    for config in CONFIGS:
        subject = (EXAMPLES / f"{config}.toml").read_text().splitlines()[0].partition(": ")[2]
        lines += [
            f"## {config}.toml\n\nFor {subject}\n",
            "| Key | Default | Meaning |\n|---|---|---|",
        ]
        for key in keys_of(config):
            default = "required" if key.required else key.default or f"`{key.value}`"
            lines.append(f"| `{key.name}` | {default} | {key.meaning} |")
        lines.append("")
    return "\n".join(lines)


def contexts(
    command: click.Command, parent: click.Context | None = None
) -> Iterator[click.Context]:
    """The command's own, then those of all below it."""
    context = click.Context(command, parent, command.name)
    yield context
    if isinstance(command, click.Group):
        for name in command.list_commands(context):
            if (below := command.get_command(context, name)) and not below.hidden:
                yield from contexts(below, context)


def _describe(context: click.Context) -> Iterator[str]:
    command = context.command
    (common,) = config_option(lambda: None).__click_params__
    options = [each for each in command.params if isinstance(each, click.Option)]
    own = [each for each in options if each.help != common.help and each.name != "version"]
    usage = [context.command_path, *command.collect_usage_pieces(context)]
    usage += ["[--config FILE]"] * any(each.help == common.help for each in options)
    yield f"{'###' if context.parent else '##'} {context.command_path}"
    yield f"`{' '.join(word for word in usage if own or word != '[OPTIONS]')}`"
    for paragraph in inspect.cleandoc(command.help or "").split("\n\n"):
        if paragraph.startswith("\b"):
            example = re.sub(r"\AExample:\n", "", paragraph[2:])
            yield "```sh\n{}\n```".format(inspect.cleandoc(f"\n{example}"))
        else:
            yield paragraph
    if records := [record for each in own if (record := each.get_help_record(context))]:
        rows = [(f"`{flags}`", " ".join(meaning.split())) for flags, meaning in records]
        cells = (" | ".join(cell.replace("|", "\\|") for cell in row) for row in rows)
        yield "| Option | Meaning |\n|---|---|\n" + "\n".join(f"| {row} |" for row in cells)


def commands_page() -> str:
    parts = [part for top in (sector, sphere) for each in contexts(top) for part in _describe(each)]
    return "\n\n".join([COMMANDS_INTRODUCTION.strip(), *parts]) + "\n"


PAGES = {"commands.md": commands_page, "configuration.md": configuration_page}

if __name__ == "__main__":
    for name, page in PAGES.items():
        (ROOT / "docs" / name).write_text(page())
