"""What the commands of `sector` and `sphere` share."""

import atexit
import difflib
import errno
import gc
import importlib
import os
from collections.abc import Awaitable, Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

import click

from sectorfs.base.config import ClientConfig
from sectorfs.base.locations import IDENTITY_FILE, find_client_config
from sectorfs.base.sizes import parse_size
from sectorfs.errors import SectorError, quoted

if TYPE_CHECKING:
    from sectorfs.client.session.client import Client

Result = TypeVar("Result")

config_option = click.option(
    "--config",
    type=click.Path(path_type=Path, dir_okay=False),
    metavar="FILE",
    help="The cluster's client.toml. Default: $SECTOR_CONFIG, ~/.config/sector, /etc/sector.",
)
json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON, for scripts.")


class SizeParameter(click.ParamType):  # type: ignore[type-arg]
    """An option that takes a size with a unit."""

    name = "size"

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> int:
        try:
            return parse_size(value)
        except ValueError as error:
            self.fail(str(error), param, ctx)


class LazyGroup(click.Group):
    """A group that imports a command only when it is used, and prints a refusal as one line."""

    def __init__(
        self,
        *args: Any,
        lazy: dict[str, str],
        headings: dict[str, str] | None = None,
        **options: Any,
    ) -> None:
        """`lazy` maps each command's name to its "module:attribute". In the help, each of
        `headings` stands above the command that it is keyed by."""
        super().__init__(*args, **options)
        self.context_settings.update(help_option_names=["-h", "--help"], max_content_width=100)
        self._lazy = lazy
        self._headings = headings or {}

    def __call__(self, *args: Any, **options: Any) -> Any:
        """Runs as the process's program. The garbage collector's usual passes over what the imports
        make, and again at exit, would take a quarter of a short command's time."""
        gc.set_threshold(10_000)
        atexit.register(gc.freeze)
        return super().__call__(*args, **options)

    def list_commands(self, ctx: click.Context) -> list[str]:
        return [*self.commands, *self._lazy, "completion"]

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name == "completion":
            return _completion_command(str(self.name))
        if cmd_name not in self._lazy:
            return super().get_command(ctx, cmd_name)
        module, attribute = self._lazy[cmd_name].split(":")
        command: click.Command = getattr(importlib.import_module(module), attribute)
        return command

    def resolve_command(
        self, ctx: click.Context, args: list[str]
    ) -> tuple[str | None, click.Command | None, list[str]]:
        names = self.list_commands(ctx)
        if args[0] == "help":
            args = [*args[1:], "--help"]
        elif args[0] not in names and not ctx.resilient_parsing:
            for near in difflib.get_close_matches(args[0].lower(), names, n=1):
                ctx.fail(f"No such command {args[0]!r}. Did you mean {near!r}?")
        return super().resolve_command(ctx, args)

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        sections: dict[str, list[tuple[str, str]]] = {}
        heading, names = "Commands", self.list_commands(ctx)
        for name in names:
            heading = self._headings.get(name, heading)
            if (command := self.get_command(ctx, name)) and not command.hidden:
                row = (name.ljust(max(map(len, names))), command.get_short_help_str(120))
                sections.setdefault(heading, []).append(row)
        for heading, rows in sections.items():
            with formatter.section(heading):
                formatter.write_dl(rows)

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except BrokenPipeError:
            raise  # click ends quietly on this one
        except OSError as error:
            raise click.ClickException(_in_words(error)) from error
        except UnicodeError as error:
            raise click.ClickException(
                f"an argument or input is not UTF-8 text: {error}"
            ) from error


def _in_words(error: OSError) -> str:
    if isinstance(error.filename, str | bytes | Path):
        return f"{quoted(os.fsdecode(error.filename))}: {error.strerror}"
    return error.strerror or str(error)


def completion_script(program: str, shell: str) -> str:
    from click.shell_completion import get_completion_class

    kind = get_completion_class(shell)
    assert kind
    return kind(click.Command(program), {}, program, f"_{program.upper()}_COMPLETE").source()


def _completion_command(program: str) -> click.Command:
    return click.Command(
        "completion",
        params=[click.Argument(["shell"], type=click.Choice(["bash", "zsh", "fish"]))],
        callback=lambda shell: click.echo(completion_script(program, shell)),
        help="Print the script that makes Tab complete commands and options.\n\n"
        f'\b\neval "$({program} completion bash)"',
    )


def table(rows: Sequence[Sequence[object]]) -> str:
    cells = [[str(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in cells)


def load_client_config(given: Path | None) -> ClientConfig:
    return ClientConfig.load(find_client_config(given))


def lacks_credentials(config: ClientConfig) -> bool:
    """Whether they are somebody else's. On a trusted host only root may read them."""
    try:
        (config.credentials / IDENTITY_FILE).open("rb").close()
    except OSError as error:
        return isinstance(error, PermissionError)
    return False


def require_credentials(config: ClientConfig, advice: str = "") -> None:
    """`advice` is a further sentence for the refusal."""
    if lacks_credentials(config):
        raise SectorError(
            errno.EACCES,
            f"you may not read the credentials in {config.credentials}: run this with sudo, or "
            f"get credentials of your own with `sector login`{advice and f'. {advice}'}",
        )


def run_with_client(
    given: Path | None, work: Callable[["Client"], Awaitable[Result]], advice: str = ""
) -> Result:
    """Runs `work` with a client of the cluster that `--config`, or its default, names.

    `advice` is for a user who may not read the credentials.
    """
    import trio

    from sectorfs.client.session.client import open_client

    require_credentials(config := load_client_config(given), advice)

    async def run() -> Result:
        async with open_client(config, patience=5) as client:
            return await work(client)

    return trio.run(run)
