"""Prints the folder that holds sphere.h, for a compiler's -I."""

from pathlib import Path

print(Path(__file__).parent)
