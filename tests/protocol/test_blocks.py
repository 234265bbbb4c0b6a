import itertools
import os

import pytest

from sectorfs.protocol.blocks import BLOCK, CHUNK, Damaged, ExtentFile, sum_blocks

START = 56  # as in a pack


def extent_file(path, content, stored):
    path.write_bytes(bytes(START) + stored + b"the next record")
    sums = sum_blocks(memoryview(content))
    return ExtentFile(os.open(path, os.O_RDONLY), START, len(content), sums)


def ranges_near_edges(length):
    edges = (0, BLOCK, 2 * BLOCK, 3 * BLOCK, CHUNK, length - length % BLOCK, length)
    places = {edge + step for edge in edges for step in (-2, -1, 0, 1)}
    return itertools.combinations(sorted(places & {*range(length + 1)}), 2)


@pytest.mark.parametrize("length", [5, BLOCK, 3 * BLOCK + 1, CHUNK + BLOCK, CHUNK + BLOCK + 7])
def test_any_range_reads_back(tmp_path, length):
    content = os.urandom(length)
    file = extent_file(tmp_path / "extent", content, content)
    for start, end in ranges_near_edges(length):
        file.read_into(start, memoryview(target := bytearray(end - start)))
        assert target == content[start:end], (start, end)


@pytest.mark.parametrize("flipped", [0, BLOCK + 100, 3 * BLOCK - 1, CHUNK + 5])
def test_a_read_fails_if_and_only_if_it_touches_the_damaged_block(tmp_path, flipped):
    stored = bytearray(content := os.urandom(CHUNK + 7))
    stored[flipped] ^= 1
    file = extent_file(tmp_path / "extent", content, stored)
    for start, end in ranges_near_edges(len(content)):
        target = memoryview(bytearray(end - start))
        if start // BLOCK <= flipped // BLOCK <= (end - 1) // BLOCK:
            with pytest.raises(Damaged):
                file.read_into(start, target)
        else:
            file.read_into(start, target)
