from types import SimpleNamespace

import pytest

from udfs import _text as text


@pytest.mark.parametrize("size", range(1, 12))
def test_blocks_are_whole_lines_from_the_start_on(monkeypatch, size):
    monkeypatch.setattr(text, "BLOCK", size)
    data = b"title\nab\r\ncd\ref\n\nlast"
    found = list(text.blocks(SimpleNamespace(offset=100, data=memoryview(data)), start=106))
    lines = [line for _, block in found for line in block.splitlines(keepends=True)]
    assert lines == data.splitlines(keepends=True)[1:]
    assert all(data[offset - 100 :].startswith(block) for offset, block in found)
