"""Telling the names of columns from the values in them."""

import re
import unicodedata
from collections.abc import Iterator, Sequence

Cells = Sequence[str]

_NUMBER = re.compile(r"\s*[-+]?[$€£]?\.?\d[\d.,:/T-]*(?:[eE][-+]?\d+)?[%Z]?\s*")  # or a date
_NO_VALUE = re.compile(r"(?i)\s*(?:|n/?a|nan|null|none|nil|[-+]?inf(?:inity)?|[-?.]+|\\N|#.*)\s*")


def folded(name: str) -> str:
    """Normalizes a column's name, so that case, outer blanks and a leading # do not matter."""
    return unicodedata.normalize("NFC", name).strip().lstrip("\ufeff#").strip().casefold()


def is_number(cell: str) -> bool:
    return bool(_NUMBER.fullmatch(cell))


def is_word(cell: str) -> bool:
    return not (is_number(cell) or _NO_VALUE.fullmatch(cell) or re.search(r"\s\d", cell[-12:]))


def _columns_of_numbers(
    row: Cells, below: Sequence[Cells], least: int = 1
) -> Iterator[tuple[str, Cells]]:
    """The cells of `row` whose columns hold numbers alone, and at least so many, with those."""
    for column, cell in enumerate(row):
        values = (other[column] for other in below if column < len(other))
        present = [value for value in values if not _NO_VALUE.fullmatch(value)]
        if len(present) >= least and all(map(is_number, present)):
            yield cell, present


def looks_like_names(row: Cells, below: Sequence[Cells], least: int = 1) -> bool:
    """Whether it has words, and no numbers, where the rows below have numbers."""
    cells = [cell for cell, _ in _columns_of_numbers(row, below, least)]
    return any(map(is_word, cells)) and not any(map(is_number, cells))


def looks_like_values(row: Cells, below: Sequence[Cells]) -> bool:
    """Whether it has numbers wherever the rows below do. Years, dates and 0, 1, 2 may be names."""
    columns = [(cell, values) for cell, values in _columns_of_numbers(row, below) if cell.strip()]
    cells = [cell.strip() for cell, _ in columns]
    if not cells or not all(map(is_number, cells)):
        return False
    are_times = all(_is_time(cell) and not all(map(_is_time, values)) for cell, values in columns)
    are_places = len(cells) > 1 and cells == [str(place) for place in range(len(cells))]
    return not (are_times or are_places)


def _is_time(cell: str) -> bool:
    return bool(re.fullmatch(r"(?:1[89]|20)\d\d|\d+[-/:]\d+.*", cell.strip()))
