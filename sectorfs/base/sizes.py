"""Sizes and counts as people write and read them. Every unit is a power of 1024."""

import re

_UNITS = "KMGTP"


def parse_size(size: str | int) -> int:
    match = re.fullmatch(r"\s*(\d{1,19}(?:\.\d+)?)\s*(?:([KMGTP])I?)?B?\s*", str(size).upper())
    if not match:
        raise ValueError(f"{size!r} is not a size: write bytes, or such as 512K, 16M or 2G")
    number, unit = match.groups()
    scale = 1 << 10 * (_UNITS.index(unit) + 1) if unit else 1
    return int(float(number) * scale) if "." in number else int(number) * scale


def format_size(size: float) -> str:
    if size < 1024:
        return f"{size:.0f} B"
    power = min(len(_UNITS), (int(size).bit_length() - 1) // 10)
    return f"{size / 1024**power:.1f} {_UNITS[power - 1]}iB"


def counted(number: int, noun: str, plural: str = "") -> str:
    return f"{number:,} {noun if number == 1 else plural or noun + 's'}"
