"""The version of the running code. The package's metadata is slow to read, and after an upgrade it
names the code on the disk instead."""

VERSION = "0.1.0"
