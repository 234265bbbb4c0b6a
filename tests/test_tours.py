"""The pages on internals name only files, classes and functions that exist."""

import ast
import functools
import re
from pathlib import Path

import pytest

TOP = Path(__file__).parent.parent
SOURCE = ("sectorfs", "sphered", "udfs")
# Such as `Class`, `Class.method`, `_function`, `two_words` and `CONSTANT`, but not a plain word.
CODE_NAME = re.compile(r"[A-Z]\w*(\.\w+)?|[a-z]*_\w+")


@functools.cache
def files():
    return [path for top in (*SOURCE, "tests") for path in (TOP / top).rglob("*.*")]


def defined_in(body):
    for node in body:
        match node:
            case ast.ClassDef():
                members = list(defined_in(node.body))
                yield from (node.name, *members, *(f"{node.name}.{each}" for each in members))
            case ast.FunctionDef() | ast.AsyncFunctionDef():
                yield node.name
            case ast.Assign(targets=[ast.Name(id=name)]) | ast.AnnAssign(target=ast.Name(id=name)):
                yield name


@functools.cache
def names():
    modules = [path for top in SOURCE for path in (TOP / top).rglob("*.py")]
    return {name for path in modules for name in defined_in(ast.parse(path.read_text()).body)}


def is_stale(word):
    if word.endswith((".py", ".sql")):
        return not any(str(path).endswith(f"/{word}") for path in files())
    return bool(CODE_NAME.fullmatch(word)) and word not in names()


@pytest.mark.parametrize("page", ["architecture", "tour-of-a-write", "tour-of-a-job"])
def test_a_page_names_only_code_that_exists(page):
    text = re.sub(r"```.*?```", "", (TOP / "docs" / f"{page}.md").read_text(), flags=re.DOTALL)
    assert not [word for word in re.findall(r"`([^`]+)`", text) if is_stale(word)]
