"""What the commands of `sector` and `sphere` share."""

import importlib
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

import click

from sectorfs.config import ClientConfig, find_client_config
from sectorfs.sizes import parse_size

if TYPE_CHECKING:
    from sectorfs.client.client import Client

Result = TypeVar("Result")

config_option = click.option(
    "--config",
    type=click.Path(path_type=Path, dir_okay=False),
    metavar="FILE",
    help="The cluster's client.toml. Default: $SECTOR_CONFIG, ~/.config/sector, /etc/sector.",
)


class Size(click.ParamType):  # type: ignore[type-arg]
    name = "size"

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> int:
        try:
            return parse_size(value)
        except ValueError as error:
            self.fail(str(error), param, ctx)


class Program(click.Group):
    """Imports a command only when it is used, and turns a refusal into one line and exit 1."""

    def __init__(self, *args: Any, lazy: dict[str, str], **options: Any) -> None:
        """`lazy` maps each command's name to its "module:attribute"."""
        super().__init__(*args, **options)
        self.context_settings["help_option_names"] = ["-h", "--help"]
        self._lazy = lazy

    def list_commands(self, ctx: click.Context) -> list[str]:
        return [*self._lazy, *self.commands]

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in self._lazy:
            return super().get_command(ctx, cmd_name)
        module, attribute = self._lazy[cmd_name].split(":")
        command: click.Command = getattr(importlib.import_module(module), attribute)
        return command

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except BrokenPipeError:
            raise  # click ends quietly on this one
        except OSError as error:
            raise click.ClickException(str(error)) from error


def load_client_config(given: Path | None) -> ClientConfig:
    return ClientConfig.load(find_client_config(given))


def run_with_client(given: Path | None, work: Callable[["Client"], Awaitable[Result]]) -> Result:
    """Runs `work` with a client of the cluster that `--config`, or its default, names."""
    import trio

    from sectorfs.client.client import open_client

    async def run() -> Result:
        async with open_client(load_client_config(given), patience=5) as client:
            return await work(client)

    return trio.run(run)
