"""Runs one task in this process. All that it needs from outside comes through a Port."""
