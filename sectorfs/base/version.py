"""The release's number. pyproject.toml reads it from here.

Programs use this and not the package's metadata, which is slow to read, and which after an upgrade
names the code on the disk instead of the code that runs.
"""

VERSION = "0.2.0"
