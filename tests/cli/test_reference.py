"""The help, the example configs and the pages made from them stay true."""

import re
import shlex

import click
import msgspec
import pytest

from contrib import reference
from sectorfs.base.config import ClientConfig
from sectorfs.master.config import MasterConfig
from sectorfs.securityd.config import SecurityConfig
from sectorfs.slave.config import SlaveConfig
from sphered.model.config import SpheredConfig
from sphered.spe.config import SpeConfig

KINDS = (ClientConfig, SecurityConfig, MasterConfig, SlaveConfig, SpeConfig, SpheredConfig)
CONTEXTS = [*reference.contexts(reference.sector), *reference.contexts(reference.sphere)]
COMMANDS = [each for each in CONTEXTS if not isinstance(each.command, click.Group)]


@pytest.mark.parametrize("page", reference.PAGES)
def test_the_page_is_current(page):
    written = (reference.ROOT / "docs" / page).read_text()
    assert written == reference.PAGES[page](), "run: python -m contrib.reference"


@pytest.mark.parametrize(("name", "kind"), list(zip(reference.CONFIGS, KINDS, strict=True)))
def test_an_example_config_has_every_key_with_its_true_default(name, kind, tmp_path):
    keys = list(reference.keys_of(name))
    required = {field.name: field.required for field in msgspec.structs.fields(kind)}
    assert {key.name: key.required for key in keys} == required

    def loaded_with(chosen):
        (tmp_path / "a.toml").write_text("".join(f"{key.name} = {key.value}\n" for key in chosen))
        return kind.load(tmp_path / "a.toml")

    example = kind.load(reference.EXAMPLES / f"{name}.toml")
    assert loaded_with(key for key in keys if not key.default) == example
    assert loaded_with(keys)


@pytest.mark.parametrize("context", COMMANDS, ids=lambda context: context.command_path)
def test_help_has_an_example_that_uses_real_options(context):
    examples = context.command.help.partition("\b")[2]
    uses = re.findall(rf"{context.command_path}\b([^|&#\n)]*)", examples)
    assert uses
    for use in uses:
        context.command.make_parser(context).parse_args(shlex.split(use))
    options = [each for each in context.command.params if isinstance(each, click.Option)]
    assert [each.name for each in options if not each.help and not each.hidden] == []


def test_the_install_page_names_the_packages_that_setup_installs():
    listed = (reference.ROOT / "contrib/system-packages.txt").read_text()
    (named,) = re.findall("apt-get install (.*)", (reference.ROOT / "docs/install.md").read_text())
    assert set(named.split()) == set(re.findall("^run (.*)", listed, re.MULTILINE))
